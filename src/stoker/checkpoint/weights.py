"""Collects the weights that a model's layers ask for as they are built, and loads the dense ones afterwards.

Asking checks every shape and counts every byte, but reads no matrix.
"""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain

import torch
from torch import Tensor

from stoker.checkpoint.dense_format import becomes_q8_0
from stoker.checkpoint.shard import WHOLE, ExpertShare, Shard
from stoker.checkpoint.source import MatrixRef, ReadRequest, TensorSource
from stoker.checkpoint.stacks import MatrixStack, Submatrix
from stoker.checkpoint.threads import Progress, Task, run_tasks, task_bytes
from stoker.errors import StokerError
from stoker.formats import BF16, Activation, ExpertLayout, Format, Matrix, Planes
from stoker.formats.base import round_up
from stoker.formats.field import ALL
from stoker.formats.integer import Q8_0
from stoker.formats.record import ROW_MULTIPLE
from stoker.hardware.arena import ALIGNMENT
from stoker.hardware.device import Device
from stoker.hardware.memory import device_bytes
from stoker.kernels.tables import Shape

ExpertRefs = tuple[MatrixRef, MatrixRef, MatrixRef]  # gate, up, down


@dataclass(frozen=True)
class ExpertLayer:
    """One MoE layer's experts. `shape` and `experts` cover only this rank's share."""

    index: int  # among the layers that have experts
    share: ExpertShare
    shape: Shape
    experts: Sequence[ExpertRefs]
    top_k: int

    @property
    def layout(self) -> ExpertLayout:
        return self.shape.layout


class Weights:
    def __init__(self, source: TensorSource, device: Device, shard: Shard = WHOLE) -> None:
        self.source = source
        self.device = device
        self.shard = shard
        self.expert_layers: list[ExpertLayer] = []
        self._matrices: list[tuple[Matrix, list[MatrixRef]]] = []
        self._tables: list[Matrix] = []
        self._stacks: list[MatrixStack] = []
        self._large_tables: list[MatrixStack] = []
        self.shapes: list[object] = []  # the format and shape of each matrix and each layer's experts, in build order
        self._before_mtp: Weights | None = None

    def for_mtp(self, source: TensorSource) -> "Weights":
        """Returns a copy to which an MTP head can be added. `source` has the model's tensors and the head's."""
        both = copy.copy(self)
        vars(both).update({name: list(value) for name, value in vars(self).items() if isinstance(value, list)})
        both.source, both._before_mtp = source, self
        return both

    @property
    def without_mtp(self) -> "Weights":
        return self._before_mtp or self

    @property
    def model_layers(self) -> int:
        """How many of `expert_layers` are the model's own. An MTP head's experts are one more layer, the last."""
        return len(self.without_mtp.expert_layers)

    @property
    def experts_per_layer(self) -> int:
        """How many experts this rank has of each MoE layer, or 0 in a dense model."""
        return len(self.expert_layers[0].experts) if self.expert_layers else 0

    def vector(self, name: str, *shape: int) -> Tensor:
        return self.source.vector(name, *shape).to(self.device.torch)

    def matrices(self, *refs: MatrixRef) -> list[Matrix]:
        """Concatenates these matrices by rows, into as few as their formats allow. Their data is allocated later."""
        stacks: list[tuple[Matrix, list[MatrixRef]]] = []
        for ref in refs:
            fmt, (rows, cols) = self._format_of([ref]), ref.loaded_shape
            if not stacks or stacks[-1][0].format is not fmt or stacks[-1][0].rows % fmt.row_multiple:
                stacks.append((Matrix(fmt, 0, cols, torch.empty(0)), []))
            stacks[-1][0].rows += rows
            stacks[-1][1].append(ref)
        self._matrices += stacks
        self.shapes += [(matrix.format, matrix.rows, matrix.cols) for matrix, _ in stacks]
        return [matrix for matrix, _ in stacks]

    def table(self, ref: MatrixRef) -> Matrix:
        """Adds an embedding table. A token reads only one row of it, so it may stay in host memory."""
        self._tables += self.matrices(ref)
        return self._tables[-1]

    def stack(self, submatrices: Sequence[Submatrix], *, transposed: bool = False) -> Matrix:
        """Adds a stack with one matrix per submatrix. It becomes BF16 if it is transposed, or cut inside a block."""
        self._stacks.append(self._stack(submatrices, transposed))
        return self._stacks[-1].matrix

    def large_table(self, submatrices: Sequence[Submatrix]) -> Matrix:
        """Adds a table that is stored in shards. It stays off the device, and is loaded only if it is given memory."""
        self._large_tables.append(self._stack(submatrices, False))
        return self._large_tables[-1].matrix

    def experts(
        self, experts: Sequence[ExpertRefs], top_k: int, biased: bool = False, activation: Activation = Activation()
    ) -> ExpertLayer:
        if not 1 <= top_k <= len(experts):
            raise StokerError(f"The config routes each token to {top_k} of {len(experts)} experts, which cannot be.")
        gate, up, down = map(self._format_of, zip(*experts, strict=True))
        for ref in experts[0] if biased else ():
            self.source.bias(ref)  # a layer's biases are one tensor, so this checks them all
        layout = ExpertLayout(experts[0][0].cols, experts[0][0].rows, gate, up, down, biased, activation)
        # Every layer of the bank has as many experts as the first, whatever its format would allow.
        groups = self.expert_layers[0].share.expert_groups if self.expert_layers else None
        share = self.shard.experts(layout, len(experts), index := len(self.expert_layers), groups)
        own = share.of(Shape(layout, len(experts), top_k))
        self.shapes.append(own.layout)
        self.expert_layers.append(
            ExpertLayer(index, share, own, experts[share.expert_group :: share.expert_groups], top_k)
        )
        return self.expert_layers[-1]

    @property
    def dense_bytes(self) -> int:
        return sum(_size(matrix) for matrix in self._dense)

    @property
    def q8_0_saves_bytes(self) -> int:
        """How much `--dense-format q8_0` would take off the dense matrices, without the embedding tables."""
        shapes = [
            (matrix.format, ref.loaded_shape)
            for matrix, refs in self._matrices
            for ref in refs
            if matrix not in self._tables and becomes_q8_0(ref, matrix.format)
        ]
        shapes += [
            (stack.stored, (stack.matrix.count * stack.matrix.rows, stack.matrix.cols))
            for stack in self._stacks
            if becomes_q8_0(stack.submatrices[0].ref, stack.stored)
        ]
        return sum(stored.nbytes(*shape) - Q8_0.nbytes(*shape) for stored, shape in shapes)

    @property
    def large_table_bytes(self) -> int:
        return sum(stack.nbytes for stack in self._large_tables)

    @property
    def table_bytes(self) -> int:
        """The embedding tables' size, which `dense_bytes` includes."""
        return sum(map(_size, self._tables))

    @property
    def expert_bytes(self) -> int:
        return sum(len(layer.experts) * layer.layout.record_bytes for layer in self.expert_layers)

    @property
    def layer_matrices(self) -> list[Matrix]:
        """The dense matrices that every token of a step is multiplied by: all but the embedding and the LM head."""
        return [matrix for matrix, refs in self._matrices if ".layers." in refs[0].module] + [
            stack.matrix.member(index) for stack in self._stacks for index in range(stack.matrix.count)
        ]

    def allocate_dense(self, table_memory: Tensor | None = None) -> Tensor:
        """Returns one device allocation for the dense matrices. Embedding tables go in `table_memory`, if given."""
        on_device = [matrix for matrix in self._dense if table_memory is None or matrix not in self._tables]
        _assign_memory(memory := device_bytes(sum(map(_size, on_device)), self.device), on_device)
        if table_memory is not None:
            _assign_memory(table_memory, self._tables)
        return memory

    def allocate_large_tables(self, memory: Tensor) -> None:
        _assign_memory(memory, [stack.matrix for stack in self._large_tables])

    def load_dense(self, progress: Progress) -> None:
        nbytes = task_bytes(self.dense_bytes)
        stacks = self._stacks + [stack for stack in self._large_tables if len(stack.matrix.data)]
        tasks = [self._tasks(matrix, refs, nbytes) for matrix, refs in self._matrices]
        tasks += [stack.tasks(self.source, nbytes) for stack in stacks]
        run_tasks(chain.from_iterable(tasks), self.device, progress)

    @property
    def _dense(self) -> list[Matrix]:
        return [matrix for matrix, _ in self._matrices] + [stack.matrix for stack in self._stacks]

    def _stack(self, submatrices: Sequence[Submatrix], transposed: bool) -> MatrixStack:
        stored, shape = (
            self._format_of([submatrix.ref for submatrix in submatrices]),
            (len(submatrices[0].rows), submatrices[0].ref.cols),
        )
        keeps_format = not transposed and not any(
            submatrix.rows.start % stored.row_multiple for submatrix in submatrices
        )
        rows, cols = shape[::-1] if transposed else shape
        matrix = Matrix(stored if keeps_format else BF16, rows, cols, torch.empty(0), len(submatrices))
        self.shapes.append((matrix.format, rows, cols, len(submatrices)))
        return MatrixStack(matrix, submatrices, stored, transposed)

    def _tasks(self, matrix: Matrix, refs: Sequence[MatrixRef], nbytes: int) -> Iterator[Task]:
        size, planes, row = len(matrix.data), matrix.planes, 0
        step = round_up(max(1, nbytes * matrix.rows // size), ROW_MULTIPLE)
        for ref in refs:
            count = ref.loaded_shape[0]
            for first in range(0, count, step):
                rows = range(first, min(first + step, count))
                views = matrix.format.row_range(planes, row, len(rows))
                share = size * (row + len(rows)) // matrix.rows - size * row // matrix.rows
                yield partial(self._load_rows, matrix.format, ref, rows, views, share)
                row += len(rows)

    def _load_rows(self, fmt: Format, ref: MatrixRef, rows: range, views: Planes, nbytes: int) -> int:
        if order := ref.row_order and ref.row_order[rows.start : rows.stop]:
            rows = range(min(order) // ROW_MULTIPLE * ROW_MULTIPLE, max(order) + 1)
        [stacks] = self.source.read(ReadRequest([ref], rows))
        planes = tuple(stack[0] for stack in stacks)
        if order:
            planes = _in_order(fmt, ref, planes, torch.tensor(order) - rows.start)
        if ref.col_order:
            planes = fmt.take_cols(planes, ref.col_order)
        for view, plane in zip(views, planes, strict=True):
            view.copy_(plane)
        return nbytes

    def _format_of(self, refs: Sequence[MatrixRef]) -> Format:
        fmt = self.source.format_of(refs[0])
        for ref in refs[1:]:
            if (other := self.source.format_of(ref)) is not fmt:
                raise StokerError(f"{ref.module} is {other.name} but {refs[0].module} is {fmt.name}; they must agree.")
        if refs[0].cols % fmt.col_multiple:
            raise StokerError(
                f"{refs[0].module} has {refs[0].cols} columns; {fmt.name} needs a multiple of {fmt.col_multiple}."
            )
        return fmt


def _size(matrix: Matrix) -> int:
    return round_up(matrix.count * matrix.stride, ALIGNMENT)


def _assign_memory(memory: Tensor, matrices: Sequence[Matrix]) -> None:
    for matrix, block in zip(matrices, memory.split([*map(_size, matrices)]), strict=True):
        matrix.data = block


def _in_order(fmt: Format, ref: MatrixRef, planes: Planes, order: Tensor) -> Planes:
    """Reorders the rows. Refuses an order that would put rows with different scales into one block."""
    taken = fmt.take_rows(planes, order)
    for plane, before, after in zip(fmt.planes, planes, taken, strict=True):
        if 1 < plane.rows < ALL and not torch.equal(
            before[order // plane.rows], after[torch.arange(len(order)) // plane.rows]
        ):
            raise StokerError(
                f"{ref.module} is {fmt.name}, whose rows share scales and cannot be put in the order that we need. "
                "Pick a checkpoint in another format."
            )
    return taken
