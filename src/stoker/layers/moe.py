"""The MoE block: it routes, and knows how to run an expert. Where experts are, and when they run, is the schedule's."""

from collections.abc import Sequence

from torch import Tensor

from stoker.checkpoint.source import MatrixRef
from stoker.checkpoint.weights import ExpertRefs, Weights
from stoker.experts.schedule import DeviceExperts
from stoker.kernels.ops import Routed, Slots
from stoker.layers.linear import Linear
from stoker.layers.step import Step


def separate_experts(
    module: str, count: int, hidden: int, width: int, names: Sequence[str] = ("gate_proj", "up_proj", "down_proj")
) -> list[ExpertRefs]:
    """Experts stored as a module each. `names` are those of the gate, up and down matrices."""
    gate, up, down = names
    return [
        (
            MatrixRef(f"{module}.{expert}.{gate}", width, hidden, "expert"),
            MatrixRef(f"{module}.{expert}.{up}", width, hidden, "expert"),
            MatrixRef(f"{module}.{expert}.{down}", hidden, width, "expert"),
        )
        for expert in range(count)
    ]


class Moe:
    def __init__(
        self, weights: Weights, router: str, experts: Sequence[ExpertRefs], top_k: int, renormalise: bool
    ) -> None:
        self._layer = weights.experts(experts, top_k)
        self._router = Linear.load(weights, {router: len(experts)}, self._layer.layout.hidden)
        self._renormalise = renormalise

    @property
    def activation_bytes(self) -> int:
        """Per token: each route's activation and output, and the router's logits and lists."""
        return 2 * self._layer.top_k * (self._layer.layout.width + self._layer.layout.hidden) + 8 * self._router.rows

    def __call__(self, step: Step, x: Tensor, residual: Tensor, scale: float) -> None:
        kernels, layer = step.kernels, self._layer
        trace = None if step.trace is None else step.trace[layer.index]
        routes, weights = kernels.route(self._router(kernels, x), step.batch, layer.top_k, self._renormalise, trace)
        groups = kernels.group_routes(routes, len(layer.experts))

        def run(placed: Routed, slots: Slots, out: Tensor) -> None:
            kernels.experts(placed, layer.layout, slots, groups, out)

        experts = DeviceExperts(run, runs_slices=groups is None)
        step.experts.run(layer.index, Routed(x, routes, weights), experts, residual, scale)
