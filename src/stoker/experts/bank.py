"""The expert bank: all of the model's experts, still quantised, each packed into one contiguous *record*."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import torch
from torch import Tensor

from stoker.checkpoint.source import ReadRequest, TensorSource
from stoker.checkpoint.threads import Progress, Task, run_tasks, task_bytes
from stoker.checkpoint.weights import ExpertLayer, ExpertRefs
from stoker.errors import StokerError
from stoker.experts.ring import PinnedRing
from stoker.formats import ExpertLayout, Planes
from stoker.formats.record import ExpertPart
from stoker.hardware.device import Device
from stoker.kernels.interface import Kernels
from stoker.kernels.ops import Slots


class ExpertBank:
    """Holds the records, layer after layer, in pinned host memory or, if they all fit there, in GPU memory."""

    def __init__(
        self,
        layouts: Sequence[ExpertLayout],
        experts: int,
        memory: Tensor,
        first_offset: int = 0,
        pinned_layers: int | None = None,
        ring: PinnedRing | None = None,
    ) -> None:
        """GPU kernels can read the first `pinned_layers` layers. That is all of them, unless the driver refused.

        The other layers' experts reach those kernels through `ring`. Without one, only the driver can copy them.
        """
        self.layouts = tuple(layouts)
        self.experts = experts
        self.pinned_layers = len(layouts) if pinned_layers is None else pinned_layers
        self.ring = ring
        sizes = torch.tensor([layout.record_bytes for layout in layouts], dtype=torch.int64).repeat_interleave(experts)
        offsets = first_offset + sizes.cumsum(0) - sizes
        self._starts = offsets.tolist()
        self.records = Slots(memory, offsets.view(len(layouts), experts).to(memory.device))

    @property
    def slot_bytes(self) -> int:
        return max(layout.record_bytes for layout in self.layouts)

    @property
    def most_staged(self) -> int | None:
        """The most experts that can be read from disk for one fetch, or None if the bank holds them all."""
        return None

    def layer(self, index: int) -> Slots:
        """Presents a layer's experts as slots, so that a kernel can run them in place with expert ids as routes."""
        return Slots(self.records.memory, self.records.offsets[index])

    def addresses(self, kernels: Kernels, device: torch.device) -> Tensor:
        """The address from which the fetch kernel reads each record, as [layers, experts]."""
        first_address = kernels.address_of(self.records.memory) if self.pinned_layers else 0
        return (first_address + self.records.offsets).to(device)

    def record(self, layer: int, expert: int) -> Tensor:
        start = self._starts[layer * self.experts + expert]
        return self.records.memory[start : start + self.layouts[layer].record_bytes]

    def load(self, layers: Sequence[ExpertLayer], source: TensorSource, progress: Progress) -> None:
        """Fills the bank. A task reads several small experts or part of a large one, so temporaries stay small."""
        nbytes = task_bytes(self.experts * sum(layout.record_bytes for layout in self.layouts))
        tasks = (task for layer in layers for task in self._tasks(layer, source, nbytes))
        run_tasks(tasks, Device(self.records.memory.device.type), progress)

    def _tasks(self, layer: ExpertLayer, source: TensorSource, nbytes: int) -> Iterator[Task]:
        size, start = layer.layout.record_bytes, self._starts[layer.index * self.experts]
        records = self.records.memory[start : start + self.experts * size].view(self.experts, size)
        batch, parts = max(1, nbytes // size), layer.layout.parts(nbytes)
        for first in range(0, self.experts, batch):
            experts = slice(first, first + batch)
            for part in parts:
                yield partial(load_part, source, layer, experts, part, records[experts])


def load_part(
    source: TensorSource,
    layer: ExpertLayer,
    which: slice,
    part: ExpertPart,
    records: Tensor,
    packing: AbstractContextManager[object] | None = None,
) -> int:
    """Reads one part of some experts, and packs it into `records` inside `packing`. Returns the bytes filled."""
    layout, experts, width = layer.layout, layer.experts[which], layer.share.width
    gates, ups, downs = zip(*experts, strict=True)
    rows = width[part.rows.start : part.rows.stop]
    gate, up, down = source.read(ReadRequest(gates, rows), ReadRequest(ups, rows), ReadRequest(downs, part.down_rows))
    if len(width) < downs[0].cols:
        down = layout.down.take_cols(down, width)
    if layout.gate.ordered or layout.up.ordered:
        _check_orders(layout, experts, gate, up)
    biases = None
    if layout.biased and part.rows.start == 0:
        *gate_up, down_bias = (torch.stack([source.bias(ref) for ref in refs]) for refs in (gates, ups, downs))
        biases = [*(each[:, width.start : width.stop] for each in gate_up), down_bias * (width.start == 0)]
    with packing or nullcontext():
        layout.pack_part(records, part, gate, up, down, biases)
    return records.numel() * part.rows.stop // layout.width - records.numel() * part.rows.start // layout.width


def _check_orders(layout: ExpertLayout, experts: Sequence[ExpertRefs], gate: Planes, up: Planes) -> None:
    """With act-order, kernels permute an expert's input once for gate and up, so both need the same order."""
    for index, refs in enumerate(experts):
        if layout.gate.ordered != layout.up.ordered or not torch.equal(gate[-1][index], up[-1][index]):
            raise StokerError(
                f"{refs[0].module} and {refs[1].module} order their columns differently (g_idx), which we cannot run. "
                "Pick a checkpoint without act-order."
            )
