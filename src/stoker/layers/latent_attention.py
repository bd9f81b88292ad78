"""Multi-head latent attention (MLA). The cache holds one latent per token, and no key or value is ever expanded.

A head's query is mapped into the latent space by the transpose of its key matrix. Its value matrix is applied to the
output of attention in that space.
"""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from stoker.checkpoint.config import Config
from stoker.checkpoint.shard import entries_of
from stoker.checkpoint.source import MatrixRef, Stacked
from stoker.checkpoint.stacks import Submatrix
from stoker.checkpoint.weights import Weights
from stoker.errors import StokerError
from stoker.formats import Matrix
from stoker.kernels.latent.ops import MAX_LATENT_DIM, KeySet, NormRope
from stoker.kernels.ops import KV_DTYPE
from stoker.layers.forward_context import ForwardContext
from stoker.layers.linear import Linear, norm_rope, stacked_product
from stoker.layers.rotary import rotary_of
from stoker.state.layout import KvSpec

_EPS = 1e-6  # of the two inner norms, whatever the config's rms_norm_eps is


class LatentAttention:
    def __init__(self, weights: Weights, module: str, config: Config) -> None:
        hidden, heads, rank = config.hidden_size, config.num_attention_heads, config.kv_lora_rank
        nope, rope, query_rank = config.qk_nope_head_dim, config.qk_rope_head_dim, config.q_lora_rank
        if min(rank, nope, rope, config.v_head_dim) < 1 or rank + rope > MAX_LATENT_DIM:
            raise StokerError(f"The config's latent attention keeps {rank} + {rope} columns, which we cannot run.")
        self.state_specs = (KvSpec(1, rank + rope, latent=True),)
        self._scale = (nope + rope) ** -0.5 * _yarn_mscale(config) ** 2
        first = {f"{module}.q_a_proj": query_rank} if query_rank else {f"{module}.q_proj": heads * (nope + rope)}
        if config.attention_bias and not query_rank:
            raise StokerError("The config sets attention_bias without a q_lora_rank, which we cannot run.")
        rows = first | {f"{module}.kv_a_proj_with_mqa": rank + rope}
        own = weights.shard.heads(heads, "attention heads")
        queries = dict.fromkeys((f"{module}.q_proj", f"{module}.q_b_proj"), entries_of(own, nope + rope))
        self._in = Linear.load(weights, rows, hidden, config.attention_bias, queries)
        self._expand = None
        if query_rank:
            norm = NormRope(query_rank, weights.vector(f"{module}.q_a_layernorm.weight", query_rank), _EPS)
            rows = {f"{module}.q_b_proj": heads * (nope + rope)}
            self._expand = norm, Linear.load(weights, rows, query_rank, row_orders=queries)
        rotary, interleaved = rotary_of(config, rope, weights.device.torch), bool(config.rope_interleave)
        self._query_transform = NormRope(rotary=rotary, interleaved=interleaved)
        weight = weights.vector(f"{module}.kv_a_layernorm.weight", rank)
        self._entry_transform = NormRope(rank, weight, _EPS, rotary, rank, interleaved)
        self._keys, self._values = _head_matrices(weights, module, config, own)
        width, values = heads * config.v_head_dim, entries_of(own, config.v_head_dim)
        self._out = Linear.of_columns(weights, f"{module}.o_proj", hidden, width, values, config.attention_bias)
        # Per token: the float32 queries, and then in 16 bits the latent queries, the attention output and the values.
        self.activation_bytes = 6 * self._in.rows + len(own) * (6 * nope + 10 * rope + 4 * rank) + 2 * len(values)

    def __call__(
        self, ctx: ForwardContext, x: Tensor, state: Sequence[Any], add_to: Tensor | None, scale: float
    ) -> Tensor:
        kernels, [kv], rank, nope = ctx.kernels, state, self._keys.rows, self._keys.cols
        projected = self._in(kernels, x)
        kernels.latent.store(projected[:, -kv.dim :], ctx.batch, self._entry_transform, kv)
        heads = projected[:, : -kv.dim]
        if self._expand:
            norm, expand = self._expand
            heads = expand(kernels, norm_rope(ctx, heads[:, None], norm)[:, 0])
        heads = heads.unflatten(1, (self._keys.count, -1))
        queries = heads.new_empty(*heads.shape[:2], kv.dim, dtype=KV_DTYPE)
        kernels.latent.norm_rope(heads[..., nope:], ctx.batch, self._query_transform, queries[..., rank:])
        kernels.stacked_linear(norm_rope(ctx, heads[..., :nope], NormRope()), self._keys, queries[..., :rank])
        attended = kernels.latent.attend(queries, ctx.batch, [KeySet(kv)], self._scale, rank)
        return self._out(kernels, stacked_product(kernels, attended, self._values), scale, add_to=add_to)

    def store(self, ctx: ForwardContext, x: Tensor, state: Sequence[Any]) -> None:
        """Only stores the latents, for an MTP head."""
        [kv] = state
        ctx.kernels.latent.store(self._in(ctx.kernels, x)[:, -kv.dim :], ctx.batch, self._entry_transform, kv)


def _yarn_mscale(config: Config) -> float:
    """Returns YaRN's scale for whole queries and keys, which applies to the columns without RoPE too."""
    rope = config.rope_parameters
    strength = rope.get("mscale_all_dim") if rope.get("rope_type", "default") != "default" else None
    return 1 + 0.1 * strength * math.log(max(1, rope["factor"])) if strength else 1.0


def _head_matrices(weights: Weights, module: str, config: Config, own: range) -> tuple[Matrix, Matrix]:
    """Returns each head's key and value matrices, as two stacks.

    GGUF stores them in that form. Other checkpoints hold one matrix, whose key part is transposed into BF16.
    """
    heads, rank = config.num_attention_heads, config.kv_lora_rank
    nope, value = config.qk_nope_head_dim, config.v_head_dim
    if weights.source.has(f"{module}.kv_b_proj"):
        both = MatrixRef(f"{module}.kv_b_proj", heads * (nope + value), rank)
        starts = [head * (nope + value) for head in own]
        return (
            weights.stack([Submatrix(both, range(start, start + nope)) for start in starts], transposed=True),
            weights.stack([Submatrix(both, range(start + nope, start + nope + value)) for start in starts]),
        )

    def stack(name: str, rows: int, cols: int) -> Matrix:
        members = (Stacked(head, heads, 0, rows) for head in own)
        return weights.stack(
            [Submatrix.whole(MatrixRef(f"{module}.{name}", rows, cols, stacked=member)) for member in members]
        )

    return stack("k_b_proj", rank, nope), stack("v_b_proj", value, rank)
