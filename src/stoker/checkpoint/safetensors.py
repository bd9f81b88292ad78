"""Tensors from safetensors files. A matrix's format is told by the tensors that it has, whatever the config says."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from stoker.checkpoint.lfs import refuse_lfs_pointer
from stoker.checkpoint.source import MatrixRef
from stoker.errors import StokerError
from stoker.formats import BF16, NVFP4, Format, Planes

_FLOATS = ("BF16", "F16", "F32")


@dataclass(frozen=True)
class _Nvfp4Dialect:
    codes: str
    multiplier: str
    divides: bool


_MODELOPT = _Nvfp4Dialect("weight", "weight_scale_2", divides=False)
_COMPRESSED_TENSORS = _Nvfp4Dialect("weight_packed", "weight_global_scale", divides=True)


class SafetensorsSource:
    def __init__(self, paths: Sequence[Path]) -> None:
        self._folder = paths[0].parent
        self._files: dict[str, tuple[Path, Any]] = {}
        self._stacks: dict[str, Tensor] = {}
        for path in paths:
            if not path.exists():
                raise StokerError(f"{path} is missing. Download the model again, or try it with --random-weights.")
            try:
                file = safe_open(path, "pt", backend="pread")  # a mapped file would count as a second copy in RAM
            except (SafetensorError, OSError) as error:
                refuse_lfs_pointer(path)
                raise StokerError(f"{path} is truncated or damaged ({error}). Download it again.") from None
            self._files |= dict.fromkeys(file.keys(), (path, file))

    def has(self, module: str) -> bool:
        return any(name.startswith(module) for name in self._files)

    def format_of(self, ref: MatrixRef) -> Format:
        rows = (ref.stacked.count, ref.stacked.rows) if ref.stacked else (ref.rows,)
        dialect = self._dialect(ref)
        if dialect is None:
            if f"{ref.module}.weight" not in self._files:
                self._refuse_other_formats(ref, "weight_packed", "qweight")
            shape = (rows[0], ref.cols, rows[1]) if ref.stacked and ref.stacked.transposed else (*rows, ref.cols)
            self._check(ref.module if ref.module in self._files else f"{ref.module}.weight", _FLOATS, shape)
            return BF16
        self._refuse_other_formats(ref, "pre_quant_scale")
        self._check(f"{ref.module}.{dialect.codes}", ("U8",), (*rows, ref.cols // 2))
        self._check(f"{ref.module}.weight_scale", ("F8_E4M3",), (*rows, ref.cols // 16))
        self._check(f"{ref.module}.{dialect.multiplier}", _FLOATS, (), (1,), rows[:-1], (*rows[:-1], 1))
        return NVFP4

    def matrix(self, ref: MatrixRef) -> Planes:
        dialect = self._dialect(ref)
        if dialect is None:
            return (self._rows(ref, "weight").bfloat16(),)
        multipliers = self._read(f"{ref.module}.{dialect.multiplier}").flatten()
        multiplier = multipliers[ref.stacked.index if ref.stacked and len(multipliers) > 1 else 0].float()
        codes, scales = self._rows(ref, dialect.codes), self._rows(ref, "weight_scale")
        multiplier = 1 / multiplier if dialect.divides else multiplier
        return codes, scales.view(torch.uint8), multiplier.expand(-(-ref.rows // 16), 1)

    def bias(self, ref: MatrixRef) -> Tensor:
        assert ref.stacked
        biases = self.vector(f"{ref.module}_bias", ref.stacked.count, ref.stacked.rows)
        return biases[ref.stacked.index, ref.stacked.first_row :: ref.stacked.row_step][: ref.rows]

    def vector(self, name: str, *shape: int) -> Tensor:
        self._check(name, _FLOATS, shape)
        return self._read(name).float()

    def _dialect(self, ref: MatrixRef) -> _Nvfp4Dialect | None:
        return next(
            (d for d in (_MODELOPT, _COMPRESSED_TENSORS) if f"{ref.module}.{d.multiplier}" in self._files), None
        )

    def _refuse_other_formats(self, ref: MatrixRef, *telltales: str) -> None:
        for name in (f"{ref.module}.{telltale}" for telltale in telltales):
            if name in self._files:
                raise StokerError(f"{self._files[name][0]}: {name} is of a format we cannot read. Use BF16 or NVFP4.")

    def _check(self, name: str, dtypes: Sequence[str], *shapes: tuple[int, ...]) -> None:
        if name not in self._files:
            raise StokerError(f"{self._folder} has no tensor {name}, which its config needs. Download the model again.")
        path, file = self._files[name]
        header = file.get_slice(name)
        if header.get_dtype() not in dtypes:
            raise StokerError(f"{path}: {name} is {header.get_dtype()}, which we cannot read there. Use BF16 or NVFP4.")
        if tuple(header.get_shape()) not in shapes:
            raise StokerError(f"{path}: {name} is {header.get_shape()}, but the config needs {list(shapes[0])}.")

    def _read(self, name: str) -> Tensor:
        path, file = self._files[name]
        try:
            return file.get_tensor(name)
        except (SafetensorError, OSError) as error:
            raise StokerError(f"{path}: {name} could not be read ({error}). Download the file again.") from None

    def _rows(self, ref: MatrixRef, suffix: str) -> Tensor:
        name = ref.module if ref.module in self._files else f"{ref.module}.{suffix}"
        if ref.stacked is None:
            return self._read(name)
        if name not in self._stacks:  # experts are read in order, so a layer's few stacks are enough to keep
            self._stacks = dict(list(self._stacks.items())[-3:]) | {name: self._read(name)}
        matrix = self._stacks[name][ref.stacked.index]
        return (matrix.T if ref.stacked.transposed else matrix)[ref.stacked.first_row :: ref.stacked.row_step][
            : ref.rows
        ]
