"""Quantises dense matrices to Q8_0 as they are read, for `--dense-format q8_0`."""

import re
from collections.abc import Iterator

import torch
from torch import Tensor

from stoker.checkpoint.quantisation import ROUTER
from stoker.checkpoint.rows import RowReader
from stoker.checkpoint.source import MatrixRef, ReadRequest, TensorSource
from stoker.formats import Format, Planes
from stoker.formats.field import FLOAT_KINDS
from stoker.formats.integer import Q8_0

# Like routers, these keep their stored format. An error in an indexer changes which keys are read, and one in a
# DeltaNet's gates compounds from token to token. `kv_b_proj` would save little, since half of it is held in BF16.
_SENSITIVE = re.compile(r"\.indexer\.|\.(in_proj_(a|b|ba)|kv_b_proj)$")
_BLOCK_COLS = Q8_0.col_multiple
_BLOCKS_AT_ONCE = 8192  # so that the float32 temporaries stay in a core's cache


def becomes_q8_0(ref: MatrixRef, stored: Format) -> bool:
    """Whether `--dense-format q8_0` quantises this matrix. Weights that are quantised already never are again."""
    return (
        ref.role in ("linear", "embedding")
        and stored.codes.kind in FLOAT_KINDS
        and ref.cols % _BLOCK_COLS == 0
        and not (ROUTER.search(ref.module) or _SENSITIVE.search(ref.module))
    )


class QuantisingSource:
    """Presents a checkpoint as if its float dense matrices had been stored in Q8_0."""

    def __init__(self, stored: TensorSource) -> None:
        self._stored = stored

    def has(self, module: str) -> bool:
        return self._stored.has(module)

    def format_of(self, ref: MatrixRef) -> Format:
        stored = self._stored.format_of(ref)
        return Q8_0 if becomes_q8_0(ref, stored) else stored

    def read(self, *requests: ReadRequest) -> Iterator[Planes]:
        for request, planes in zip(requests, self._stored.read(*requests), strict=True):
            ref = request.refs[0]
            yield _to_q8_0(planes[0]) if becomes_q8_0(ref, self._stored.format_of(ref)) else planes

    def bias(self, ref: MatrixRef) -> Tensor:
        return self._stored.bias(ref)

    def vector(self, name: str, *shape: int) -> Tensor:
        return self._stored.vector(name, *shape)

    def integers(self, name: str, limit: int, *shape: int) -> Tensor:
        return self._stored.integers(name, limit, *shape)

    def rows(self, ref: MatrixRef) -> RowReader:
        return self._stored.rows(ref)


def _to_q8_0(weights: Tensor) -> Planes:
    """Rounds as llama.cpp does: a block's largest weight gets the code 127 or -127, and ties go away from zero."""
    blocks = weights.reshape(-1, _BLOCK_COLS)
    codes, scales = torch.empty(blocks.shape, dtype=torch.uint8), torch.empty(len(blocks), 1, dtype=torch.float16)
    for first in range(0, len(blocks), _BLOCKS_AT_ONCE):
        part = slice(first, first + _BLOCKS_AT_ONCE)
        values = blocks[part].float()
        magnitudes = values.abs()
        scales[part] = steps = magnitudes.amax(1, keepdim=True) / 127
        magnitudes.mul_(steps.reciprocal().nan_to_num_(posinf=0)).add_(0.5).floor_()
        codes[part] = magnitudes.copysign_(values).add_(Q8_0.codes.zero)
    return codes.view(weights.shape), scales.view(*weights.shape[:-1], -1)
