"""A multi-token prediction (MTP) head: one more layer, which guesses the token after the next one.

It reads a token's embedding together with the model's hidden state of the token before, and keeps KV of its own. That
entry is stored at the later token's position, so a page still depends only on its prefix. The head shares the model's
embedding and LM head. Every family's head is asked for under Qwen's tensor names.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from stoker.checkpoint.config import Config
from stoker.checkpoint.weights import Weights
from stoker.kernels.interface import Kernels
from stoker.layers.decoder import Decoder, Layer
from stoker.layers.forward_context import ForwardContext
from stoker.layers.linear import Linear
from stoker.state.layout import StateSpec

MTP_LAYER = "mtp.layers.0"


class MtpInput:
    """Normalises the embedding and each stream of the hidden state, and projects the two together into that stream."""

    def __init__(self, weights: Weights, config: Config, norm_offset: float, streams: int = 1) -> None:
        size, self._eps = config.hidden_size, config.rms_norm_eps
        embedding = weights.vector("mtp.pre_fc_norm_embedding.weight", size).expand(streams, size)
        hidden = weights.vector("mtp.pre_fc_norm_hidden.weight", streams * size).view(streams, size)
        self._norms = torch.stack([embedding, hidden], 1) + norm_offset  # [streams, 2, H]
        halves = ["mtp.fc_embedding", "mtp.fc_hidden"] if streams > 1 else []
        if halves and weights.source.has(halves[0]):  # Flash-Next's safetensors store the projection in two halves
            self._projections = [Linear.load(weights, {half: size}, size) for half in halves]
        else:
            self._projections = [Linear.load(weights, {"mtp.fc": size}, 2 * size)]

    def __call__(self, kernels: Kernels, embedding: Tensor, hidden: Tensor) -> Tensor:
        (tokens, size), streams = embedding.shape, len(self._norms)
        both = embedding.new_empty(tokens, streams, 2, size)

        def join() -> None:
            both[:, :, 0], both[:, :, 1] = embedding[:, None], hidden.unflatten(1, (streams, size))

        kernels.in_torch(join)
        x = kernels.rms_norm(both.flatten(1, 2), self._norms.flatten(0, 1), self._eps).view(-1, 2 * size)
        if len(self._projections) == 1:
            return self._projections[0](kernels, x).view(tokens, -1)
        halves, (first, second) = x.new_empty(2, len(x), size), self._projections
        kernels.in_torch(lambda: halves.copy_(x.view(-1, 2, size).transpose(0, 1)))
        return second(kernels, halves[1], add_to=first(kernels, halves[0])).view(tokens, -1)


@dataclass(frozen=True)
class MtpHead:
    model: Decoder  # without the head
    read_input: MtpInput
    layer: Layer
    store: Callable[[ForwardContext, Tensor, Sequence[Any]], None]  # the part of `layer` that writes its state
    finish: Callable[[Kernels, Tensor], Tensor]  # computes the LM head's input

    @property
    def hidden_width(self) -> int:
        return self.model.residual_size

    @property
    def state_specs(self) -> Sequence[StateSpec]:
        return self.layer.state_specs

    @property
    def activation_bytes(self) -> int:
        """Counts, per token, `hidden` before and after its shift, a residual stream, and the hungriest part."""
        return 8 * self.hidden_width + max(16 * self.hidden_width, self.layer.activation_bytes)

    def hidden(self, kernels: Kernels, residual: Tensor) -> Tensor:
        """Returns what the head reads of the model's last residual stream, as [T, hidden_width] in BF16.

        That is the LM head's input or, with hyper-connections, all the streams before they are mixed into it.
        """
        return _in_bf16(kernels, residual) if self._has_streams else self.model.finish(kernels, residual)

    def fill(self, ctx: ForwardContext, hidden: Tensor) -> None:
        """Stores the head's KV for the batch. Row i of `hidden` belongs to the token before the batch's token i."""
        self.store(ctx, self.read_input(ctx.kernels, self.model.embed(ctx), hidden), self._state(ctx))

    def draft(self, ctx: ForwardContext, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """Runs the whole head on a decode batch of one token for each sequence, with `hidden` as for `fill`.

        Returns the logits of the tokens that follow, and the `hidden` for those tokens. It stores the head's KV, but
        leaves its recurrent state alone. The caller ends the step of `ctx.experts`.
        """
        # Updates of recurrent state are deferred, and never run.
        ctx, kernels = replace(ctx, forced_routes=None, route_log=None, deferred=[]), ctx.kernels
        residual = self.read_input(kernels, self.model.embed(ctx), hidden)
        residual = self.layer(ctx, residual, self._state(ctx), None)
        x = self.finish(kernels, residual)
        return self.model.lm_head(ctx.ranks, x), _in_bf16(kernels, residual) if self._has_streams else x

    @property
    def _has_streams(self) -> bool:
        return self.hidden_width > self.model.hidden_size

    def _state(self, ctx: ForwardContext) -> Sequence[Any]:
        return ctx.state[-len(self.state_specs) :]


def _in_bf16(kernels: Kernels, x: Tensor) -> Tensor:
    out = torch.empty_like(x, dtype=torch.bfloat16)
    kernels.in_torch(lambda: out.copy_(x))
    return out
