"""Keeps one line for each few tokens."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from stoker.errors import StokerError
from stoker.kernels.lines.ops import Pooling, Turn
from stoker.kernels.ops import KvPages
from stoker.layers.forward_context import ForwardContext
from stoker.state.layout import CHUNK_TOKENS, KvSpec, RecurrentSpec


class Compressor:
    """Its slot holds the inputs of the tokens whose line is not complete yet."""

    def __init__(self, pooling: Pooling, turn: Turn) -> None:
        if pooling.every < 1 or CHUNK_TOKENS % pooling.every:
            raise StokerError(f"The config compresses by {pooling.every}; we need a divisor of {CHUNK_TOKENS}.")
        self.pooling = pooling
        self._turn = turn
        lines = KvSpec(1, pooling.dim, latent=True, every=pooling.every)
        self.state_specs = lines, RecurrentSpec(pooling.tokens * pooling.width)

    def __call__(self, step: ForwardContext, inputs: Tensor, state: Sequence[Any]) -> KvPages:
        ops, kv, recent = step.kernels.lines, state[0], state[1].unflatten(1, (self.pooling.tokens, -1))
        ops.store(ops.pool(inputs, step.batch, recent, self.pooling), step.batch, self._turn, kv)
        ops.keep_recent(inputs, step.batch, recent)
        return kv
