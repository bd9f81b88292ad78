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
_INPUT_NORMS = "mtp.pre_fc_norm_embedding.weight", "mtp.pre_fc_norm_hidden.weight"


class ConcatenatedInput:
    """Normalises the embedding and the hidden state, and projects the two together to the head's residual stream."""

    def __init__(self, weights: Weights, config: Config, norm_offset: float) -> None:
        size, self._eps = config.hidden_size, config.rms_norm_eps
        self._norms = torch.stack([weights.vector(name, size) for name in _INPUT_NORMS]) + norm_offset
        self._project = Linear.load(weights, {"mtp.fc": size}, 2 * size)

    def __call__(self, kernels: Kernels, embedding: Tensor, hidden: Tensor) -> Tensor:
        both = _side_by_side(kernels, embedding, hidden)
        return self._project(kernels, kernels.rms_norm(both, self._norms, self._eps).flatten(1))


@dataclass(frozen=True)
class MtpHead:
    model: Decoder  # without the head
    read_input: Callable[[Kernels, Tensor, Tensor], Tensor]  # turns the embedding and `hidden` into a residual stream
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
        input_bytes = 10 * (self.model.hidden_size + self.hidden_width)
        return 8 * self.hidden_width + max(input_bytes, self.layer.activation_bytes)

    def hidden(self, kernels: Kernels, residual: Tensor) -> Tensor:
        """Returns what the head reads of the model's last residual stream, as [T, hidden_width] in BF16."""
        return self.model.finish(kernels, residual)

    def fill(self, ctx: ForwardContext, hidden: Tensor) -> None:
        """Stores the head's KV for the batch. Row i of `hidden` belongs to the token before the batch's token i."""
        self.store(ctx, self.read_input(ctx.kernels, self.model.embed(ctx), hidden), self._state(ctx))

    def draft(self, ctx: ForwardContext, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """Runs the whole head on a decode batch of one token for each sequence, with `hidden` as for `fill`.

        Returns the logits of the tokens that follow, and the `hidden` for those tokens. It stores the head's KV, but
        leaves its recurrent state alone. The caller ends the step of `ctx.experts`.
        """
        ctx, kernels = replace(ctx, forced_routes=None, route_log=None), ctx.kernels
        residual = self.read_input(kernels, self.model.embed(ctx), hidden)
        residual = self.layer(ctx, residual, self._state(ctx), None)
        x = self.finish(kernels, residual)
        return self.model.lm_head(ctx.ranks, x), x

    def _state(self, ctx: ForwardContext) -> Sequence[Any]:
        return ctx.state[-len(self.state_specs) :]


def _side_by_side(kernels: Kernels, embedding: Tensor, hidden: Tensor) -> Tensor:
    """Returns the embedding and then the hidden state in float32, as [T, 2, H]."""
    both = embedding.new_empty(len(embedding), 2, embedding.shape[1])

    def copy() -> None:
        both[:, 0], both[:, 1] = embedding, hidden

    kernels.in_torch(copy)
    return both
