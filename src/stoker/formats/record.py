"""An expert's record: the bytes that the CPU reads in place and that one copy puts in a GPU slot.

    record = slice 0 | slice 1 | ...        slice = gate [W, H] | up [W, H] | down [H, W] | biases, if any

H is the hidden size and W a part of the expert's width. Each slice is a whole small expert, and their outputs add
up, so one expert can be shared out between the link and the CPU, or between ranks. Biases are float32, [W + W + H];
the down bias is the first slice's, and zero in the others.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from stoker.formats.base import Format, round_up
from stoker.formats.field import ALL, Planes

MAX_SLICES = 8
RECORD_ALIGNMENT = 256
_SLICE_MULTIPLES = (128, 64)  # the first fills the widest CPU vector with 4-bit codes

Biases = tuple[Tensor, Tensor, Tensor]  # of gate, up and down


@dataclass(frozen=True)
class Activation:
    """g * sigmoid(steepness * g) * (u + up_shift), after clamping g to at most `limit` and u to within it."""

    limit: float = math.inf
    steepness: float = 1.0
    up_shift: float = 0.0

    def __call__(self, gate: Tensor, up: Tensor) -> Tensor:
        gate = gate.clamp(max=self.limit)
        return gate * torch.sigmoid(self.steepness * gate) * (up.clamp(-self.limit, self.limit) + self.up_shift)


@dataclass(frozen=True)
class ExpertLayout:
    hidden: int
    width: int
    gate: Format
    up: Format
    down: Format
    biased: bool = False
    activation: Activation = Activation()

    @cached_property
    def slices(self) -> int:
        for multiple in _SLICE_MULTIPLES:
            unit = max(multiple, self.down.col_multiple)
            for count in range(MAX_SLICES, 1, -1):
                if self.width % (count * unit) == 0:
                    return count
        return 1

    @property
    def slice_width(self) -> int:
        return self.width // self.slices

    @cached_property
    def up_offset(self) -> int:
        return self.gate.nbytes(self.slice_width, self.hidden)

    @cached_property
    def down_offset(self) -> int:
        return self.up_offset + self.up.nbytes(self.slice_width, self.hidden)

    @cached_property
    def bias_offset(self) -> int:
        return self.down_offset + self.down.nbytes(self.hidden, self.slice_width)

    @cached_property
    def slice_bytes(self) -> int:
        return round_up(self.bias_offset + self.biased * 4 * (2 * self.slice_width + self.hidden), RECORD_ALIGNMENT)

    @property
    def record_bytes(self) -> int:
        return self.slices * self.slice_bytes

    def pack(self, record: Tensor, gate: Planes, up: Planes, down: Planes, biases: Biases | None = None) -> None:
        """An ordered down matrix is stored without its order: the gate's and the up's rows are put in that order."""
        if self.down.ordered:
            rows = down[-1][0].long()
            gate, up = self.gate.take_rows(gate, rows), self.up.take_rows(up, rows)
            biases = biases and (biases[0][rows], biases[1][rows], biases[2])
            down = *down[:-1], torch.arange(self.slice_width, dtype=torch.int16).repeat(1, self.slices)
        gate_views, up_views, down_views = self._views(record)
        for view, data, plane in zip(gate_views + up_views, gate + up, self.gate.planes + self.up.planes, strict=True):
            view.copy_(data if plane.rows == ALL else data.unflatten(0, (self.slices, -1)))
        for view, data, plane in zip(down_views, down, self.down.planes, strict=True):
            view.copy_(data if plane.cols == ALL else data.unflatten(1, (self.slices, -1)).transpose(0, 1))
        if biases:
            gate_bias, up_bias, down_bias = self._bias_views(record)
            gate_bias[:], up_bias[:] = biases[0].view(self.slices, -1), biases[1].view(self.slices, -1)
            down_bias[0], down_bias[1:] = biases[2], 0

    def decode(self, record: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Gate, up and down in float32."""

        def joined(fmt: Format, views: Planes, dim: int) -> Tensor:
            return torch.cat([fmt.decode(planes) for planes in zip(*views, strict=True)], dim)

        gate, up, down = self._views(record)
        return joined(self.gate, gate, 0), joined(self.up, up, 0), joined(self.down, down, 1)

    def biases(self, record: Tensor) -> Biases:
        gate, up, down = self._bias_views(record)
        return gate.flatten(), up.flatten(), down[0]

    def _views(self, record: Tensor) -> tuple[Planes, Planes, Planes]:
        """Each plane is [slices, height, width]."""
        slices = record[: self.record_bytes].view(self.slices, -1)
        return (
            self.gate.views(slices, self.slice_width, self.hidden),
            self.up.views(slices[:, self.up_offset :], self.slice_width, self.hidden),
            self.down.views(slices[:, self.down_offset :], self.hidden, self.slice_width),
        )

    def _bias_views(self, record: Tensor) -> tuple[Tensor, ...]:
        sizes = [self.slice_width, self.slice_width, self.hidden]
        slices = record[: self.record_bytes].view(self.slices, -1)[:, self.bias_offset :]
        return slices.view(torch.float32)[:, : sum(sizes)].split(sizes, dim=1)
