"""The MoE block: it routes, and knows how to run an expert. Where experts are, and when they run, is the schedule's."""

from collections.abc import Callable, Sequence

from torch import Tensor

from stoker.checkpoint.source import MatrixRef, Stacked
from stoker.checkpoint.weights import ExpertRefs, Weights
from stoker.experts.schedule import DeviceExperts
from stoker.formats import Activation
from stoker.kernels.ops import Kernels, Routed, Slots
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


def stacked_experts(
    gate_up: str, down: str, count: int, hidden: int, width: int, *, alternating: bool = False, transposed: bool = False
) -> list[ExpertRefs]:
    """Experts stored in two tensors. An expert's up rows follow its gate rows, or alternate with them."""
    first_up, step = (1, 2) if alternating else (width, 1)
    return [
        (
            MatrixRef(gate_up, width, hidden, "expert", Stacked(expert, count, 0, 2 * width, step, transposed)),
            MatrixRef(gate_up, width, hidden, "expert", Stacked(expert, count, first_up, 2 * width, step, transposed)),
            MatrixRef(down, hidden, width, "expert", Stacked(expert, count, 0, hidden, 1, transposed)),
        )
        for expert in range(count)
    ]


class SharedExpert:
    """An expert for every token, kept with the dense weights. A sigmoid of the module `gate` weighs it."""

    def __init__(self, weights: Weights, module: str, gate: str, hidden: int, width: int) -> None:
        self.gate, self.width = gate, width
        [self._gate] = weights.matrices(MatrixRef(f"{module}.gate_proj", width, hidden))
        [self._up] = weights.matrices(MatrixRef(f"{module}.up_proj", width, hidden))
        self._down = Linear.load(weights, {f"{module}.down_proj": hidden}, width)

    def __call__(self, kernels: Kernels, x: Tensor, logits: Tensor, residual: Tensor, scale: float) -> None:
        self._down(kernels, kernels.gated(x, self._gate, self._up, logits), scale, add_to=residual)


class Moe:
    def __init__(
        self,
        weights: Weights,
        router: str,
        experts: Sequence[ExpertRefs],
        top_k: int,
        renormalise: bool,
        *,
        shared: SharedExpert | None = None,
        biased: bool = False,  # the router and the experts
        activation: Activation = Activation(),
    ) -> None:
        self._layer = weights.experts(experts, top_k, biased, activation)
        rows = {router: len(experts)} | ({shared.gate: 1} if shared else {})  # one launch for both
        self._router = Linear.load(weights, rows, self._layer.layout.hidden, biased)
        self._renormalise = renormalise
        self._shared = shared

    @property
    def activation_bytes(self) -> int:
        """Per token: each route's activation and output, and the router's logits and lists."""
        routes = 2 * self._layer.top_k * (self._layer.layout.width + self._layer.layout.hidden)
        return routes + 8 * self._router.rows + (2 * self._shared.width if self._shared else 0)

    def guess(self, step: Step, x: Tensor) -> Tensor:
        """The routes alone."""
        logits = self._router(step.kernels, x)[:, : len(self._layer.experts)]
        return step.kernels.route(logits, step.batch, self._layer.top_k, self._renormalise, None, None)[0]

    def __call__(
        self, step: Step, x: Tensor, residual: Tensor, scale: float, guess: Callable[[], Tensor] | None
    ) -> None:
        kernels, layer, count = step.kernels, self._layer, len(self._layer.experts)
        trace, log = (None if each is None else each[layer.index] for each in (step.trace, step.log))
        logits = self._router(kernels, x)
        routes, weights = kernels.route(logits[:, :count], step.batch, layer.top_k, self._renormalise, trace, log)
        groups = kernels.group_routes(routes, layer.layout, count)

        def run(placed: Routed, slots: Slots, out: Tensor) -> None:
            kernels.experts(placed, layer.layout, slots, groups, out)

        def run_shared() -> None:
            if self._shared:
                self._shared(kernels, x, logits[:, count], residual, scale)

        experts = DeviceExperts(run, runs_slices=groups is None, shared=run_shared, guess=guess)
        step.experts.run(layer.index, Routed(x, routes, weights), experts, residual, scale)
