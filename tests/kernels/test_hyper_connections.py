import pytest
import torch

from stoker.formats import BF16, FORMATS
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


@pytest.mark.parametrize(
    ("name", "count", "hidden", "rank", "writes"),
    [
        ("interpreter", 3, 160, 224, True),
        ("interpreter", 4, 96, 32, False),
        pytest.param("cuda", 4, 2560, 320, True, marks=pytest.mark.gpu),
        pytest.param("cuda", 3, 608, 224, True, marks=pytest.mark.gpu),
        pytest.param("cuda", 4, 96, 32, False, marks=pytest.mark.gpu),
    ],
)
def test_fused_mix_token_matches_the_separate_ops_and_is_the_same_for_fewer_tokens(
    monkeypatch, name, count, hidden, rank, writes
):
    kernels, device = open_target(name, monkeypatch)
    shapes = (rank + count * writes, count * hidden), (count * hidden, rank)
    matrices = [random_matrix(BF16, *shape, device.torch) for shape in shapes]
    down, up = (8 * matrix.planes[0].float() for matrix in matrices)
    for matrix in matrices:
        matrix.planes[0].mul_(8)  # otherwise every gate would be near one half
    streams = torch.randn(8, count, hidden, device=device.torch) * torch.arange(1, 1 + count).to(device.torch)[:, None]
    norm = torch.randn(count, hidden, device=device.torch)
    normed = (torch.nn.functional.rms_norm(streams, (hidden,), eps=1e-6) * norm).bfloat16().float()
    low, expected = reference.squeeze(normed.flatten(1) @ down.T, rank, count)

    mixed, weights = kernels.hyper_connections.mix_token(streams, norm, 1e-6, matrices)
    assert_close(mixed, reference.gate(normed, (low.bfloat16().float() @ up.T).view_as(normed)), 5e-3)
    torch.testing.assert_close(weights, expected, rtol=1e-3, atol=1e-3)
    for tokens in slice(7, 8), slice(2, 5):
        fewer = kernels.hyper_connections.mix_token(streams[tokens], norm, 1e-6, matrices)
        assert torch.equal(fewer[0], mixed[tokens]) and torch.equal(fewer[1], weights[tokens])
    assert kernels.hyper_connections.mix_token(streams.repeat(2, 1, 1), norm, 1e-6, matrices) is None
    quantised = random_matrix(FORMATS["q8_0"], *shapes[1], device.torch)
    assert kernels.hyper_connections.mix_token(streams, norm, 1e-6, [matrices[0], quantised]) is None
