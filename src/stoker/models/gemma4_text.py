"""Gemma 4: mostly sliding windows, a dense MLP beside the experts, and a norm after every block as well as before."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor

from stoker.checkpoint.config import Config
from stoker.checkpoint.gguf.gemma4 import GGUF
from stoker.checkpoint.weights import Weights
from stoker.experts.schedule import NextRouter
from stoker.formats.record import TANH_GELU
from stoker.kernels.ops import Score, Scoring
from stoker.layers.attention import Attention
from stoker.layers.decoder import Decoder, Scales, layer_kinds, require
from stoker.layers.forward_context import ForwardContext
from stoker.layers.linear import RmsNorm, zeros
from stoker.layers.mlp import Mlp
from stoker.layers.moe import Moe, separate_experts, stacked_experts

__all__ = ["GGUF", "build"]


def build(config: Config, weights: Weights) -> Decoder:
    require(config, enable_moe_block=True, hidden_activation="gelu_pytorch_tanh")
    require(config, hidden_size_per_layer_input=None, num_kv_shared_layers=None)
    if config.use_bidirectional_attention == "all":
        require(config, use_bidirectional_attention="vision")
    layer_kinds(config, "sliding_attention", "full_attention")
    root = "model.language_model" if weights.source.has("model.language_model.embed_tokens") else "model"
    finish = RmsNorm(weights, f"{root}.norm", config.hidden_size, config.rms_norm_eps)
    scales = Scales(embedding=config.hidden_size**0.5, logit_cap=config.final_logit_softcapping)
    return Decoder(weights, config, partial(_Layer, weights, config), finish, scales, root=root)


class _Layer:
    def __init__(self, weights: Weights, config: Config, module: str, index: int) -> None:
        hidden, kind, self._eps = config.hidden_size, config.layer_types[index], config.rms_norm_eps
        slides = kind == "sliding_attention"
        self._attention = Attention(
            weights,
            f"{module}.self_attn",
            config.per_layer_config[index],
            qk_norm="head",
            normed_values=True,
            values="k_proj" if config.attention_k_eq_v and not slides else "v_proj",
            rope_kind=kind,
            scale=1.0,
            window=config.sliding_window if slides else None,
        )
        self._mlp = Mlp(weights, f"{module}.mlp", hidden, config.intermediate_size, TANH_GELU)
        shape, stack = (config.num_experts, hidden, config.moe_intermediate_size), f"{module}.experts"
        if weights.source.has(f"{stack}.gate_up_proj"):
            experts = stacked_experts(f"{stack}.gate_up_proj", f"{stack}.down_proj", *shape)
        else:
            experts = separate_experts(stack, *shape)
        scoring = Scoring(Score.SOFTMAX, True, weights.vector(f"{module}.router.per_expert_scale", len(experts)))
        router, top_k = f"{module}.router.proj", config.top_k_experts
        self._moe = Moe(weights, router, experts, top_k, scoring=scoring, activation=TANH_GELU)
        self._router_norm = weights.vector(f"{module}.router.scale", hidden) * hidden**-0.5
        self._scale = float(weights.vector(f"{module}.layer_scalar", 1))

        def norms(*names: str) -> list[RmsNorm]:
            return [RmsNorm(weights, f"{module}.{name}", hidden, self._eps) for name in names]

        self._before_attention, self._after_attention = norms("input_layernorm", "post_attention_layernorm")
        self._before_mlp, self._after_mlp = norms("pre_feedforward_layernorm", "post_feedforward_layernorm_1")
        self._before_moe, self._after_moe = norms("pre_feedforward_layernorm_2", "post_feedforward_layernorm_2")
        [self._after_both] = norms("post_feedforward_layernorm")
        self.state_specs = self._attention.state_specs
        both = self._mlp.activation_bytes + self._moe.activation_bytes + 16 * hidden
        self.activation_bytes = 4 * hidden + max(self._attention.activation_bytes, both)

    def __call__(
        self, ctx: ForwardContext, residual: Tensor, state: Sequence[Any], next_layer: "_Layer | None"
    ) -> Tensor:
        kernels = ctx.kernels
        mixed = ctx.ranks.add_up(self._attention(ctx, self._before_attention(kernels, residual), state, None, 1.0))
        residual = self._after_attention.in_place(kernels, mixed, residual)
        sparse, dense = outputs = zeros(kernels, residual.expand(2, -1, -1))  # one tensor, for one reduction

        def run_mlp() -> None:
            self._mlp(kernels, self._before_mlp(kernels, residual), dense)

        next_router = next_layer._as_next_router(ctx, residual) if next_layer else None
        x, for_router = self._before_moe(kernels, residual), kernels.rms_norm(residual, self._router_norm, self._eps)
        self._moe(ctx, x, sparse, 1.0, next_router, for_router=for_router, meanwhile=run_mlp)
        ctx.ranks.add_up(outputs)
        both = self._after_moe.in_place(kernels, sparse, self._after_mlp.in_place(kernels, dense))
        return self._after_both.in_place(kernels, both, residual, self._scale)

    def _as_next_router(self, ctx: ForwardContext, residual: Tensor) -> NextRouter:
        return self._moe.as_next_router(ctx, partial(ctx.kernels.rms_norm, residual, self._router_norm, self._eps))
