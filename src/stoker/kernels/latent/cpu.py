"""The latent attention ops on the CPU. Dense attention is native; sparse and compressed attention run in torch."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from stoker.kernels import _native
from stoker.kernels.interface import Kernels
from stoker.kernels.latent import reference
from stoker.kernels.latent.ops import KeySet, NormRope, Pooling
from stoker.kernels.native_formats import native_kv
from stoker.kernels.ops import MAX_HEAD_GROUP, Batch, KvPages


class CpuLatentOps:
    def __init__(self, kernels: Kernels, call: Callable[..., None]) -> None:
        self._kernels = kernels
        self._call = call

    def norm_rope(self, x: Tensor, batch: Batch, transform: NormRope, out: Tensor) -> None:
        source = x, *x.stride()[:2], x.dtype == torch.bfloat16
        target = out, *out.stride()[:2], out.dtype == torch.bfloat16
        self._call("norm_rope", *source, batch.rope_positions, _native_norm_rope(transform), *target, *x.shape)

    def store(self, x: Tensor, batch: Batch, transform: NormRope, kv: KvPages) -> None:
        tokens = batch.positions, batch.rope_positions, batch.rows
        self._call("store", x, x.stride(0), *tokens, _native_norm_rope(transform), native_kv(kv), len(x))

    def pool(self, x: Tensor, batch: Batch, recent: Tensor, pooling: Pooling) -> Tensor:
        out = x.new_empty(len(x), pooling.dim)
        self._kernels.in_torch(lambda: out.copy_(reference.pool(x, batch, recent, pooling)))
        return out

    def keep_recent(self, x: Tensor, batch: Batch, recent: Tensor) -> None:
        self._kernels.in_torch(lambda: reference.keep_recent(x, batch, recent))

    def select(self, queries: Tensor, weights: Tensor | None, batch: Batch, kv: KvPages, top_k: int) -> Tensor:
        selected = torch.empty(len(queries), top_k + 1, dtype=torch.int32)
        self._kernels.in_torch(lambda: selected.copy_(reference.select(queries, weights, batch, kv, top_k)))
        return selected

    def attend(
        self,
        queries: Tensor,
        batch: Batch,
        keys: Sequence[KeySet],
        scale: float,
        value_dim: int,
        sinks: Tensor | None = None,
        gates: Tensor | None = None,
    ) -> Tensor:
        kv, heads = keys[0].kv, queries.shape[1]
        if len(keys) == 1 and keys[0].selected is None and kv.latent and kv.tokens_per_entry == 1 and not kv.window:
            # A tile holds at most MAX_HEAD_GROUP query heads, so the one latent head is presented as several KV heads.
            copies = next(n for n in range(1, heads + 1) if heads % n == 0 and heads // n <= MAX_HEAD_GROUP)
            whole = self._kernels.attention(queries, batch, replace(kv, heads=copies), scale, sinks, gates)
            return whole.view(queries.shape)[..., :value_dim]
        out = torch.empty(len(queries), heads, value_dim, dtype=torch.bfloat16)
        self._kernels.in_torch(
            lambda: out.copy_(reference.attend(queries, batch, keys, scale, value_dim, sinks, gates))
        )
        return out


def _native_norm_rope(transform: NormRope) -> _native.NormRope:
    """The result holds only the addresses of tensors, which their layer keeps alive."""
    rotary, weight = transform.rotary, 0 if transform.weight is None else transform.weight.data_ptr()
    frequencies = (rotary.inverse_frequencies.data_ptr(), len(rotary.inverse_frequencies)) if rotary else (0, 0)
    magnitude = rotary.magnitude if rotary else 1.0
    return _native.NormRope(
        transform.normed, weight, transform.eps, *frequencies, magnitude, transform.first, transform.interleaved
    )
