"""Tensors from a GGUF file, asked for by their published names. Each tensor has its own type."""

import math
import os
from collections.abc import Collection

import torch
from gguf import GGMLQuantizationType
from torch import Tensor

from stoker.checkpoint.config import Config
from stoker.checkpoint.gguf.family import DOWN, GATE, GATE_UP, UP, GgufFamily, GgufName
from stoker.checkpoint.gguf.file import GgufFile
from stoker.checkpoint.gguf.header import StoredTensor
from stoker.checkpoint.gguf.types import MATRIX_TYPES, VECTOR_TYPES, format_of, to_planes
from stoker.checkpoint.source import MatrixRef
from stoker.errors import StokerError
from stoker.formats import Format, Planes


class GgufSource:
    def __init__(self, file: GgufFile, family: GgufFamily, config: Config) -> None:
        self._metadata = file.metadata
        self._tensors = file.tensors
        self._family = family
        self._config = config
        self._experts = file.metadata.size("expert_count")
        self._used: set[str] = set()

    def has(self, module: str) -> bool:
        if not self._family.knows(module):
            return False
        name = self._family.name_of(module)
        kinds = (name.kind, GATE_UP, GATE) if name.kind in (GATE, UP, GATE_UP) else (name.kind,)
        return any(f"{name.prefix}{kind}{end}" in self._tensors for kind in kinds for end in (".weight", ".bias", ""))

    def format_of(self, ref: MatrixRef) -> Format:
        tensor, _ = self._locate(ref, self._family.name_of(ref.module))
        return format_of(tensor.type)

    def matrix(self, ref: MatrixRef) -> Planes:
        name = self._family.name_of(ref.module)
        tensor, first_row = self._locate(ref, name)
        return to_planes(tensor.type, self._in_order(name, _read_rows(tensor, first_row, ref.rows)))

    def bias(self, ref: MatrixRef) -> Tensor:
        stem, expert, rows, first_row = self._stack_of(ref, self._family.name_of(ref.module))
        tensor = self._checked(f"{stem}.bias", VECTOR_TYPES, (self._experts, rows))
        return _read_floats(tensor, expert, 1)[first_row : first_row + ref.rows]

    def vector(self, name: str, *shape: int) -> Tensor:
        module, _, suffix = name.rpartition(".")
        stored = self._family.name_of(module)
        tensor = self._checked(f"{stored.prefix}{stored.kind}.{suffix}", VECTOR_TYPES, shape)
        return self._in_order(stored, _read_floats(tensor, 0, math.prod(tensor.shape[:-1])).view(shape))

    def refuse_unused(self) -> None:
        """Call once the model is built. A variant with a shared expert, say, may show only in its extra tensors."""
        for name, tensor in self._tensors.items():
            if name not in self._used:
                raise StokerError(
                    f"{tensor.path}: {name} has no place in the {self._family.architecture} model that the metadata "
                    "describes, and leaving it out would change the answers. Pick another GGUF file."
                )

    def _locate(self, ref: MatrixRef, name: GgufName) -> tuple[StoredTensor, int]:
        """The tensor that holds a matrix, and the matrix's first row in it."""
        if ref.role != "expert":
            return self._checked(f"{name.prefix}{name.kind}.weight", MATRIX_TYPES, (ref.rows, ref.cols)), 0
        stem, expert, rows, first_row = self._stack_of(ref, name)
        tensor = self._checked(f"{stem}.weight", MATRIX_TYPES, (self._experts, rows, ref.cols))
        return tensor, expert * rows + first_row

    def _stack_of(self, ref: MatrixRef, name: GgufName) -> tuple[str, int, int, int]:
        """The stack that holds an expert's matrix, the expert, the rows that it has there, and the matrix's first."""
        expert, kind = name.expert, name.kind
        if ref.stacked:
            expert = ref.stacked.index
            if kind == GATE_UP:
                kind = UP if ref.stacked.first_row else GATE
        if kind != DOWN and f"{name.prefix}{GATE_UP}.weight" in self._tensors:
            return name.prefix + GATE_UP, expert, 2 * ref.rows, ref.rows if kind == UP else 0
        return name.prefix + kind, expert, ref.rows, 0

    def _checked(self, name: str, types: Collection[GGMLQuantizationType], shape: tuple[int, ...]) -> StoredTensor:
        if name not in self._tensors:
            raise self._metadata.invalid(f"it has no tensor {name}, which its metadata needs")
        tensor = self._tensors[name]
        if tensor.type not in types:
            raise StokerError(
                f"{tensor.path}: {name} is {tensor.type.name}, which we cannot run there. "
                f"Pick a GGUF file of {', '.join(each.name for each in types)}."
            )
        if _squeezed(tensor.shape) != _squeezed(shape):
            raise StokerError(f"{tensor.path}: {name} is {list(tensor.shape)}, but the metadata needs {list(shape)}.")
        self._used.add(name)
        return tensor

    def _in_order(self, name: GgufName, rows: Tensor) -> Tensor:
        reorder = self._family.row_orders.get(name.kind)
        return reorder(rows, self._config) if reorder else rows


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    """llama.cpp drops dimensions of size 1."""
    return [size for size in shape if size != 1]


def _read_floats(tensor: StoredTensor, first: int, count: int) -> Tensor:
    return _read_rows(tensor, first, count).view(VECTOR_TYPES[tensor.type]).float().flatten()


def _read_rows(tensor: StoredTensor, first: int, count: int) -> Tensor:
    """Bytes of [count, bytes in a row]. They are read, since a mapped file would count as a second copy in RAM."""
    rows = torch.empty(count, tensor.row_bytes, dtype=torch.uint8)
    unread, offset = rows.view(-1).numpy().data, tensor.offset + first * tensor.row_bytes
    try:
        with tensor.path.open("rb", buffering=0) as file:
            while unread:  # one call moves at most 2 GiB
                if not (moved := os.preadv(file.fileno(), [unread], offset)):
                    raise OSError("the file has become shorter")
                unread, offset = unread[moved:], offset + moved
    except OSError as error:
        raise StokerError(f"{tensor.path}: {tensor.name} could not be read ({error}). Download it again.") from None
    return rows
