"""The layout of an expert's record: the bytes that the CPU reads in place, and that one copy puts in a GPU slot.

    record = slice 0 | slice 1 | ...        slice = gate [W, H] | up [W, H] | down [H, W] | biases, if any

H is the hidden size and W a part of the expert's width. Each slice is a whole small expert, and their outputs add up,
so one expert can be divided between the GPU and the CPU, or between ranks. Biases are float32, [W + W + H]. The first
slice has the down bias, and the others have zeros there.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import torch
from torch import Tensor

from stoker.formats.base import Format, round_up
from stoker.formats.field import ALL, Plane, Planes

MAX_SLICES = 8
RECORD_ALIGNMENT = 256
ROW_MULTIPLE = 16  # every format can be cut at multiples of this many rows
_WORDS = {2: torch.int16, 4: torch.int32, 8: torch.int64}
_SLICE_MULTIPLES = (128, 64)  # the first fills the widest CPU vector with 4-bit codes

Biases = tuple[Tensor, Tensor, Tensor]  # of gate, up and down


@dataclass(frozen=True)
class ExpertPart:
    """Some of an expert's rows, which can be read and packed independently of the rest."""

    rows: range  # rows of gate and up: whole slices, or a part of one slice
    down_rows: range  # neighbouring parts may share a few


@dataclass(frozen=True)
class Activation:
    """Computes g * sigmoid(steepness * g + cubic * g³) * (u + up_shift), with g and |u| clamped to `limit`."""

    limit: float = math.inf
    steepness: float = 1.0
    up_shift: float = 0.0
    cubic: float = 0.0

    def __call__(self, gate: Tensor, up: Tensor) -> Tensor:
        gate = gate.clamp(max=self.limit)
        opening = torch.sigmoid(self.steepness * gate + (self.cubic * gate**3 if self.cubic else 0))
        return gate * opening * (up.clamp(-self.limit, self.limit) + self.up_shift)


TANH_GELU = Activation(steepness=(8 / math.pi) ** 0.5, cubic=0.044715 * (8 / math.pi) ** 0.5)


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

    def parts(self, nbytes: int) -> list[ExpertPart]:
        """Cuts an expert into parts of about `nbytes` each."""
        whole, width = nbytes // self.slice_bytes, self.slice_width
        if whole:
            starts = list(range(0, self.width, whole * width))
        else:
            step = round_up(-(-width // round(self.slice_bytes / nbytes)), ROW_MULTIPLE)
            starts = [first + row for first in range(0, self.width, width) for row in range(0, width, step)]

        def down_rows(start: int, stop: int) -> range:
            first = self.hidden * start // self.width // ROW_MULTIPLE * ROW_MULTIPLE
            return range(first, min(round_up(-(-self.hidden * stop // self.width), ROW_MULTIPLE), self.hidden))

        return [ExpertPart(range(*ends), down_rows(*ends)) for ends in pairwise([*starts, self.width])]

    def pack(self, record: Tensor, gate: Planes, up: Planes, down: Planes, biases: Biases | None = None) -> None:
        gate, up, down, stacked = (tuple(tensor[None] for tensor in group) for group in (gate, up, down, biases or ()))
        self.pack_part(record[None], ExpertPart(range(self.width), range(self.hidden)), gate, up, down, stacked)

    def pack_part(
        self, records: Tensor, part: ExpertPart, gate: Planes, up: Planes, down: Planes, biases: Sequence[Tensor] | None
    ) -> None:
        """Packs one part of several experts into their records.

        Every tensor has a first dimension for experts. Planes hold only the part's rows, while biases are whole. An
        ordered down matrix loses its permutation, which is applied to the rows of gate and up instead.
        """
        order = down[-1][:, 0].long() if self.down.ordered else None
        targets = None if order is None else order.argsort()[:, part.rows.start : part.rows.stop]
        if order is not None:
            down = *down[:-1], torch.arange(self.slice_width, dtype=torch.int16).repeat(1, 1, self.slices)
        gate_views, up_views, down_views = self._views(records)
        for view, data, plane in zip(gate_views + up_views, gate + up, self.gate.planes + self.up.planes, strict=True):
            if plane.rows == ALL:
                view.copy_(data[:, None])
            elif targets is None:
                self._put_rows(view, data, plane, part.rows)
            else:
                self._scatter_rows(view, data, plane, targets)
        for view, data, plane in zip(down_views, down, self.down.planes, strict=True):
            sliced = data[:, None] if plane.cols == ALL else data.unflatten(2, (self.slices, -1)).transpose(1, 2)
            _copy(view.narrow(2, part.down_rows.start // plane.rows, data.shape[1]), sliced)
        if biases:
            *views, down_view = self._bias_views(records)
            for view, bias in zip(views, biases[:2], strict=True):
                view.copy_((bias if order is None else bias.gather(1, order)).unflatten(1, (self.slices, -1)))
            down_view[:, 0].copy_(biases[2])
            down_view[:, 1:].zero_()

    def _put_rows(self, view: Tensor, data: Tensor, plane: Plane, rows: range) -> None:
        (first, row), count = divmod(rows.start, self.slice_width), max(1, len(rows) // self.slice_width)
        top = row // plane.rows
        _copy(view[:, first : first + count, top : top + data.shape[1] // count], data.unflatten(1, (count, -1)))

    def _scatter_rows(self, view: Tensor, data: Tensor, plane: Plane, targets: Tensor) -> None:
        rows = data.repeat_interleave(plane.rows, 1)[:, : targets.shape[1]] if plane.rows > 1 else data
        experts, slices = torch.arange(len(view))[:, None], targets // self.slice_width
        view[experts, slices, targets % self.slice_width // plane.rows] = rows.to(view.device)

    def decode(self, record: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the gate, up and down matrices in float32."""

        def joined(fmt: Format, views: Planes, dim: int) -> Tensor:
            return torch.cat([fmt.decode(planes) for planes in zip(*views, strict=True)], dim)

        gate, up, down = self._views(record)
        return joined(self.gate, gate, 0), joined(self.up, up, 0), joined(self.down, down, 1)

    def biases(self, record: Tensor) -> Biases:
        gate, up, down = self._bias_views(record)
        return gate.flatten(), up.flatten(), down[0]

    def _views(self, record: Tensor) -> tuple[Planes, Planes, Planes]:
        """Returns the planes of gate, up and down, each of [..., slices, height, width]."""
        slices = self._slices(record)
        return (
            self.gate.views(slices, self.slice_width, self.hidden),
            self.up.views(slices[..., self.up_offset :], self.slice_width, self.hidden),
            self.down.views(slices[..., self.down_offset :], self.hidden, self.slice_width),
        )

    def _bias_views(self, record: Tensor) -> tuple[Tensor, ...]:
        sizes = [self.slice_width, self.slice_width, self.hidden]
        return self._slices(record)[..., self.bias_offset :].view(torch.float32)[..., : sum(sizes)].split(sizes, -1)

    def _slices(self, record: Tensor) -> Tensor:
        return record[..., : self.record_bytes].unflatten(-1, (self.slices, -1))


def _copy(view: Tensor, data: Tensor) -> None:
    """Copies `data` to `view`. A row of a few bytes is copied as one wide element, which avoids a slow inner loop."""
    nbytes = data.shape[-1] * data.itemsize
    if nbytes in _WORDS and data.stride(-1) == 1:
        count = data.shape[-1]
        if math.gcd(count, data.data_ptr() // data.itemsize, data.storage_offset(), *data.stride()[:-1]) == count:
            view, data = view.view(_WORDS[nbytes]), data.view(_WORDS[nbytes])
    view.copy_(data)
