"""The cases of the ops that keep recurrent state. They use the engine's first state rows, which are still free."""

from dataclasses import replace

import torch
from torch import Tensor

from stoker.kernels import reference
from stoker.kernels.check.compare import assert_close, assert_equal
from stoker.kernels.check.inputs import PROMPT_TOKENS, ROW_TOKENS, Inputs, Op
from stoker.kernels.latent import reference as latent_reference
from stoker.kernels.latent.ops import Pooling
from stoker.kernels.ngrams import reference as ngram_reference
from stoker.kernels.ngrams.ops import Hashing, Injection
from stoker.kernels.ops import Batch, DeltaRule

_ROWS = 3  # two prompts and a snapshot
_DELTA_TOLERANCE = 0.04  # the chunked form passes through FP16 several times
_DELTA_EPS = 1e-4  # with a smaller eps, the norm would magnify the rounding of a readout that is nearly zero


def _batch_and_state(inputs: Inputs, model: Batch, state: Tensor, prompt_tokens: int) -> tuple[Batch, Tensor]:
    state = inputs.fill(state[:_ROWS])
    tokens = min(len(model.ids), prompt_tokens if model.has_prompts else len(state) * model.max_query_len)
    return inputs.batch(model, tokens, state_rows=len(state)), state


def delta_net(op: Op, inputs: Inputs, projected: Tensor, batch: Batch, recurrent: Tensor, rule: DeltaRule) -> None:
    shape, (batch, recurrent) = rule.shape, _batch_and_state(inputs, batch, recurrent, PROMPT_TOKENS)
    projected = inputs.fill(projected[: len(batch.ids)])
    rates = torch.logspace(-3, 1, shape.value_heads)  # heads remember from a thousand tokens to less than one
    filters, biases, norm = (inputs.random_like(weight, 0.5) for weight in (rule.filters, rule.biases, rule.norm))
    rule = DeltaRule(shape, filters, inputs.like(rule.rates).copy_(rates), biases, norm, _DELTA_EPS)
    expected_recurrent = recurrent.clone(memory_format=torch.contiguous_format)
    expected = reference.delta_net(projected, batch, expected_recurrent, rule)
    assert_close("out", op(projected, batch, recurrent, rule), expected, _DELTA_TOLERANCE)
    state, tail = slice(shape.state_floats), slice(shape.state_floats, None)
    actual, expected = (
        rows[:, state].unflatten(1, (shape.value_heads, -1)) for rows in (recurrent, expected_recurrent)
    )
    assert_close("state", actual, expected, _DELTA_TOLERANCE)
    assert_equal("the convolution's last inputs", recurrent[:, tail], expected_recurrent[:, tail])


def pool(op: Op, inputs: Inputs, x: Tensor, batch: Batch, recent: Tensor, pooling: Pooling) -> None:
    batch, recent = _batch_and_state(inputs, batch, recent, ROW_TOKENS)
    arguments = (
        inputs.fill(x[: len(batch.ids)]),
        batch,
        recent,
        replace(pooling, bias=inputs.optional_like(pooling.bias)),
    )
    ends_group = (batch.positions + 1) % pooling.tokens_per_entry == 0
    assert_close("out", op(*arguments)[ends_group], latent_reference.pool(*arguments)[ends_group])


def keep_recent(op: Op, inputs: Inputs, x: Tensor, batch: Batch, recent: Tensor) -> None:
    batch, recent = _batch_and_state(inputs, batch, recent, PROMPT_TOKENS)
    x, expected = inputs.fill(x[: len(batch.ids)]), recent.clone()
    latent_reference.keep_recent(x, batch, expected)
    op(x, batch, recent)
    assert_equal("recent", recent, expected)


def find_rows(op: Op, inputs: Inputs, batch: Batch, recent: Tensor, hashing: Hashing) -> None:
    batch, recent = _batch_and_state(inputs, batch, recent, ROW_TOKENS)
    vocabulary = max(2, hashing.end_id + 1)
    ids = inputs.token_ids(len(batch.ids), vocabulary)
    arguments = replace(batch, ids=ids), inputs.fill_integers(recent, 0, vocabulary), hashing
    for name, actual, expected in zip(
        ("ids", "rows"), op(*arguments), ngram_reference.find_rows(*arguments), strict=True
    ):
        assert_equal(name, actual, expected)


def inject(
    op: Op, inputs: Inputs, streams: Tensor, projected: Tensor, batch: Batch, recent: Tensor, injection: Injection
) -> None:
    batch, recent = _batch_and_state(inputs, batch, recent, ROW_TOKENS)
    streams, projected = inputs.fill(streams[: len(batch.ids)]), inputs.fill(projected[: len(batch.ids)])
    agreement = inputs.random_like(injection.agreement, streams.shape[2] ** -0.5)
    injection = replace(
        injection,
        agreement=agreement,
        norm=inputs.random_like(injection.norm),
        filters=inputs.random_like(injection.filters),
    )
    expected_streams = streams.clone()
    expected = ngram_reference.inject(expected_streams, projected, batch, recent, injection)
    assert_close("the convolution's inputs", op(streams, projected, batch, recent, injection), expected)
    assert_close("streams", streams, expected_streams)
