"""Grouped-query attention with RoPE."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from stoker.checkpoint.config import Config
from stoker.checkpoint.shard import entries_of
from stoker.checkpoint.weights import Weights
from stoker.errors import StokerError
from stoker.kernels.ops import MAX_HEAD_DIM, MAX_HEAD_GROUP, KvPages, QkNorm
from stoker.layers.block_indexer import BlockIndexer
from stoker.layers.forward_context import ForwardContext
from stoker.layers.linear import Linear
from stoker.layers.rotary import rotary_of
from stoker.state.layout import KvSpec, StateSpec


def checked_window(config: Config, window: int | None) -> int:
    """Returns the sliding window, or 0 if a token sees all the tokens before it."""
    if window is not None and window < 1:
        raise StokerError(f"The config's sliding_window is {window}, but a token must see at least itself.")
    return window if window and window < config.max_position_embeddings else 0


class Attention:
    def __init__(
        self,
        weights: Weights,
        module: str,
        config: Config,
        *,
        qk_norm: Literal["head", "projection"] | None = None,
        norm_offset: float = 0,  # added to the weights of the query and key norms
        normed_values: bool = False,  # values are normalised as the keys are, but without weights
        values: str = "v_proj",
        out_bias: bool = True,  # whether o_proj has a bias when the other projections do
        rope_kind: str | None = None,
        scale: float | None = None,
        window: int | None = None,
        sinks: bool = False,
        gated: bool = False,  # in q_proj, each head's queries are followed by as many gates of its output
        indexed: bool = False,
        drafts: bool = False,  # it belongs to an MTP head, so `store` is called too
    ) -> None:
        hidden, heads = config.hidden_size, config.num_attention_heads
        kv_heads, dim = config.num_key_value_heads or heads, getattr(config, "head_dim", None) or hidden // heads
        if dim % 2 or dim > MAX_HEAD_DIM or heads % kv_heads or heads // kv_heads > MAX_HEAD_GROUP:
            raise StokerError(f"The config has {heads} heads of {dim} over {kv_heads} KV heads, which we cannot run.")
        own, own_kv = weights.shard.heads(heads, "attention heads"), weights.shard.shared_heads(kv_heads, "KV heads")
        queries, keys = entries_of(own, dim), entries_of(own_kv, dim)
        self._rotary = rotary_of(config, dim, weights.device.torch, rope_kind)
        self._indexer = BlockIndexer(weights, f"{module}.indexer", config, self._rotary) if indexed else None
        self.state_specs: tuple[StateSpec, ...] = (KvSpec(len(own_kv), dim, checked_window(config, window)),)
        self.state_specs += self._indexer.state_specs if self._indexer else ()
        self._sees_whole_images = window is not None  # in Gemma 4, the only family whose images are bidirectional
        self._gates = len(queries) * gated
        rows = [(f"{module}.q_proj", (1 + gated) * heads * dim)]
        rows += [(f"{module}.{name}", kv_heads * dim) for name in ("k_proj", values)]
        orders = {name: keys for name, _ in rows} | {f"{module}.q_proj": queries}
        if gated:  # the gates go first, which leaves queries, keys and values side by side
            orders[f"{module}.q_proj"] = entries_of((2 * head + part for part in (1, 0) for head in own), dim)
        bias = getattr(config, "attention_bias", False)
        self._qkv, self._kv = Linear.load(weights, rows[:1] if drafts else rows, hidden, bias, orders), None
        if drafts:  # its keys and values get matrices of their own, so that `store` need not read the queries'
            self._kv = Linear.load(weights, rows[1:], hidden, bias, orders)
            self._qkv = self._qkv.beside(self._kv)
        self._out = Linear.of_columns(weights, f"{module}.o_proj", hidden, heads * dim, queries, bias and out_bias)
        self._scale = dim**-0.5 if scale is None else scale
        self._sinks = weights.vector(f"{module}.sinks", heads)[list(own)] if sinks else None
        self._norm = None
        if qk_norm:
            q, k = (
                weights.vector(f"{module}.{side}_norm.weight", dim)
                if qk_norm == "head"
                else weights.vector(f"{module}.{side}_norm.weight", count * dim)[list(kept)]
                for side, count, kept in (("q", heads, queries), ("k", kv_heads, keys))
            )
            v = torch.ones_like(k) if normed_values else None
            self._norm = QkNorm(q + norm_offset, k + norm_offset, qk_norm == "head", config.rms_norm_eps, v)

    @property
    def activation_bytes(self) -> int:
        """Counts, per token, the float32 projections, and the queries and the output in 16 bits."""
        return 8 * self._qkv.rows - 4 * self._gates + (self._indexer.activation_bytes if self._indexer else 0)

    def __call__(
        self, ctx: ForwardContext, x: Tensor, state: Sequence[Any], add_to: Tensor | None, scale: float
    ) -> Tensor:
        kernels, projected, kv = ctx.kernels, self._qkv(ctx.kernels, x), state[0]
        gates = projected[:, : self._gates] if self._gates else None
        qkv, norm = projected[:, self._gates :], self._norm
        if norm and not norm.per_head and not ctx.ranks.is_alone:
            _normalise_over_ranks(ctx, qkv, norm)
            norm = None
        queries = self._rope_store(ctx, qkv, kv, norm)
        if self._indexer:
            keys = self._indexer(ctx, x, state[1:], kv)
            mixed = kernels.latent.attend(queries, ctx.batch, [keys], self._scale, kv.dim, self._sinks, gates)
        else:
            mixed = kernels.attention(queries, ctx.batch, kv, self._scale, self._sinks, gates)
        if self._sees_whole_images and ctx.images and ctx.images.is_bidirectional:
            ctx.images.attend_both_ways(queries, kv, self._scale, mixed)
        return self._out(kernels, mixed.flatten(1), scale, add_to=add_to)

    def store(self, ctx: ForwardContext, x: Tensor, state: Sequence[Any]) -> None:
        """Only stores the keys and values. The queries' columns are left unwritten, and their result is dropped."""
        assert self._kv
        qkv = x.new_empty(len(x), self._qkv.rows, dtype=torch.float32)[:, self._gates :]
        self._kv.write(ctx.kernels, x, qkv[:, -self._kv.rows :])
        self._rope_store(ctx, qkv, state[0], self._norm)
        if self._indexer:
            self._indexer.store(ctx, x, state[1:])

    def _rope_store(self, ctx: ForwardContext, qkv: Tensor, kv: KvPages, norm: QkNorm | None) -> Tensor:
        if offsets := ctx.axis_offsets:
            assert norm
            offsets.apply_to_qkv(qkv, kv, norm, self._rotary)
        return ctx.kernels.rope_store(qkv, ctx.batch, kv, self._rotary, None if offsets else norm)


def _normalise_over_ranks(ctx: ForwardContext, qkv: Tensor, norm: QkNorm) -> None:
    """Normalises over the whole projection, which takes an extra all-reduce. Every head is on equally many ranks."""
    parts, squares = (
        qkv[:, : len(norm.q) + len(norm.k)].split([len(norm.q), len(norm.k)], 1),
        qkv.new_empty(len(qkv), 2),
    )

    def scale() -> None:
        factors = (squares / ctx.ranks.count + norm.eps).rsqrt().split(1, 1)
        for part, factor, weight in zip(parts, factors, (norm.q, norm.k), strict=True):
            part.mul_(factor).mul_(weight)

    ctx.kernels.in_torch(lambda: torch.stack([part.square().mean(1) for part in parts], 1, out=squares))
    ctx.ranks.add_up(squares, exact=True)
    ctx.kernels.in_torch(scale)
