"""The MoE block, which routes tokens and runs experts. An `ExpertSchedule` decides where and when they run."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from stoker.checkpoint.config import Config
from stoker.checkpoint.source import MatrixRef, Stacked
from stoker.checkpoint.weights import ExpertRefs, Weights
from stoker.errors import StokerError
from stoker.experts.schedule import DeviceExperts, NextRouter
from stoker.formats import Activation
from stoker.kernels.ops import Routed, Score, Scoring, Slots
from stoker.layers.forward_context import ForwardContext
from stoker.layers.linear import Linear
from stoker.layers.mlp import PROJECTIONS, Mlp


def separate_experts(
    module: str, count: int, hidden: int, width: int, names: Sequence[str] = PROJECTIONS
) -> list[ExpertRefs]:
    """Lists experts that are stored as one module each. `names` are those of the gate, up and down matrices."""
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
    """Lists experts stored in two tensors. An expert's up rows follow its gate rows, or alternate with them."""
    first_up, row_step = (1, 2) if alternating else (width, 1)
    return [
        (
            MatrixRef(gate_up, width, hidden, "expert", Stacked(expert, count, 0, 2 * width, row_step, transposed)),
            MatrixRef(
                gate_up, width, hidden, "expert", Stacked(expert, count, first_up, 2 * width, row_step, transposed)
            ),
            MatrixRef(down, hidden, width, "expert", Stacked(expert, count, 0, hidden, 1, transposed)),
        )
        for expert in range(count)
    ]


def scoring_of(
    weights: Weights,
    config: Config,
    score: Score,
    renormalise: bool,
    bias: Tensor | None,
    groups: int = 1,
    kept: int = 1,
) -> Scoring:
    """Builds a router's `Scoring` from the keys that DeepSeek's configs use."""
    count, top_k = config.n_routed_experts, config.num_experts_per_tok
    if not 0 < kept <= groups or count % groups or count // groups < 2 or kept * count // groups < top_k:
        raise StokerError(
            f"The config takes {top_k} of {count} experts from {kept} of {groups} groups, which cannot be."
        )
    scales = torch.full((count,), float(config.routed_scaling_factor), device=weights.device.torch)
    return Scoring(score, renormalise, scales, bias, groups, kept)


class Moe:
    def __init__(
        self,
        weights: Weights,
        router: str,
        experts: Sequence[ExpertRefs],
        top_k: int,
        renormalise: bool = True,  # whether the top-k softmax weights are scaled to sum to one
        *,
        scoring: Scoring | None = None,  # replaces the plain softmax
        shared: Mlp | None = None,  # the shared expert, which is kept with the dense weights
        shared_gate: str | None = None,  # the module whose sigmoid scales the shared expert
        biased: bool = False,  # whether the router and the experts have biases
        activation: Activation = Activation(),
    ) -> None:
        self._layer = weights.experts(experts, top_k, biased, activation)
        self.hidden, self._count = self._layer.layout.hidden, len(experts)
        rows = {router: len(experts)} | ({shared_gate: 1} if shared_gate else {})  # one launch for both
        self._router = Linear.load(weights, rows, self.hidden, biased)
        self._renormalise, self._scoring = renormalise, scoring
        self._shared = shared
        weights.shapes.append(scoring and scoring.by_token is None)

    @property
    def activation_bytes(self) -> int:
        """Counts, per token, each route's activation and output, and the router's logits and lists."""
        routes = 2 * self._layer.top_k * (self._layer.layout.width + self.hidden)
        return routes + 8 * self._router.rows + (self._shared.activation_bytes if self._shared else 0)

    def as_next_router(self, ctx: ForwardContext, read_input: Callable[[], Tensor]) -> NextRouter:
        """Lets the layer before this one predict this one's routes, from the input that `read_input` gives."""

        def predict() -> Tensor:
            return self._route(ctx, self._router(ctx.kernels, read_input()), None, None)[0]

        return NextRouter(predict, is_blind=ctx.forced_routes is not None)

    def __call__(
        self,
        ctx: ForwardContext,
        x: Tensor,
        residual: Tensor,
        scale: float,
        next_router: NextRouter | None,
        *,
        for_router: Tensor | None = None,  # the router's input, if that is not `x`
        meanwhile: Callable[[], None] = lambda: None,  # the layer's other work, which runs while misses are fetched
    ) -> None:
        kernels, layer, count = ctx.kernels, self._layer, self._count
        forced, log = (None if routes is None else routes[layer.index] for routes in (ctx.forced_routes, ctx.route_log))
        logits = self._router(kernels, x if for_router is None else for_router)
        routes, weights = self._route(ctx, logits, forced, log)
        groups = kernels.group_routes(routes, layer.layout, len(layer.experts))

        def run(placed: Routed, slots: Slots, out: Tensor) -> None:
            kernels.experts(placed, layer.layout, slots, groups, out)

        def run_shared() -> None:
            meanwhile()
            if self._shared:
                self._shared(kernels, x, residual, scale, logits[:, count] if self._router.rows > count else None)

        experts = DeviceExperts(run, runs_slices=groups is None, shared=run_shared, next_router=next_router)
        ctx.experts.run(layer.index, Routed(x, routes, weights), experts, residual, scale)

    def _route(
        self, ctx: ForwardContext, logits: Tensor, forced: Tensor | None, log: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Returns routes as indices among this rank's experts. Routes to another expert group become -1."""
        kernels, logits, top_k, share = ctx.kernels, logits[:, : self._count], self._layer.top_k, self._layer.share
        batch = ctx.routed_batch or ctx.batch
        if self._scoring:
            routes, weights = kernels.route_scored(logits, batch, top_k, self._scoring, forced, log)
        else:
            routes, weights = kernels.route(logits, batch, top_k, self._renormalise, forced, log)
        if share.expert_groups > 1:
            kernels.in_torch(
                lambda: routes.copy_(
                    (routes // share.expert_groups).where(routes % share.expert_groups == share.expert_group, -1)
                )
            )
        return routes, weights
