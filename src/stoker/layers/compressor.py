"""Compresses each group of tokens into one KV entry."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from stoker.errors import StokerError
from stoker.kernels.latent.ops import NormRope, Pooling
from stoker.kernels.ops import KvPages
from stoker.layers.forward_context import ForwardContext
from stoker.state.layout import CHUNK_TOKENS, KvSpec, RecurrentSpec


class Compressor:
    """Its recurrent state holds the inputs of the tokens whose entry is not complete yet."""

    def __init__(self, pooling: Pooling, transform: NormRope) -> None:
        if pooling.tokens_per_entry < 1 or CHUNK_TOKENS % pooling.tokens_per_entry:
            raise StokerError(
                f"The config compresses by {pooling.tokens_per_entry}; we need a divisor of {CHUNK_TOKENS}."
            )
        self.pooling = pooling
        self._transform = transform
        entries = KvSpec(1, pooling.dim, latent=True, tokens_per_entry=pooling.tokens_per_entry)
        self.state_specs = entries, RecurrentSpec(pooling.tokens * pooling.width)

    def __call__(self, ctx: ForwardContext, inputs: Tensor, state: Sequence[Any]) -> KvPages:
        ops, kv, recent = ctx.kernels.latent, state[0], state[1].unflatten(1, (self.pooling.tokens, -1))
        pooled, transform = ops.pool(inputs, ctx.batch, recent, self.pooling), self._transform
        if offsets := ctx.axis_offsets:
            transform = offsets.apply(pooled[:, None], transform, of_entries=True)
        ops.store(pooled, ctx.batch, transform, kv)
        ctx.advance(lambda batch: ops.keep_recent(inputs, batch, recent))
        return kv
