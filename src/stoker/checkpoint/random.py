"""A source of seeded random tensors of any shape, scaled so that activations stay of order one."""

import math
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from stoker.checkpoint.rows import RowReader
from stoker.checkpoint.source import FormatSource, MatrixRef, ReadRequest
from stoker.formats import FORMATS, Format, Planes, noise

_NUMBERED = re.compile(r"(.+\.)(\d+)(\.[^.]+)")


class RandomSource:
    def __init__(self, formats: FormatSource, expert_format: str | None) -> None:
        """`formats` is a config's `Quantisation` or a GGUF file's source. `expert_format` overrides it for experts."""
        self._format_source = formats
        self._expert_format = FORMATS[expert_format] if expert_format else None
        self._formats: dict[str, Format] = {}

    def has(self, module: str) -> bool:
        return self._format_source.has(module)

    def format_of(self, ref: MatrixRef) -> Format:
        if ref.role == "table" and self._expert_format:  # published checkpoints with quantised experts have FP8 tables
            return FORMATS["fp8"]
        if ref.role != "expert":
            return self._format_source.format_of(ref)
        projection, _ = _projection_of(ref)
        if projection not in self._formats:
            self._formats[projection] = self._expert_format or self._format_source.format_of(ref)
        return self._formats[projection]

    def read(self, *requests: ReadRequest) -> Iterator[Planes]:
        for request in requests:
            ref, rows = request.refs[0], request.rows
            fmt, (projection, first) = self.format_of(ref), _projection_of(ref)
            members = range(first, first + len(request.refs))
            stacks = noise.random_stacks(fmt, members, ref.rows, ref.cols, ref.cols**-0.5, _seed(projection))
            yield tuple(
                stack[:, rows.start // plane.rows : -(-rows.stop // plane.rows)]
                for stack, plane in zip(stacks, fmt.planes, strict=True)
            )

    def bias(self, ref: MatrixRef) -> Tensor:
        return noise.normal(1, ref.rows, 0.1, _seed(str(_projection_of(ref))))[0].float()

    def vector(self, name: str, *shape: int) -> Tensor:
        values = noise.normal(1, math.prod(shape), 0.1, _seed(name)).reshape(shape).float()
        return values + (0 if name.endswith(".bias") else 1)

    def integers(self, name: str, limit: int, *shape: int) -> Tensor:
        """Returns random integers below `limit`, with no repeats within a row."""
        starts = torch.randint(
            limit - shape[-1] + 1, (*shape[:-1], 1), generator=torch.Generator().manual_seed(_seed(name))
        )
        return starts + torch.arange(shape[-1])

    def rows(self, ref: MatrixRef) -> RowReader:
        [stacks] = self.read(ReadRequest([ref], range(ref.rows)))
        return _RandomRows(self.format_of(ref), tuple(stack[0] for stack in stacks))


@dataclass(frozen=True)
class _RandomRows:
    format: Format
    planes: Planes

    def announce(self, rows: np.ndarray) -> None:
        """Does nothing, since the rows are in memory."""

    def read(self, rows: np.ndarray) -> Planes:
        return self.format.take_rows(self.planes, torch.from_numpy(rows))


def _projection_of(ref: MatrixRef) -> tuple[str, int]:
    """Returns a name for this projection that all the layer's experts share, and the expert's index."""
    if ref.stacked:
        return f"{ref.module} {ref.stacked.first_row}", ref.stacked.index
    if ref.role == "expert" and (match := _NUMBERED.fullmatch(ref.module)):
        return match[1] + match[3], int(match[2])
    return ref.module, 0


def _seed(name: str) -> int:
    return zlib.crc32(name.encode())
