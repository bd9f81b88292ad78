"""DeepSeek-V4's attention, over a sliding window of KV entries and compressed entries for the older tokens.

All heads share the entries. An entry is both key and value, so a head's output carries RoPE, which is undone by the
inverse rotation at the query's position.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from stoker.checkpoint.config import Config
from stoker.checkpoint.shard import entries_of
from stoker.checkpoint.source import MatrixRef
from stoker.checkpoint.stacks import Submatrix
from stoker.checkpoint.weights import Weights
from stoker.errors import StokerError
from stoker.kernels.latent.ops import SCORE_BYTES, KeySet, NormRope, Pooling
from stoker.kernels.ops import KV_DTYPE, MAX_HEAD_DIM
from stoker.layers.attention import checked_window
from stoker.layers.compressor import Compressor
from stoker.layers.forward_context import ForwardContext
from stoker.layers.linear import Linear, norm_rope, stacked_product
from stoker.layers.rotary import rotary_of
from stoker.state.layout import KvSpec


class CompressedAttention:
    def __init__(
        self, weights: Weights, module: str, config: Config, tokens_per_entry: int = 0, indexed: bool = False
    ) -> None:
        """With 0 `tokens_per_entry` there is only the window. If `indexed`, an indexer selects compressed entries."""
        hidden, heads, dim, rank = config.hidden_size, config.num_attention_heads, config.head_dim, config.q_lora_rank
        groups, eps = config.o_groups, config.rms_norm_eps
        if dim > MAX_HEAD_DIM or groups < 1 or heads % groups:
            raise StokerError(f"The config has {heads} heads of {dim} in {groups} groups, which we cannot run.")
        rotary = rotary_of(config, dim, weights.device.torch, "compress" if tokens_per_entry else "main")

        def transform(size: int, norm: str | None = None) -> NormRope:
            if (first := size - 2 * len(rotary.inverse_frequencies)) < 0:
                raise StokerError(f"The config rotates more columns than the {size} of a head.")
            weight = weights.vector(f"{norm}.weight", size) if norm else None
            return NormRope(size if norm else 0, weight, eps, rotary, first, interleaved=True)

        self._dim, self._top_k = dim, config.index_topk
        self._query_norm = NormRope(rank, weights.vector(f"{module}.q_norm.weight", rank), eps)
        self._query_transform, self._entry_transform = (
            replace(transform(dim), normed=dim),
            transform(dim, f"{module}.kv_norm"),
        )
        self._inverse_rope = replace(
            transform(dim), rotary=replace(rotary, inverse_frequencies=-rotary.inverse_frequencies)
        )
        first = [MatrixRef(f"{module}.wq_a", rank, hidden), MatrixRef(f"{module}.wkv", dim, hidden)]
        second, self._compressors = {f"{module}.wq_b": heads * dim}, []
        compressed = {f"{module}.compressor": dim, f"{module}.indexer.compressor": config.index_head_dim}
        for name, size in list(compressed.items())[: bool(tokens_per_entry) + indexed]:
            width = size * (1 + indexed)
            pooling = Pooling(size, tokens_per_entry, indexed, weights.vector(f"{name}.ape", tokens_per_entry, width))
            self._compressors.append(Compressor(pooling, transform(size, f"{name}.norm")))
            first += [MatrixRef(f"{name}.{part}", width, hidden, "plain") for part in ("wkv", "wgate")]
        self._index_transform = transform(config.index_head_dim) if indexed else None
        if indexed:
            first.append(MatrixRef(f"{module}.indexer.weights_proj", config.index_n_heads, hidden, "plain"))
            second[f"{module}.indexer.wq_b"] = config.index_n_heads * config.index_head_dim
        own, own_groups = weights.shard.heads(heads, "attention heads"), weights.shard.heads(groups, "output groups")
        self._in = Linear(weights.matrices(*first))
        self._expand = Linear.load(weights, second, rank, row_orders={f"{module}.wq_b": entries_of(own, dim)})
        self._widths = [
            rank,
            dim,
            *(compressor.pooling.width for compressor in self._compressors),
            indexed * config.index_n_heads,
        ]
        low = MatrixRef(f"{module}.wo_a", groups * config.o_lora_rank, heads * dim // groups)
        starts = [group * config.o_lora_rank for group in own_groups]
        self._groups = weights.stack([Submatrix(low, range(start, start + config.o_lora_rank)) for start in starts])
        self._out = Linear.of_columns(
            weights, f"{module}.wo_b", hidden, low.rows, entries_of(own_groups, config.o_lora_rank)
        )
        self._sinks = weights.vector(f"{module}.attn_sink", heads)[list(own)]
        window = KvSpec(1, dim, checked_window(config, config.sliding_window), latent=True)
        self.state_specs = window, *(spec for compressor in self._compressors for spec in compressor.state_specs)
        self.activation_bytes = 6 * self._in.rows + 6 * self._expand.rows + indexed * (SCORE_BYTES + 4 * self._top_k)

    def __call__(
        self, ctx: ForwardContext, x: Tensor, state: Sequence[Any], add_to: Tensor | None, scale: float
    ) -> Tensor:
        kernels = ctx.kernels
        low, entry, *pooled, head_weights = self._in(kernels, x).split(self._widths, 1)
        kernels.latent.store(entry, ctx.batch, self._entry_transform, state[0])
        compressed_kv = [
            compressor(ctx, pooled[n], state[1 + 2 * n :]) for n, compressor in enumerate(self._compressors)
        ]
        attended = self._attend(
            ctx, norm_rope(ctx, low[:, None], self._query_norm)[:, 0], head_weights, [state[0], *compressed_kv]
        )
        grouped = norm_rope(ctx, attended, self._inverse_rope).view(len(x), self._groups.count, -1)
        return self._out(kernels, stacked_product(kernels, grouped, self._groups), scale, add_to=add_to)

    def _attend(self, ctx: ForwardContext, low: Tensor, head_weights: Tensor, pages: Sequence[Any]) -> Tensor:
        queries, selected = self._queries(ctx, low, head_weights, pages[-1])
        keys = [KeySet(pages[0]), *(KeySet(kv, selected) for kv in pages[1:2])]
        return ctx.kernels.latent.attend(queries, ctx.batch, keys, self._dim**-0.5, self._dim, self._sinks)

    def _queries(
        self, ctx: ForwardContext, low: Tensor, head_weights: Tensor, index: Any
    ) -> tuple[Tensor, Tensor | None]:
        """Returns the queries and the selected entries. The large float32 projections are freed on return."""
        expanded, width = self._expand(ctx.kernels, low), len(self._sinks) * self._dim
        queries = norm_rope(ctx, expanded[:, :width].unflatten(1, (-1, self._dim)), self._query_transform, KV_DTYPE)
        if not self._index_transform:
            return queries, None
        index_queries = norm_rope(
            ctx, expanded[:, width:].unflatten(1, (-1, index.dim)), self._index_transform, KV_DTYPE
        )
        return queries, ctx.kernels.latent.select(index_queries, head_weights, ctx.batch, index, self._top_k)
