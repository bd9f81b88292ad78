"""An expert's record: the bytes that the CPU reads in place and that one copy puts in a GPU slot.

    record = slice 0 | slice 1 | ...        slice = gate [W, H] | up [W, H] | down [H, W]

H is the hidden size and W a part of the expert's width. Each slice is a whole small expert, and their outputs add
up, so one expert can be shared out between the link and the CPU, or between ranks.
"""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from stoker.formats.base import Format, Planes, round_up

MAX_SLICES = 8
RECORD_ALIGNMENT = 256
_SLICE_MULTIPLES = (128, 64)  # the first fills the widest CPU vector with 4-bit codes


@dataclass(frozen=True)
class ExpertLayout:
    hidden: int
    width: int
    gate_up: Format
    down: Format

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
        return self.gate_up.nbytes(self.slice_width, self.hidden)

    @property
    def down_offset(self) -> int:
        return 2 * self.up_offset

    @cached_property
    def slice_bytes(self) -> int:
        return round_up(self.down_offset + self.down.nbytes(self.hidden, self.slice_width), RECORD_ALIGNMENT)

    @property
    def record_bytes(self) -> int:
        return self.slices * self.slice_bytes

    def pack(self, record: Tensor, gate: Planes, up: Planes, down: Planes) -> None:
        gate_views, up_views, down_views = self._views(record)
        for view, plane in zip(gate_views + up_views, gate + up, strict=True):
            view.copy_(plane.unflatten(0, (self.slices, -1)))
        for view, plane, kind in zip(down_views, down, self.down.planes, strict=True):
            view.copy_(plane.unflatten(1, (self.slices, -1)).transpose(0, 1) if kind.cols else plane)

    def decode(self, record: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Gate, up and down in float32."""

        def joined(fmt: Format, views: Planes, dim: int) -> Tensor:
            return torch.cat([fmt.decode(planes) for planes in zip(*views, strict=True)], dim)

        gate, up, down = self._views(record)
        return joined(self.gate_up, gate, 0), joined(self.gate_up, up, 0), joined(self.down, down, 1)

    def _views(self, record: Tensor) -> tuple[Planes, Planes, Planes]:
        """Each plane is [slices, height, width]."""
        slices = record[: self.record_bytes].view(self.slices, -1)
        return (
            self.gate_up.views(slices, self.slice_width, self.hidden),
            self.gate_up.views(slices[:, self.up_offset :], self.slice_width, self.hidden),
            self.down.views(slices[:, self.down_offset :], self.hidden, self.slice_width),
        )
