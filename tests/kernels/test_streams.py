import pytest
import torch

from stoker.kernels.streams import twins
from stoker.kernels.streams.ops import Blending
from tests.support.backends import assert_close


@pytest.mark.parametrize(("count", "writes"), [(4, True), (3, True), (4, False)])
def test_blended_streams_match_their_twins(target, count, writes):
    kernels, device = target
    width = (2 + count) * count if writes else count
    streams, logits, out, scales, biases = (
        torch.randn(shape).to(device) for shape in ((2, count, 600), (2, width), (2, 600), width, width)
    )
    how = Blending(scales, biases, 5, 1e-3)
    (read, weights), expected = kernels.streams.blend(streams, logits, how), twins.blend(streams, logits, how)
    assert_close(read, expected[0], 1e-5)
    if writes:
        assert_close(weights, expected[1], 1e-5)
        updated = twins.update(streams, out, weights)
        kernels.streams.update(streams, out, weights)
        assert_close(streams, updated, 1e-5)
        assert not out.any()


@pytest.mark.parametrize("writes", [True, False])
def test_gated_streams_match_their_twins(target, writes):
    kernels, device = target
    streams, logits, out = (torch.randn(shape).to(device) for shape in ((2, 4, 600), (2, 4, 600), (2, 600)))
    assert_close(kernels.streams.gate(streams.bfloat16(), logits), twins.gate(streams.bfloat16(), logits), 3e-3)
    projected = 4 * torch.randn(2, 40 + 4 * writes).to(device)
    (low, weights), expected = kernels.streams.squeeze(projected, 40, 4), twins.squeeze(projected, 40, 4)
    assert_close(low, expected[0], 3e-3)
    if writes:
        updated = twins.update(streams, out, expected[1])
        kernels.streams.update(streams, out, weights)
        assert_close(streams, updated, 1e-5)
        assert not out.any()
