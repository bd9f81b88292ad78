"""What a forward pass is given."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from stoker.experts.schedule import ExpertSchedule
from stoker.kernels.ops import Batch, Kernels
from stoker.layers.ranks import Ranks
from stoker.state.pool import LayerState


@dataclass(frozen=True)
class ForwardContext:
    kernels: Kernels
    ranks: Ranks
    batch: Batch
    state: Sequence[LayerState]  # for each of the profile's specs
    experts: ExpertSchedule
    sampled: Tensor  # each row's last token; see `Batch.ids`
    trace: Tensor | None  # [MoE layers, trace tokens, K]: routing to replay, for benchmarks
    log: Tensor | None  # [MoE layers, T or more, K]: gets the routes
