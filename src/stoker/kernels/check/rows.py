"""The cases of the per-token and per-sequence ops: `resolve_batch`, the embedding, norms and hyper-connections."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from stoker.formats import Matrix
from stoker.kernels import reference
from stoker.kernels.check.compare import assert_close, assert_equal, assert_within
from stoker.kernels.check.inputs import ROW_TOKENS, Inputs, Op
from stoker.kernels.hyper_connections import reference as hyper_reference
from stoker.kernels.hyper_connections.ops import Blending
from stoker.kernels.ops import Batch

_EMBEDDED_TOKENS = 12


def resolve_batch(op: Op, inputs: Inputs, batch: Batch, last_tokens: Tensor, lengths: Tensor) -> None:
    """Every second sequence starts with a token that only the device knows."""
    tokens = ROW_TOKENS if batch.has_prompts else min(len(batch.ids), len(lengths) * batch.max_query_len)
    batch = inputs.batch(batch, tokens, state_rows=len(lengths))
    batch.ids[batch.starts[:-1:2]] = -1
    last_tokens, lengths = (inputs.fill_integers(inputs.like(tensor), 1, 5000) for tensor in (last_tokens, lengths))
    written = {name: getattr(batch, name).clone() for name in ("ids", "positions", "rope_positions")}
    expected_lengths = lengths.clone()
    reference.resolve_batch(replace(batch, **written), last_tokens, expected_lengths)
    op(batch, last_tokens, lengths)
    for name, expected in written.items():
        assert_equal(name, getattr(batch, name), expected)
    assert_equal("lengths", lengths, expected_lengths)


def embed(op: Op, inputs: Inputs, table: Matrix, ids: Tensor, scale: float) -> None:
    """The table is the checkpoint's own and may take gigabytes, so only the chosen rows are decoded."""
    ids = inputs.token_ids(_EMBEDDED_TOKENS, table.count * table.rows)
    rows = []
    for token in ids.tolist():
        member, row = divmod(token, table.rows)
        rows.append(table.format.decode(table.format.row_range(table.member(member).planes, row, 1)))
    expected = torch.cat(rows).to(inputs.device) * scale
    assert_within("out", op(table, ids, scale), expected, expected.square().mean(1, keepdim=True).sqrt())


def rms_norm(op: Op, inputs: Inputs, x: Tensor, weight: Tensor, eps: float) -> None:
    arguments = inputs.fill(x[:ROW_TOKENS], 3.0), inputs.random_like(weight), eps
    assert_close("out", op(*arguments), reference.rms_norm(*arguments))


def add_normed(
    op: Op, inputs: Inputs, x: Tensor, weight: Tensor, eps: float, plus: Tensor | None, scale: float
) -> None:
    x, weight = inputs.fill(x[:ROW_TOKENS], 3.0), inputs.random_like(weight)
    plus = None if plus is None else inputs.fill(plus[:ROW_TOKENS])
    expected = 0.7 * (reference.rms_norm(x, weight, eps) + (0 if plus is None else plus))
    op(x, weight, eps, plus, 0.7)  # the model's scale is a weight, which may be anything
    assert_close("x", x, expected)


def blend(op: Op, inputs: Inputs, streams: Tensor, logits: Tensor, blending: Blending) -> None:
    blending = replace(blending, scales=inputs.random_like(blending.scales), biases=inputs.random_like(blending.biases))
    arguments = inputs.fill(streams[:ROW_TOKENS]), inputs.fill(logits[:ROW_TOKENS]), blending
    actual, expected = op(*arguments), hyper_reference.blend(*arguments)
    assert_close("out", actual[0], expected[0])
    if logits.shape[1] > streams.shape[1]:
        assert_close("weights", actual[1], expected[1])


def squeeze(op: Op, inputs: Inputs, projected: Tensor, rank: int, count: int) -> None:
    arguments = inputs.fill(projected[:ROW_TOKENS], count), rank, count
    for name, actual, expected in zip(
        ("out", "weights"), op(*arguments), hyper_reference.squeeze(*arguments), strict=True
    ):
        assert_close(name, actual, expected)


def gate(op: Op, inputs: Inputs, normed: Tensor, logits: Tensor) -> None:
    arguments = inputs.fill(normed[:ROW_TOKENS]), inputs.fill(logits[:ROW_TOKENS])
    assert_close("out", op(*arguments), hyper_reference.gate(*arguments))


def mix_token(op: Op, inputs: Inputs, streams: Tensor, norm: Tensor, eps: float, matrices: Sequence[Matrix]) -> None:
    """The norm is scaled so that the first outputs are about 1."""
    (*downs, up), count = matrices, len(norm)
    down = torch.cat([matrix.format.decode(matrix.planes) for matrix in downs])
    gain = down.norm(dim=1).max().clamp(min=1e-3)
    streams, norm = inputs.fill(streams), inputs.random_like(norm, count).div_(gain)
    normed = reference.rms_norm(streams, norm, eps).bfloat16()
    low, weights = hyper_reference.squeeze(normed.flatten(1).float() @ down.T, up.cols, count)
    mixed = hyper_reference.gate(normed, reference.linear(low.bfloat16(), up, None).view(normed.shape))
    actual = op(streams, norm, eps, matrices)
    assert_close("out", actual[0], mixed)
    assert_close("weights", actual[1], weights)


def update(op: Op, inputs: Inputs, streams: Tensor, out: Tensor, weights: Tensor) -> None:
    streams, out, weights = (inputs.fill(tensor[:ROW_TOKENS]) for tensor in (streams, out, weights))
    expected = hyper_reference.update(streams, out, weights)
    op(streams, out, weights)
    assert_close("streams", streams, expected)
    assert_equal("out", out, torch.zeros_like(out))
