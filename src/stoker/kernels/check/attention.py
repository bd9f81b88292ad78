"""The cases of the ops that write and read KV pages."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from stoker.kernels import reference
from stoker.kernels.check.compare import TOLERANCE, assert_close, assert_equal
from stoker.kernels.check.inputs import PROMPT_TOKENS, ROW_TOKENS, Inputs, Op, context_of
from stoker.kernels.latent import reference as latent_reference
from stoker.kernels.latent.ops import KeySet, NormRope
from stoker.kernels.ops import Batch, KvPages, QkNorm, Rotary

_FP8_TOLERANCE = 0.08  # rounding to E4M3 moves a value by up to 0.0625 of itself
_SCORE_DEVIATION = 2.0  # so that a few keys carry the softmax, and a wrong one shows


def rope_store(
    op: Op, inputs: Inputs, qkv: Tensor, batch: Batch, kv: KvPages, rotary: Rotary, norm: QkNorm | None
) -> None:
    qkv = inputs.fill(qkv[:ROW_TOKENS])
    batch = inputs.batch(batch, len(qkv), context=context_of(kv))
    [kv] = inputs.pages(batch, kv)
    if norm:
        norm = replace(norm, q=inputs.random_like(norm.q), k=inputs.random_like(norm.k), v=inputs.optional_like(norm.v))
    queries, keys, values = reference.rope(qkv, batch.rope_positions, kv.heads, kv.dim, rotary, norm)
    assert_close("queries", op(qkv, batch, kv, rotary, norm), queries)
    _assert_stored(batch, kv, torch.cat([keys, values], 1))


def norm_rope(op: Op, inputs: Inputs, x: Tensor, batch: Batch, transform: NormRope, out: Tensor) -> None:
    x, out = inputs.fill(x[:ROW_TOKENS]), out[:ROW_TOKENS].fill_(torch.nan)
    batch, transform = inputs.batch(batch, len(x)), replace(transform, weight=inputs.optional_like(transform.weight))
    op(x, batch, transform, out)
    assert_close("out", out, latent_reference.norm_rope(x, batch.rope_positions, transform))


def store(op: Op, inputs: Inputs, x: Tensor, batch: Batch, transform: NormRope, kv: KvPages) -> None:
    x, transform = inputs.fill(x[:ROW_TOKENS]), replace(transform, weight=inputs.optional_like(transform.weight))
    batch = inputs.batch(batch, len(x), context=context_of(kv))
    [kv] = inputs.pages(batch, kv)
    op(x, batch, transform, kv)
    _assert_stored(
        batch, kv, latent_reference.norm_rope(x[:, None], batch.rope_positions + 1 - kv.tokens_per_entry, transform)
    )


def _assert_stored(batch: Batch, kv: KvPages, expected: Tensor) -> None:
    """Compares the stored KV entries with `expected`, [T, heads, D], in which the values' heads follow the keys'."""
    for row in range(batch.sequences):
        stored = (batch.rows == row) & ((batch.positions + 1) % kv.tokens_per_entry == 0)
        entries = batch.positions[stored].long() // kv.tokens_per_entry
        actual = torch.stack(
            [latent_reference.read_entries(kv, row, entries, head) for head in range(expected.shape[1])], 1
        )
        assert_close(f"sequence {row}'s KV", actual, expected[stored], _FP8_TOLERANCE if kv.fp8 else TOLERANCE)


def attention(
    op: Op,
    inputs: Inputs,
    queries: Tensor,
    batch: Batch,
    kv: KvPages,
    scale: float,
    sinks: Tensor | None = None,
    gates: Tensor | None = None,
) -> None:
    """Checks ordinary attention as `attend` over one set of keys."""

    def as_attend(queries: Tensor, batch: Batch, keys: Sequence[KeySet], scale: float, _: int, *rest: object) -> Tensor:
        return op(queries, batch, keys[0].kv, scale, *rest).view(queries.shape)

    attend(as_attend, inputs, queries, batch, [KeySet(kv)], scale, kv.dim, sinks, gates)


def attend(
    op: Op,
    inputs: Inputs,
    queries: Tensor,
    batch: Batch,
    keys: Sequence[KeySet],
    scale: float,
    value_dim: int,
    sinks: Tensor | None = None,
    gates: Tensor | None = None,
) -> None:
    tokens = min(len(queries), PROMPT_TOKENS)
    queries = inputs.fill(queries[:tokens], _SCORE_DEVIATION / (scale * queries.shape[2] ** 0.5))
    batch = inputs.batch(batch, tokens, context=context_of(keys[0].kv))
    pages = inputs.pages(batch, *(key_set.kv for key_set in keys))
    keys = [
        KeySet(kv, _random_choice(inputs, batch, key_set), key_set.block)
        for key_set, kv in zip(keys, pages, strict=True)
    ]
    sinks = None if sinks is None else inputs.random_like(sinks, 2.0).add_(4)
    arguments = queries, batch, keys, scale, value_dim, sinks, None if gates is None else inputs.fill(gates[:tokens])
    assert_close("out", op(*arguments), latent_reference.attend(*arguments))


def _random_choice(inputs: Inputs, batch: Batch, keys: KeySet) -> Tensor | None:
    """Returns a random selection, of the form that `select` would return for these keys."""
    if keys.selected is None:
        return None
    top_k, seen = keys.selected.shape[1] - 1, ((batch.positions + 1) // keys.kv.tokens_per_entry // keys.block)[:, None]
    blocks = torch.arange(max(top_k, int(seen.max())), device=inputs.device)
    scores = inputs.floats(len(seen), len(blocks)).where(blocks < seen, -2.0 - blocks)
    return torch.cat([scores.topk(top_k).indices.sort().values.int(), seen.clamp(min=top_k)], 1)


def select(
    op: Op, inputs: Inputs, queries: Tensor, weights: Tensor | None, batch: Batch, kv: KvPages, top_k: int
) -> None:
    """The inputs are small integers, which make every score exact, so that rounding cannot change the selection."""
    queries = inputs.fill_integers(queries[:ROW_TOKENS], -15, 16)
    weights = None if weights is None else inputs.fill_integers(weights[:ROW_TOKENS], -4, 9)
    batch = inputs.batch(batch, len(queries), context=context_of(kv))
    arguments = queries, weights, batch, inputs.pages(batch, kv, integers=True)[0], top_k
    assert_equal("listed", op(*arguments), latent_reference.select(*arguments))
