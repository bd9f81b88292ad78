import pytest
import torch

from stoker.kernels.ngrams import reference
from stoker.kernels.ngrams.ops import Hashing, Injection
from tests.support.backends import assert_close, make_batch

SEQUENCES = [(40, 1), (1, 1), (0, 1), (-1, 1), (0, 12), (7, 30)]  # with history, a little, none, and padding


def recent_rows(values, device):
    """Returns the values as a part of wider state rows."""
    state = torch.full((len(SEQUENCES), values[0].numel() + 64), torch.nan, device=device)
    return state[:, :-64].unflatten(1, values.shape[1:]).copy_(values)


@pytest.mark.parametrize(("length", "heads", "overflows"), [(3, 8, False), (4, 3, True), (2, 1, False)])
def test_find_rows_matches_reference(target, length, heads, overflows):
    kernels, device = target
    token_ids = torch.tensor([0, 5, 77, 248319, 248044])  # the last ends a text
    sizes = torch.randint(1000, 20_000_000, (heads * (length - 1),))
    multipliers = torch.randint(2**62 if overflows else 2**63 // 248320, (length,))
    hashing = Hashing(248044, multipliers.to(device), sizes.to(device), (sizes.cumsum(0) - sizes).to(device))
    batch = make_batch(SEQUENCES, device, padding=3)
    batch.ids.copy_(token_ids[torch.randint(5, batch.ids.shape)])[0] = 248319
    recent = recent_rows(token_ids[torch.randint(5, (len(SEQUENCES), length - 1, 1))], device)
    found, expected = (
        kernels.ngrams.find_rows(batch, recent, hashing),
        reference.find_rows(batch, recent, hashing),
    )
    live = batch.positions >= 0
    assert torch.equal(found[0][live], expected[0][live]) and torch.equal(found[1][live], expected[1][live])
    assert found[0][0] == 248319 and ((found[1] >= 0) & (found[1] < sizes.sum())).all()


@pytest.mark.parametrize(("count", "hidden", "taps"), [(4, 600, 4), (3, 40, 1)])
def test_inject_matches_reference(target, count, hidden, taps):
    kernels, device = target
    batch, filters = make_batch(SEQUENCES, device, padding=3), torch.randn(taps, count * hidden).to(device)
    streams, projected = (torch.randn(len(batch.ids), rows, hidden).to(device) for rows in (count, count + 1))
    agreement, norm = torch.randn(2, count, hidden).to(device)
    injection = Injection(agreement * hidden**-0.5, norm, filters, 3, 1e-6)
    recent = recent_rows(torch.randn(len(SEQUENCES), max(1, 3 * (taps - 1)), count * hidden), device)
    expected, live = streams.clone(), batch.positions >= 0
    expected_inputs = reference.inject(expected, projected, batch, recent, injection)
    assert_close(kernels.ngrams.inject(streams, projected, batch, recent, injection), expected_inputs, 1e-5)
    assert_close(streams[live], expected[live], 1e-5)
    assert streams.isfinite().all()
