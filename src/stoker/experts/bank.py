"""Every expert of the model, as one record each, still quantised."""

from collections.abc import Sequence

import torch
from torch import Tensor

from stoker.checkpoint.source import TensorSource
from stoker.checkpoint.weights import ExpertLayer, Progress
from stoker.formats import ExpertLayout
from stoker.kernels.ops import Slots


class ExpertBank:
    """Records lie layer after layer in `memory`: pinned host memory, or the device's own when they all fit."""

    def __init__(self, layouts: Sequence[ExpertLayout], experts: int, memory: Tensor, first_offset: int = 0) -> None:
        self.layouts = tuple(layouts)
        self.experts = experts
        sizes = torch.tensor([layout.record_bytes for layout in layouts]).repeat_interleave(experts)
        offsets = first_offset + sizes.cumsum(0) - sizes
        self._starts = offsets.tolist()
        self.records = Slots(memory, offsets.view(len(layouts), experts).to(memory.device))

    @property
    def slot_bytes(self) -> int:
        return max(layout.record_bytes for layout in self.layouts)

    def layer(self, index: int) -> Slots:
        """A layer's experts as slots, numbered by expert id."""
        return Slots(self.records.memory, self.records.offsets[index])

    def record(self, layer: int, expert: int) -> Tensor:
        start = self._starts[layer * self.experts + expert]
        return self.records.memory[start : start + self.layouts[layer].record_bytes]

    def load(self, layers: Sequence[ExpertLayer], source: TensorSource, progress: Progress) -> None:
        """Reads one expert at a time, so that loading never holds a second copy of them."""
        staging = None if self.records.memory.is_cpu else torch.zeros(self.slot_bytes, dtype=torch.uint8)
        for layer in layers:
            for expert, refs in enumerate(layer.experts):
                record = self.record(layer.index, expert)
                biases = tuple(map(source.bias, refs)) if layer.layout.biased else None
                layer.layout.pack(record if staging is None else staging, *map(source.matrix, refs), biases)
                if staging is not None:
                    record.copy_(staging[: len(record)])
                progress(len(record))
