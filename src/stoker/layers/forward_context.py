"""Everything that a forward pass needs apart from the weights."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from stoker.experts.schedule import ExpertSchedule
from stoker.kernels.interface import Kernels
from stoker.kernels.ops import Batch
from stoker.layers.images import AxisOffsets, StepImages
from stoker.layers.ranks import Ranks
from stoker.state.pool import LayerState


@dataclass(frozen=True)
class ForwardContext:
    kernels: Kernels
    ranks: Ranks
    batch: Batch
    state: Sequence[LayerState]  # one for each spec in the model's `StateLayout`
    experts: ExpertSchedule
    forced_routes: Tensor | None  # [MoE layers, T or more, K]: replaces the routers' choices, for benchmarks
    route_log: Tensor | None  # [MoE layers, T or more, K]: receives a copy of the routes
    routed_batch: Batch | None = None  # what routers see of a batch with drafts, in which an unused draft is padding
    deferred: list[Callable[[Batch], object]] | None = None  # with drafts: collects the updates that `advance` puts off
    images: StepImages | None = None

    @property
    def axis_offsets(self) -> AxisOffsets | None:
        return self.images.offsets if self.images else None

    def advance(self, update: Callable[[Batch], object]) -> None:
        """Runs an update of recurrent state: at once, or with drafts, on the accepted tokens once they are known."""
        if self.deferred is None:
            update(self.batch)
        else:
            self.deferred.append(update)
