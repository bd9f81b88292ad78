"""Quantises float matrices as they are read, to formats of centred integers with one FP16 scale for each block."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from stoker.checkpoint.rows import RowReader
from stoker.checkpoint.source import MatrixRef, ReadRequest, TensorSource
from stoker.formats import Format, Planes

_WEIGHTS_AT_ONCE = 1 << 18  # so that the float32 temporaries stay in a core's cache


class QuantisingSource:
    """Presents a checkpoint as if each matrix had been stored in the format that `choose` gives for it."""

    def __init__(self, stored: TensorSource, choose: Callable[[MatrixRef, Format], Format]) -> None:
        self._stored, self._choose = stored, choose

    def has(self, module: str) -> bool:
        return self._stored.has(module)

    def format_of(self, ref: MatrixRef) -> Format:
        return self._choose(ref, self._stored.format_of(ref))

    def read(self, *requests: ReadRequest) -> Iterator[Planes]:
        for request, planes in zip(requests, self._stored.read(*requests), strict=True):
            stored = self._stored.format_of(request.refs[0])
            chosen = self._choose(request.refs[0], stored)
            yield planes if chosen is stored else _quantised(planes[0], chosen)

    def bias(self, ref: MatrixRef) -> Tensor:
        return self._stored.bias(ref)

    def vector(self, name: str, *shape: int) -> Tensor:
        return self._stored.vector(name, *shape)

    def integers(self, name: str, limit: int, *shape: int) -> Tensor:
        return self._stored.integers(name, limit, *shape)

    def rows(self, ref: MatrixRef) -> RowReader:
        return self._stored.rows(ref)


def _quantised(weights: Tensor, fmt: Format) -> Planes:
    """Rounds as llama.cpp does for Q8_0, Q5_0 and Q4_0."""
    blocks = weights.reshape(-1, fmt.scales[0].cols)
    codes, scales = torch.empty(blocks.shape, dtype=torch.uint8), torch.empty(len(blocks), 1, dtype=torch.float16)
    rounded, count = _to_8_bits if fmt.codes.bits == 8 else _to_fewer_bits, _WEIGHTS_AT_ONCE // blocks.shape[1]
    for first in range(0, len(blocks), count):
        part = slice(first, first + count)
        codes[part], scales[part] = rounded(blocks[part].float(), fmt.codes.zero)
    codes, scales = codes.view(weights.shape), scales.view(*weights.shape[:-1], -1)
    return (codes, scales) if fmt.codes.bits == 8 else fmt.pack(codes, scales)


def _to_8_bits(blocks: Tensor, zero: float) -> tuple[Tensor, Tensor]:
    """A block's largest weight gets the code 127 or -127, and ties go away from zero."""
    magnitudes = blocks.abs()
    steps = magnitudes.amax(1, keepdim=True) / 127
    magnitudes.mul_(steps.reciprocal().nan_to_num_(posinf=0)).add_(0.5).floor_()
    return magnitudes.copysign_(blocks).add_(zero), steps


def _to_fewer_bits(blocks: Tensor, zero: float) -> tuple[Tensor, Tensor]:
    """A block's largest weight gets the lowest code, which has no positive twin. The scale takes the sign."""
    lowest, highest = blocks.amin(1, keepdim=True), blocks.amax(1, keepdim=True)
    steps = torch.where(highest > -lowest, highest, lowest) / -zero
    codes = (blocks * steps.reciprocal().nan_to_num_(posinf=0, neginf=0)).add_(zero + 0.5).floor_()
    return codes.clamp_(max=2 * zero - 1), steps
