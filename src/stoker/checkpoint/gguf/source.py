"""Reads tensors from a GGUF file by their Hugging Face names. Each tensor may have a different type."""

import math
import re
from collections.abc import Collection, Iterator
from functools import partial

import torch
from gguf import GGMLQuantizationType
from torch import Tensor

from stoker.checkpoint.config import Config
from stoker.checkpoint.gguf.family import DOWN, GATE, GATE_UP, UP, GgufFamily, GgufName
from stoker.checkpoint.gguf.file import GgufFile
from stoker.checkpoint.gguf.header import StoredTensor
from stoker.checkpoint.gguf.tensor_type import TensorType
from stoker.checkpoint.gguf.types import MATRIX_TYPES, SCALED_TYPES, VECTOR_TYPES, format_of, to_planes
from stoker.checkpoint.gguf.unused_keys import refuse_unused_keys
from stoker.checkpoint.reads import ReadBatch, read_bytes
from stoker.checkpoint.rows import FileRows
from stoker.checkpoint.source import MatrixRef, ReadRequest, checked_integers, impossible_values
from stoker.errors import StokerError
from stoker.formats import Format, Planes

_BLOCK = re.compile(r"blk\.([0-9]{1,9})\.")
# These scales are for engines that quantise a matrix's inputs, or that calibrate an FP8 KV cache.
_ACTIVATION_SCALES = ".input_scale", ".k_scale", ".v_scale"


class GgufSource:
    def __init__(self, file: GgufFile, family: GgufFamily, config: Config) -> None:
        self._metadata = file.metadata
        self._tensors = file.tensors
        self._family = family
        self._config = config
        self._experts = 0 if family.is_dense else file.metadata.size("expert_count")
        self._used: set[str] = set()
        self._merged_rows: dict[str, int] = {}  # the row count of each part of a merged tensor that was asked for
        heads = (_BLOCK.match(name) for name in file.tensors if name.endswith(".nextn.eh_proj.weight"))
        self._mtp_block = min((int(head[1]) for head in heads if head), default=None)
        self._overall_scales: dict[str, Tensor] = {}

    def has(self, module: str) -> bool:
        if not self._family.knows(self._in_block(module)):
            return False
        name = self._name_of(module)
        kinds = (name.kind, GATE_UP, GATE) if name.kind in (GATE, UP, GATE_UP) else (name.kind,)
        return any(f"{name.prefix}{kind}{end}" in self._tensors for kind in kinds for end in (".weight", ".bias", ""))

    def format_of(self, ref: MatrixRef) -> Format:
        tensor, _ = self._locate(ref, self._name_of(ref.module))
        self._scale_tensor(tensor)
        return format_of(tensor.type)

    def read(self, *requests: ReadRequest) -> Iterator[Planes]:
        reads = ReadBatch()
        queued = [self._queue(request, reads) for request in requests]
        reads.run()
        for type_, rows, order, overall in queued:
            yield to_planes(type_, rows if order is None else rows[:, order], overall)

    def bias(self, ref: MatrixRef) -> Tensor:
        stem, expert, rows, first_row = self._stack_of(ref, self._name_of(ref.module))
        tensor = self._checked(f"{stem}.bias", VECTOR_TYPES, (self._experts, rows))
        return read_floats(tensor, expert, 1)[first_row : first_row + ref.rows]

    def vector(self, name: str, *shape: int) -> Tensor:
        module = (
            name if self._family.knows(self._in_block(name)) else name.removesuffix(".weight").removesuffix(".bias")
        )
        stored = self._name_of(module)
        types = MATRIX_TYPES if len(_squeezed(shape)) > 1 else VECTOR_TYPES  # a quantiser may treat it as a matrix
        if name.endswith(".bias") and (merged := self._in_merged(stored, ".bias", shape[0], (), types)):
            tensor, first = merged
            values = read_floats(tensor, 0, 1)[first : first + shape[0]]
        else:
            tensor = self._checked(stored.prefix + stored.kind + name.removeprefix(module), types, shape)
            values = read_floats(tensor, 0, math.prod(tensor.shape[:-1])).view(shape)
        if convert := self._family.conversions.get(stored.kind):
            values = convert(values)
        if values.isnan().any():
            raise impossible_values(f"{tensor.file}: {tensor.name}")
        return self._in_order(stored, values)

    def integers(self, name: str, limit: int, *shape: int) -> Tensor:
        if key := self._family.constant_key(name):
            return self._constant(f"{self._metadata.architecture}.{key}", limit, shape)
        stored = self._name_of(name)
        tensor = self._checked(stored.prefix + stored.kind, [GGMLQuantizationType.I32], shape)
        values = torch.from_numpy(read_bytes(tensor.location(0), 4 * math.prod(shape))).view(torch.int32).view(shape)
        return checked_integers(values, limit, f"{tensor.file}: {tensor.name}")

    def rows(self, ref: MatrixRef) -> FileRows:
        tensor, _ = self._locate(ref, self._name_of(ref.module))
        return FileRows(
            tensor.location(0), tensor.row_bytes, partial(to_planes, tensor.type, overall=self._overall(tensor, [0]))
        )

    def refuse_unused(self) -> None:
        """Refuses tensors and keys that the built model did not ask for: they may be the only sign of a variant."""
        drafting = range(self._config.num_hidden_layers, self._metadata.size("block_count"))
        for name, tensor in self._tensors.items():
            block = _BLOCK.match(name)
            is_spare = name.endswith((*self._family.spare, *_ACTIVATION_SCALES)) or (
                block and int(block[1]) in drafting
            )
            if name not in self._used and not is_spare:
                raise StokerError(
                    f"{tensor.file}: {name} has no place in the {self._family.architecture} model that the metadata "
                    "describes, and leaving it out would change the answers. Pick another GGUF file."
                )
        refuse_unused_keys(self._metadata, self._config)

    def _name_of(self, module: str) -> GgufName:
        return self._family.name_of(self._in_block(module))

    def _in_block(self, module: str) -> str:
        """Moves an MTP head's modules into the block that holds the head. Other names are kept."""
        if not module.startswith("mtp."):
            return module
        block = self._config.num_hidden_layers if self._mtp_block is None else self._mtp_block
        return f"model.layers.{block}.{module.removeprefix('mtp.layers.0.')}"

    def _constant(self, key: str, limit: int, shape: tuple[int, ...]) -> Tensor:
        values = self._metadata.array(key, int)
        if len(values) != math.prod(shape) or not all(0 <= value < limit for value in values):
            raise self._metadata.invalid(f"{key} must be {math.prod(shape)} integers below {limit}")
        return torch.tensor(values).view(shape)

    def _queue(
        self, request: ReadRequest, reads: ReadBatch
    ) -> tuple[TensorType, Tensor, Tensor | None, Tensor | float]:
        """Adds a request to `reads`.

        Returns its type, the buffer, the order in which to take its rows, if any, and its matrices' overall scales.
        """
        names = [self._name_of(ref.module) for ref in request.refs]
        located = list(map(self._locate, request.refs, names))
        tensor, first, count, order = located[0][0], request.rows.start, len(request.rows), None
        if names[0].kind in self._family.row_orders:
            order = self._in_order(names[0], torch.arange(request.refs[0].rows))[first : first + count]
            first = int(order.min())
            order, count = order - first, int(order.max()) + 1 - first
        locations = [stored.location(row + first) for stored, row in located]
        rows = torch.from_numpy(reads.add(locations, tensor.row_bytes, count, tensor.row_bytes))
        return tensor.type, rows, order, self._overall(tensor, [row for _, row in located])

    def _overall(self, tensor: StoredTensor, first_rows: list[int]) -> Tensor | float:
        """Returns the overall scales of the matrices that start at these rows of a tensor, as [matrices, 1, 1]."""
        if not (stored := self._scale_tensor(tensor)):
            return 1.0
        if stored.name not in self._overall_scales:
            scales = read_floats(stored, 0, math.prod(stored.shape[:-1]))
            if not scales.isfinite().all():
                raise StokerError(f"{stored.file}: {stored.name} holds impossible values. Download the model again.")
            self._overall_scales[stored.name] = scales
        rows = math.prod(tensor.shape[-2:-1])
        return self._overall_scales[stored.name][[row // rows for row in first_rows], None, None]

    def _scale_tensor(self, tensor: StoredTensor) -> StoredTensor | None:
        """Returns the tensor that has an overall scale for each matrix in `tensor`. Converters omit scales of 1."""
        name = f"{tensor.name.removesuffix('.weight')}.scale"
        if tensor.type not in SCALED_TYPES or name not in self._tensors:
            return None
        if _BLOCK.sub("", name) in self._family.tensors.values():  # Gemma's router applies the down matrices' scales
            return None
        return self._checked(name, VECTOR_TYPES, tensor.shape[:-2])

    def _locate(self, ref: MatrixRef, name: GgufName) -> tuple[StoredTensor, int]:
        """Returns the tensor that holds a matrix, and the matrix's first row in it."""
        if merged := self._in_merged(name, ".weight", ref.rows, (ref.cols,), MATRIX_TYPES):
            return merged
        if ref.role != "expert":
            index, count = (ref.stacked.index, ref.stacked.count) if ref.stacked else (0, 1)
            tensor = self._checked(f"{name.prefix}{name.kind}.weight", MATRIX_TYPES, (count, ref.rows, ref.cols))
            return tensor, index * ref.rows
        stem, expert, rows, first_row = self._stack_of(ref, name)
        tensor = self._checked(f"{stem}.weight", MATRIX_TYPES, (self._experts, rows, ref.cols))
        return tensor, expert * rows + first_row

    def _in_merged(
        self, name: GgufName, suffix: str, rows: int, rest: tuple[int, ...], types: Collection[TensorType]
    ) -> tuple[StoredTensor, int] | None:
        """Returns the merged tensor that holds this one, if the file has one, and the first of its `rows` there.

        The file does not say where a part begins. That is known once a layer has asked for the format of every part,
        which it does before it reads any.
        """
        for kind, parts in self._family.merged.items():
            if name.kind in parts and (merged := self._tensors.get(name.prefix + kind + suffix)):
                self._merged_rows[name.prefix + name.kind] = rows
                sizes = [self._merged_rows.get(name.prefix + part, 0) for part in parts]
                total = sum(sizes) if all(sizes) else merged.shape[0]
                return self._checked(merged.name, types, (total, *rest)), sum(sizes[: parts.index(name.kind)])
        return None

    def _stack_of(self, ref: MatrixRef, name: GgufName) -> tuple[str, int, int, int]:
        """Locates an expert's matrix: its stack's name, the expert's index, the rows per expert, and its first row."""
        expert, kind = name.expert, name.kind
        if ref.stacked:
            expert = ref.stacked.index
            if kind == GATE_UP:
                kind = UP if ref.stacked.first_row else GATE
        if kind != DOWN and f"{name.prefix}{GATE_UP}.weight" in self._tensors:
            return name.prefix + GATE_UP, expert, 2 * ref.rows, ref.rows if kind == UP else 0
        return name.prefix + kind, expert, ref.rows, 0

    def _checked(self, name: str, types: Collection[TensorType], shape: tuple[int, ...]) -> StoredTensor:
        if name not in self._tensors:
            raise self._metadata.invalid(f"it has no tensor {name}, which its metadata needs")
        tensor = self._tensors[name]
        if tensor.type not in types:
            raise StokerError(
                f"{tensor.file}: {name} is {tensor.type.name}, which we cannot run there. "
                f"Pick a GGUF file of {', '.join(type_.name for type_ in types)}."
            )
        if _squeezed(tensor.shape) != (needed := _squeezed(shape)):
            raise StokerError(f"{tensor.file}: {name} is {list(tensor.shape)}, but the metadata needs {needed or [1]}.")
        self._used.add(name)
        return tensor

    def _in_order(self, name: GgufName, rows: Tensor) -> Tensor:
        reorder = self._family.row_orders.get(name.kind)
        return reorder(rows, self._config) if reorder else rows


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    """Drops dimensions of size 1, as llama.cpp does."""
    return [size for size in shape if size != 1]


def read_floats(tensor: StoredTensor, first_row: int, rows: int) -> Tensor:
    """Reads and decodes these rows into one flat float32 tensor."""
    data = torch.from_numpy(read_bytes(tensor.location(first_row), rows * tensor.row_bytes))
    if tensor.type in VECTOR_TYPES:
        return data.view(VECTOR_TYPES[tensor.type]).float()
    planes = to_planes(tensor.type, data.view(1, rows, -1))
    return format_of(tensor.type).decode(tuple(plane[0] for plane in planes)).flatten()
