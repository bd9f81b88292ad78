"""Hyper-connections: layers over several residual streams, of which each block reads a token-dependent mix."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from stoker.checkpoint.config import Config
from stoker.checkpoint.source import MatrixRef
from stoker.checkpoint.weights import Weights
from stoker.kernels.hyper_connections.ops import Blending
from stoker.kernels.interface import Kernels
from stoker.layers.decoder import Mixer
from stoker.layers.forward_context import ForwardContext
from stoker.layers.linear import Linear, RmsNorm
from stoker.layers.moe import Moe
from stoker.layers.ngram_embedding import NgramEmbedding
from stoker.state.layout import StateSpec


class GatedMix:
    """Qwen3.8-Flash-Next's mix, with a low-rank gate per element. The mix before the LM head writes nothing back."""

    def __init__(self, weights: Weights, module: str, config: Config, *, writes_back: bool = True) -> None:
        count, self._rank = config.hc_count, config.hc_lowrank
        width, self._eps = count * config.hidden_size, config.rms_norm_eps
        self._norm = (weights.vector(f"{module}.hc_norm.weight", width) + 1).view(count, -1)
        rows = {f"{module}.input_mix_weight_down": self._rank} | (
            {f"{module}.block_inject_weight": count} if writes_back else {}
        )
        self._down = Linear.load(weights, rows, width, role="plain")
        self._up = Linear.load(weights, {f"{module}.input_mix_weight_up": width}, self._rank, role="plain")
        self.activation_bytes = 6 * width

    def __call__(self, kernels: Kernels, residual: Tensor) -> tuple[Tensor, Tensor]:
        """Returns a block's input, and the weights by which its output is written back to the streams."""
        streams = residual.unflatten(1, self._norm.shape)
        if mixed := kernels.hyper_connections.mix_token(
            streams, self._norm, self._eps, self._down.matrices + self._up.matrices
        ):
            return mixed
        normed = kernels.rms_norm(streams, self._norm, self._eps)
        low, weights = kernels.hyper_connections.squeeze(
            self._down(kernels, normed.flatten(1)), self._rank, len(self._norm)
        )
        return kernels.hyper_connections.gate(normed, self._up(kernels, low).view(normed.shape)), weights


class BlendedMix:
    """DeepSeek-V4's mix, with one weight per stream. The streams also mix with each other on write-back."""

    def __init__(self, weights: Weights, prefix: str, norm: str, config: Config, *, writes_back: bool = True) -> None:
        count, device = config.hc_mult, weights.device.torch
        parts, width = [count, count, count**2] if writes_back else [count], count * config.hidden_size
        self._project = Linear(weights.matrices(MatrixRef(f"{prefix}_fn", sum(parts), width, "float32")))
        scales = weights.vector(f"{prefix}_scale", len(parts)).repeat_interleave(torch.tensor(parts, device=device))
        biases = weights.vector(f"{prefix}_base", sum(parts))
        self._blending = Blending(scales, biases, max(1, config.hc_sinkhorn_iters), config.hc_eps)
        self._ones, self._count, self._eps = torch.ones(width, device=device), count, config.rms_norm_eps
        self._norm = RmsNorm(weights, norm, config.hidden_size, config.rms_norm_eps)
        self.activation_bytes = 2 * width + 4 * config.hidden_size

    def __call__(self, kernels: Kernels, residual: Tensor) -> tuple[Tensor, Tensor]:
        logits = self._project(kernels, kernels.rms_norm(residual, self._ones, self._eps))
        read, weights = kernels.hyper_connections.blend(
            residual.unflatten(1, (self._count, -1)), logits, self._blending
        )
        return self._norm(kernels, read), weights


@dataclass(frozen=True)
class HyperConnectionLayer:
    mixer_mix: GatedMix | BlendedMix
    mixer: Mixer
    moe_mix: GatedMix | BlendedMix
    moe: Moe
    ngrams: NgramEmbedding | None = None

    @property
    def state_specs(self) -> Sequence[StateSpec]:
        return *self.mixer.state_specs, *(self.ngrams.state_specs if self.ngrams else ())

    @property
    def activation_bytes(self) -> int:
        """Counts, per token, the hungriest block and the float32 output that is held beside it."""
        blocks = self.mixer_mix, self.mixer, self.moe, self.ngrams
        return 4 * self.moe.hidden + max(block.activation_bytes for block in blocks if block)

    def __call__(
        self, ctx: ForwardContext, residual: Tensor, state: Sequence[Any], next_layer: "HyperConnectionLayer | None"
    ) -> Tensor:
        kernels, count = ctx.kernels, len(self.mixer.state_specs)
        streams = residual.unflatten(1, (-1, self.moe.hidden))
        if self.ngrams:
            self.ngrams(ctx, streams, state[count:])
        x, weights = self.mixer_mix(kernels, residual)
        out = self.mixer(ctx, x, state[:count], None, 1.0)
        kernels.hyper_connections.update(streams, ctx.ranks.add_up(out), weights)
        x, weights = self.moe_mix(kernels, residual)
        # Computing the next layer's own mix would cost as much as a wrong prefetch, so its router gets this layer's.
        self.moe(ctx, x, out, 1.0, next_layer.moe.as_next_router(ctx, lambda: x) if next_layer else None)
        kernels.hyper_connections.update(streams, ctx.ranks.add_up(out), weights)
        return residual
