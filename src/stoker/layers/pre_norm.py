"""The usual pre-norm layer: each of its two blocks reads a norm of the residual stream, and adds its output to it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from stoker.checkpoint.config import Config
from stoker.checkpoint.weights import Weights
from stoker.layers.attention import Attention
from stoker.layers.decoder import Decoder, Layer, Mixer, Scales, require
from stoker.layers.forward_context import ForwardContext
from stoker.layers.latent_attention import LatentAttention
from stoker.layers.linear import RmsNorm
from stoker.layers.mlp import Mlp
from stoker.layers.moe import Moe
from stoker.layers.mtp import MTP_LAYER, MtpHead, MtpInput
from stoker.state.layout import StateSpec


@dataclass(frozen=True)
class _Layer:
    mixer_norm: RmsNorm
    mixer: Mixer
    mlp_norm: RmsNorm
    mlp: Moe | Mlp
    scale: float

    @property
    def state_specs(self) -> Sequence[StateSpec]:
        return self.mixer.state_specs

    @property
    def activation_bytes(self) -> int:
        return max(self.mixer.activation_bytes, self.mlp.activation_bytes)

    def __call__(
        self, ctx: ForwardContext, residual: Tensor, state: Sequence[Any], next_layer: "_Layer | None"
    ) -> Tensor:
        with ctx.ranks.adding_to(residual) as out:
            self.mixer(ctx, self.mixer_norm(ctx.kernels, residual), state, out, self.scale)
        x = self.mlp_norm(ctx.kernels, residual)
        next_router = None
        if next_layer and isinstance(next_layer.mlp, Moe):
            next_router = next_layer.mlp.as_next_router(ctx, partial(next_layer.mlp_norm, ctx.kernels, residual))
        with ctx.ranks.adding_to(residual) as out:
            if isinstance(self.mlp, Mlp):
                self.mlp(ctx.kernels, x, out, self.scale)
            else:
                self.mlp(ctx, x, out, self.scale, next_router)
        return residual


def pre_norm_decoder(
    weights: Weights,
    config: Config,
    blocks: Callable[[str, int], tuple[Mixer, Moe | Mlp]],
    scales: Scales = Scales(),  # noqa: B008 (it is frozen)
    *,
    root: str = "model",
    norm_offset: float = 0,  # added to the norms' weights
) -> Decoder:
    """Builds a decoder of such layers. `blocks` builds a layer's two blocks from its module name and index."""
    require(config, hidden_act="silu")

    def norm(module: str) -> RmsNorm:
        return RmsNorm(weights, module, config.hidden_size, config.rms_norm_eps, norm_offset)

    def layer(module: str, index: int) -> Layer:
        mixer, mlp = blocks(module, index)
        first, second = norm(f"{module}.input_layernorm"), norm(f"{module}.post_attention_layernorm")
        return _Layer(first, mixer, second, mlp, scales.residual)

    return Decoder(weights, config, layer, norm(f"{root}.norm"), scales, root=root)


def pre_norm_head(
    model: Decoder,
    weights: Weights,
    config: Config,
    attention: Attention | LatentAttention,
    mlp: Moe | Mlp,
    norm_offset: float = 0,
) -> MtpHead:
    """Builds an MTP head around one such layer."""
    first, second, last = (
        RmsNorm(weights, module, config.hidden_size, config.rms_norm_eps, norm_offset)
        for module in (f"{MTP_LAYER}.input_layernorm", f"{MTP_LAYER}.post_attention_layernorm", "mtp.norm")
    )

    def store(ctx: ForwardContext, residual: Tensor, state: Sequence[Any]) -> None:
        attention.store(ctx, first(ctx.kernels, residual), state)

    layer = _Layer(first, attention, second, mlp, 1.0)
    return MtpHead(model, MtpInput(weights, config, norm_offset), layer, store, last)
