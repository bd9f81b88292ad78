from collections import Counter

import pytest
import torch

from stoker.formats import FORMATS
from stoker.kernels.hyper_connections import reference
from stoker.kernels.hyper_connections.ops import Blending
from tests.support.backends import assert_close, open_target, random_matrix


@pytest.mark.parametrize(("count", "writes"), [(4, True), (3, True), (4, False)])
def test_blended_streams_match_reference(target, count, writes):
    kernels, device = target
    width = (2 + count) * count if writes else count
    streams, logits, out, scales, biases = (
        torch.randn(shape).to(device) for shape in ((2, count, 600), (2, width), (2, 600), width, width)
    )
    blending = Blending(scales, biases, 5, 1e-3)
    (read, weights), expected = (
        kernels.hyper_connections.blend(streams, logits, blending),
        reference.blend(streams, logits, blending),
    )
    assert_close(read, expected[0], 1e-5)
    if writes:
        assert_close(weights, expected[1], 1e-5)
        updated = reference.update(streams, out, weights)
        kernels.hyper_connections.update(streams, out, weights)
        assert_close(streams, updated, 1e-5)
        assert not out.any()


@pytest.mark.parametrize("writes", [True, False])
def test_gated_streams_match_reference(target, writes):
    kernels, device = target
    streams, logits, out = (torch.randn(shape).to(device) for shape in ((2, 4, 600), (2, 4, 600), (2, 600)))
    assert_close(
        kernels.hyper_connections.gate(streams.bfloat16(), logits), reference.gate(streams.bfloat16(), logits), 3e-3
    )
    projected = 4 * torch.randn(2, 40 + 4 * writes).to(device)
    (low, weights), expected = kernels.hyper_connections.squeeze(projected, 40, 4), reference.squeeze(projected, 40, 4)
    assert_close(low, expected[0], 3e-3)
    if writes:
        updated = reference.update(streams, out, expected[1])
        kernels.hyper_connections.update(streams, out, weights)
        assert_close(streams, updated, 1e-5)
        assert not out.any()


def fused_case(name, count, hidden, rank, *formats):
    """`formats` are the up projection's, the down projection's, and that of the rows for writing back, if any."""
    marks = [pytest.mark.gpu] if name == "cuda" else []
    return pytest.param(name, count, hidden, rank, formats, marks=marks, id=f"{name}-{hidden}-{'-'.join(formats)}")


@pytest.mark.parametrize(
    ("name", "count", "hidden", "rank", "formats"),
    [
        *(fused_case("cuda", 4, 2560, 320, *[fmt] * 3) for fmt in ("bf16", "q8_0")),
        fused_case("cuda", 4, 2560, 320, "q5_0", "q4_k", "f32"),
        *(
            fused_case(name, *case)
            for name in ("interpreter", "cuda")
            for case in (
                (3, 160, 224, "bf16", "bf16", "bf16"),
                (4, 96, 32, "bf16", "bf16"),
                (4, 224, 96, "q8_0", "q8_0", "q8_0"),
                (4, 192, 64, "iq4_nl", "q4_k", "f32"),
                (2, 128, 32, "nvfp4", "iq3_s"),
            )
        ),
    ],
)
def test_fused_mix_token_matches_the_separate_ops_and_is_the_same_for_fewer_tokens(
    monkeypatch, name, count, hidden, rank, formats
):
    kernels, device = open_target(name, monkeypatch)
    rows = Counter()  # by format, since rows of one format are loaded as one matrix
    for fmt, added in zip(formats[1:], (rank, count), strict=False):
        rows[fmt] += added
    shapes = *((fmt, each, count * hidden) for fmt, each in rows.items()), (formats[0], count * hidden, rank)
    matrices = [random_matrix(FORMATS[fmt], *shape, device.torch) for fmt, *shape in shapes]
    *downs, up = (matrix.format.decode(matrix.planes) for matrix in matrices)
    down = torch.cat(downs)
    streams = torch.randn(8, count, hidden, device=device.torch) * torch.arange(1, 1 + count).to(device.torch)[:, None]
    norm = torch.randn(count, hidden, device=device.torch) * 2 * count / downs[0].norm(dim=1).mean()
    normed = (torch.nn.functional.rms_norm(streams, (hidden,), eps=1e-6) * norm).bfloat16().float()
    low, expected = reference.squeeze(normed.flatten(1) @ down.T, rank, count)
    logits = (low.bfloat16().float() @ up.T).view_as(normed)
    assert logits.std() > 0.3, "gates that are all near one half would hide a wrong product"

    mixed, weights = kernels.hyper_connections.mix_token(streams, norm, 1e-6, matrices)
    assert_close(mixed, reference.gate(normed, logits), 5e-3)
    torch.testing.assert_close(weights, expected, rtol=5e-3, atol=5e-3)
    for tokens in slice(7, 8), slice(2, 5):
        fewer = kernels.hyper_connections.mix_token(streams[tokens], norm, 1e-6, matrices)
        assert torch.equal(fewer[0], mixed[tokens]) and torch.equal(fewer[1], weights[tokens])
    assert kernels.hyper_connections.mix_token(streams.repeat(2, 1, 1), norm, 1e-6, matrices) is None


def test_streams_that_cut_a_formats_chunks_are_left_to_the_separate_ops(monkeypatch):
    kernels, device = open_target("interpreter", monkeypatch)
    matrices = [random_matrix(FORMATS["q4_0"], *shape, device.torch) for shape in ((32, 96), (96, 32))]
    assert kernels.hyper_connections.mix_token(torch.ones(1, 2, 48), torch.ones(2, 48), 1e-6, matrices) is None
