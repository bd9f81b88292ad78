"""What a model is built from. Building it checks every shape and counts every byte, but reads no matrix yet."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from stoker.checkpoint.source import MatrixRef, TensorSource
from stoker.errors import StokerError
from stoker.formats import Activation, ExpertLayout, Format, Matrix
from stoker.formats.base import round_up
from stoker.hardware.arena import ALIGNMENT
from stoker.hardware.device import Device
from stoker.hardware.memory import device_bytes

ExpertRefs = tuple[MatrixRef, MatrixRef, MatrixRef]  # gate, up, down
Progress = Callable[[int], None]  # told of each piece of bytes that is loaded


@dataclass(frozen=True)
class ExpertLayer:
    index: int  # among the layers that have experts
    layout: ExpertLayout
    experts: Sequence[ExpertRefs]
    top_k: int


class Weights:
    def __init__(self, source: TensorSource, device: Device) -> None:
        self.source = source
        self.device = device
        self.expert_layers: list[ExpertLayer] = []
        self._matrices: list[tuple[Matrix, list[MatrixRef]]] = []

    def vector(self, name: str, *shape: int) -> Tensor:
        return self.source.vector(name, *shape).to(self.device.torch)

    def matrices(self, *refs: MatrixRef) -> list[Matrix]:
        """These matrices stacked by rows into as few as their formats allow. They have no data until `load_dense`."""
        stacks: list[tuple[Matrix, list[MatrixRef]]] = []
        for ref in refs:
            fmt = self._format_of([ref])
            if not stacks or stacks[-1][0].format is not fmt or stacks[-1][0].rows % fmt.row_multiple:
                stacks.append((Matrix(fmt, 0, ref.cols, torch.empty(0)), []))
            stacks[-1][0].rows += ref.rows
            stacks[-1][1].append(ref)
        self._matrices += stacks
        return [matrix for matrix, _ in stacks]

    def experts(
        self, experts: Sequence[ExpertRefs], top_k: int, biased: bool = False, activation: Activation = Activation()
    ) -> ExpertLayer:
        if not 1 <= top_k <= len(experts):
            raise StokerError(f"The config routes each token to {top_k} of {len(experts)} experts, which cannot be.")
        gate, up, down = map(self._format_of, zip(*experts, strict=True))
        for ref in experts[0] if biased else ():
            self.source.bias(ref)  # a layer's biases are one tensor, so this checks them all
        layout = ExpertLayout(experts[0][0].cols, experts[0][0].rows, gate, up, down, biased, activation)
        self.expert_layers.append(ExpertLayer(len(self.expert_layers), layout, experts, top_k))
        return self.expert_layers[-1]

    @property
    def dense_bytes(self) -> int:
        return sum(self._sizes())

    @property
    def expert_bytes(self) -> int:
        return sum(len(layer.experts) * layer.layout.record_bytes for layer in self.expert_layers)

    def load_dense(self, progress: Progress) -> None:
        blocks = device_bytes(self.dense_bytes, self.device).split(list(self._sizes()))
        for (matrix, refs), block in zip(self._matrices, blocks, strict=True):
            matrix.data, row = block, 0
            for ref in refs:
                views = matrix.format.row_range(matrix.planes, row, ref.rows)
                planes = self.source.matrix(ref)
                if ref.row_order:
                    planes = matrix.format.take_rows(planes, torch.tensor(ref.row_order))
                for view, plane in zip(views, planes, strict=True):
                    view.copy_(plane)
                row += ref.rows
            progress(len(block))

    def _sizes(self) -> Iterator[int]:
        return (round_up(matrix.format.nbytes(matrix.rows, matrix.cols), ALIGNMENT) for matrix, _ in self._matrices)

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
