"""The indexer of Qwen's sparse attention: small heads select the blocks of tokens that the full heads attend to."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from stoker.checkpoint.config import Config
from stoker.checkpoint.weights import Weights
from stoker.kernels.latent.ops import SCORE_BYTES, KeySet, NormRope, Pooling
from stoker.kernels.ops import KV_DTYPE, KvPages, Rotary
from stoker.layers.compressor import Compressor
from stoker.layers.forward_context import ForwardContext
from stoker.layers.linear import Linear, norm_rope


class BlockIndexer:
    def __init__(self, weights: Weights, module: str, config: Config, rotary: Rotary) -> None:
        dim, self._block = config.indexer_head_dim, config.indexer_compress_ratio
        rows = (config.indexer_n_heads + 1) * dim
        modules = {f"{module}.index_qk_proj": rows}
        if not weights.source.has(f"{module}.index_qk_proj"):  # as in GGUF
            modules = {f"{module}.q_proj": rows - dim, f"{module}.k_proj": dim}
        self._project = Linear.load(weights, modules, config.hidden_size)
        self._query_transform, key_transform = (
            NormRope(dim, weights.vector(f"{module}.{side}_layernorm.weight", dim) + 1, config.rms_norm_eps, rotary)
            for side in "qk"
        )
        self._compressor = Compressor(Pooling(dim, self._block), key_transform)
        self._top_k = config.indexer_budget // self._block
        self.state_specs = self._compressor.state_specs
        self.activation_bytes = 8 * rows + SCORE_BYTES + 4 * self._top_k

    def __call__(self, ctx: ForwardContext, x: Tensor, state: Sequence[Any], kv: KvPages) -> KeySet:
        heads = self._project(ctx.kernels, x).unflatten(1, (-1, self._compressor.pooling.dim))
        blocks = self._compressor(ctx, heads[:, -1], state)
        transform = self._query_transform
        if offsets := ctx.axis_offsets:
            transform = offsets.apply(heads[:, :-1], transform)
        queries = norm_rope(ctx, heads[:, :-1], transform, KV_DTYPE)
        return KeySet(kv, ctx.kernels.latent.select(queries, None, ctx.batch, blocks, self._top_k), self._block)

    def store(self, ctx: ForwardContext, x: Tensor, state: Sequence[Any]) -> None:
        """Only stores the blocks' keys, for an MTP head."""
        self._compressor(ctx, self._project(ctx.kernels, x)[:, -self._compressor.pooling.dim :], state)
