"""The cases of the ops that write and read KV pages."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from stoker.kernels import twins
from stoker.kernels.check.compare import TOLERANCE, assert_close, assert_equal
from stoker.kernels.check.inputs import PROMPT_TOKENS, ROW_TOKENS, Inputs, Op, context_of
from stoker.kernels.lines import twins as line_twins
from stoker.kernels.lines.ops import Keys, Turn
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
    queries, keys, values = twins.rope(qkv, batch.rope_positions, kv.heads, kv.dim, rotary, norm)
    assert_close("queries", op(qkv, batch, kv, rotary, norm), queries)
    _assert_stored(batch, kv, torch.cat([keys, values], 1))


def turn(op: Op, inputs: Inputs, x: Tensor, batch: Batch, how: Turn, out: Tensor) -> None:
    x, out = inputs.fill(x[:ROW_TOKENS]), out[:ROW_TOKENS].fill_(torch.nan)
    batch, how = inputs.batch(batch, len(x)), replace(how, weight=inputs.optional_like(how.weight))
    op(x, batch, how, out)
    assert_close("out", out, line_twins.turn(x, batch.rope_positions, how))


def store(op: Op, inputs: Inputs, x: Tensor, batch: Batch, how: Turn, kv: KvPages) -> None:
    x, how = inputs.fill(x[:ROW_TOKENS]), replace(how, weight=inputs.optional_like(how.weight))
    batch = inputs.batch(batch, len(x), context=context_of(kv))
    [kv] = inputs.pages(batch, kv)
    op(x, batch, how, kv)
    _assert_stored(batch, kv, line_twins.turn(x[:, None], batch.rope_positions + 1 - kv.every, how))


def _assert_stored(batch: Batch, kv: KvPages, expected: Tensor) -> None:
    """`expected` is [T, heads, D], with the values' heads after the keys'. Only a token that ends a group is stored."""
    for row in range(batch.sequences):
        stored = (batch.rows == row) & ((batch.positions + 1) % kv.every == 0)
        entries = batch.positions[stored].long() // kv.every
        actual = torch.stack([line_twins.read_lines(kv, row, entries, head) for head in range(expected.shape[1])], 1)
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
    """This op is `attend` over one set of ordinary keys."""

    def as_attend(queries: Tensor, batch: Batch, keys: Sequence[Keys], scale: float, _: int, *rest: object) -> Tensor:
        return op(queries, batch, keys[0].kv, scale, *rest).view(queries.shape)

    attend(as_attend, inputs, queries, batch, [Keys(kv)], scale, kv.dim, sinks, gates)


def attend(
    op: Op,
    inputs: Inputs,
    queries: Tensor,
    batch: Batch,
    keys: Sequence[Keys],
    scale: float,
    value_dim: int,
    sinks: Tensor | None = None,
    gates: Tensor | None = None,
) -> None:
    tokens = min(len(queries), PROMPT_TOKENS)
    queries = inputs.fill(queries[:tokens], _SCORE_DEVIATION / (scale * queries.shape[2] ** 0.5))
    batch = inputs.batch(batch, tokens, context=context_of(keys[0].kv))
    pages = inputs.pages(batch, *(each.kv for each in keys))
    keys = [Keys(kv, _random_choice(inputs, batch, each), each.block) for each, kv in zip(keys, pages, strict=True)]
    sinks = None if sinks is None else inputs.random_like(sinks, 2.0).add_(4)
    arguments = queries, batch, keys, scale, value_dim, sinks, None if gates is None else inputs.fill(gates[:tokens])
    assert_close("out", op(*arguments), line_twins.attend(*arguments))


def _random_choice(inputs: Inputs, batch: Batch, keys: Keys) -> Tensor | None:
    """What `select` might return for these keys."""
    if keys.listed is None:
        return None
    most, seen = keys.listed.shape[1] - 1, ((batch.positions + 1) // keys.kv.every // keys.block)[:, None]
    blocks = torch.arange(max(most, int(seen.max())), device=inputs.device)
    scores = inputs.floats(len(seen), len(blocks)).where(blocks < seen, -2.0 - blocks)
    return torch.cat([scores.topk(most).indices.sort().values.int(), seen.clamp(min=most)], 1)


def select(
    op: Op, inputs: Inputs, queries: Tensor, weights: Tensor | None, batch: Batch, kv: KvPages, most: int
) -> None:
    """Small integers make every score exact, so that rounding cannot change the choice."""
    queries = inputs.fill_integers(queries[:ROW_TOKENS], -15, 16)
    weights = None if weights is None else inputs.fill_integers(weights[:ROW_TOKENS], -4, 9)
    batch = inputs.batch(batch, len(queries), context=context_of(kv))
    arguments = queries, weights, batch, inputs.pages(batch, kv, integers=True)[0], most
    assert_equal("listed", op(*arguments), line_twins.select(*arguments))
