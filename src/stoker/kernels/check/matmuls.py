"""The cases of the ops that multiply by weights.

They run at the full size of the model's call, since some faults show only on a busy GPU. To keep the reference cheap,
the input repeats a few rows, and weights are decoded a block at a time.

Dense matrices and resident experts are the checkpoint's own, because the plan has no memory for a copy. Their rows may
differ in size by any factor, so each output is judged against its own `size`: the root of the sum of the squares of
its terms. Rounding errors grow with that, whatever the weights are.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from stoker.formats import Activation, ExpertLayout, Matrix
from stoker.formats.base import round_up
from stoker.formats.field import ALL
from stoker.kernels.check.compare import CHUNK_ELEMENTS, assert_equal, assert_within, row_chunks
from stoker.kernels.check.inputs import Inputs, Op
from stoker.kernels.check.routing import grouped
from stoker.kernels.ops import Routed, Slots

_PERIOD = 13  # the input's rows repeat with this period, which divides no tile
_UNWRITTEN = 12288.0  # exact in every output type, and far from any result


@dataclass(frozen=True)
class _Reference:
    """The expected output and its `size`, for each distinct row of the input."""

    values: Tensor
    size: Tensor


def linear(
    op: Op, inputs: Inputs, x: Tensor, matrix: Matrix, out: Tensor, bias: Tensor | None, scale: float, accumulate: bool
) -> None:
    tokens = _ragged(len(x))
    product = _multiply(_fill_repeating(inputs, x), matrix)
    values, size = product.values * scale, product.size * abs(scale)
    if bias is not None:
        bias = inputs.random_like(bias).mul_(product.size[0])
        values += bias * scale
    out.fill_(_UNWRITTEN)
    if accumulate:
        before = inputs.floats(*values.shape) * size
        _repeat_into(out[:tokens], before)
        values += before
    op(x[:tokens], matrix, out[:tokens], bias, scale, accumulate)
    _assert_repeats(out, tokens, _Reference(values, size))


def stacked_linear(op: Op, inputs: Inputs, x: Tensor, stack: Matrix, out: Tensor) -> None:
    tokens, rows = _ragged(len(x)), _fill_repeating(inputs, x)
    products = [_multiply(rows[:, index], stack.member(index)) for index in range(stack.count)]
    values, size = (
        torch.stack([product.values for product in products], 1),
        torch.stack([product.size for product in products], 1),
    )
    op(x[:tokens], stack, out.fill_(_UNWRITTEN)[:tokens])
    _assert_repeats(out, tokens, _Reference(values, size))


def gated(
    op: Op,
    inputs: Inputs,
    x: Tensor,
    gate: Matrix,
    up: Matrix,
    logits: Tensor | None,
    activation: Activation = Activation(),
) -> None:
    tokens, rows = _ragged(len(x)), _fill_repeating(inputs, x)
    expected = _activate(_multiply(rows, gate), _multiply(rows, up), activation)
    if logits is not None:
        weights = _fill_repeating(inputs, logits)[:, None].sigmoid()
        expected, logits = _Reference(expected.values * weights, expected.size * weights), logits[:tokens]
    _assert_repeats(op(x[:tokens], gate, up, logits, activation), tokens, expected)


def experts(
    op: Op, inputs: Inputs, routed: Routed, layout: ExpertLayout, slots: Slots, groups: Tensor | None, out: Tensor
) -> None:
    """Maps the layer's experts to a few slots, and some experts to no slot."""
    tokens, top_k = routed.routes.shape
    records, rows = inputs.experts(slots, layout, top_k), _fill_repeating(inputs, routed.x)
    count = top_k + 1 if groups is None else len(groups) // (tokens + 1)
    ids = inputs.routes(tokens, top_k, count)
    slot_of = torch.arange(count, dtype=torch.int32, device=inputs.device) % len(records)
    slot_of[len(records) + 1 :: 7] = -1
    slot_of[ids[0, 0]] = 0
    routes = inputs.like(routed.routes).copy_(slot_of[ids].where(ids >= 0, -1))
    weights = inputs.random_like(routed.weights, 0.25).add_(1)
    share, slices = None, [layout.slices] * len(records)
    if routed.share is not None:  # only half of the expert in slot 0 has arrived
        share = inputs.like(routed.share)
        share[2] = slices[0] = (layout.slices + 1) // 2
    if groups is not None:
        groups.copy_(grouped(ids, count))
    op(Routed(routed.x, routes, weights, share=share), layout, slots, groups, out.fill_(_UNWRITTEN))

    outputs = [_run_expert(rows, layout, record, used) for record, used in zip(records, slices, strict=True)]
    values, size = torch.stack([output.values for output in outputs]), torch.stack([output.size for output in outputs])
    for part in row_chunks(out):
        at = routes[part], torch.arange(part.start, part.stop, device=inputs.device)[:, None] % _PERIOD
        weight, is_run = weights[part, :, None], routes[part, :, None] >= 0
        expected = (values[at] * weight).where(is_run, _UNWRITTEN)
        assert_within("out", out[part], expected, size[at] * weight, part.start)


def _ragged(tokens: int) -> int:
    """Returns one token fewer, so that the last tile is not full, unless that would change the choice of tile."""
    return tokens - 1 if tokens > 2 and (tokens - 1).bit_length() == (tokens - 2).bit_length() else tokens


def _fill_repeating(inputs: Inputs, x: Tensor) -> Tensor:
    """Fills `x` with random rows that repeat, and returns the distinct ones in float32."""
    rows = inputs.floats(min(len(x), _PERIOD), *x.shape[1:]).to(x.dtype)
    _repeat_into(x, rows)
    return rows.float()


def _repeat_into(target: Tensor, rows: Tensor) -> None:
    whole = len(target) // len(rows) * len(rows)
    target[:whole].unflatten(0, (whole // len(rows), len(rows))).copy_(rows)
    target[whole:].copy_(rows[: len(target) - whole])


def _assert_repeats(out: Tensor, tokens: int, expected: _Reference) -> None:
    for part in row_chunks(out[:tokens]):
        at = torch.arange(part.start, part.stop, device=out.device) % _PERIOD
        assert_within("out", out[part], expected.values[at], expected.size[at], part.start)
    assert_equal("the row after the last", out[tokens:], torch.full_like(out[tokens:], _UNWRITTEN))


def _multiply(x: Tensor, matrix: Matrix, x_size: Tensor | None = None) -> _Reference:
    """Computes x · matrixᵀ. `x_size` is given if the input is itself a rounded result."""
    fmt, planes = matrix.format, matrix.planes
    multiple = max(plane.rows for plane in fmt.planes if plane.rows != ALL)
    step = round_up(max(1, CHUNK_ELEMENTS // matrix.cols), multiple)
    squares = torch.ones_like(x) if x_size is None else x_size.square()
    values, size = x.new_empty(2, len(x), matrix.rows)
    for first in range(0, matrix.rows, step):
        weights = fmt.decode(fmt.row_range(planes, first, min(step, matrix.rows - first)))
        values[:, first : first + step] = x @ weights.T
        size[:, first : first + step] = squares @ weights.square().T
    return _Reference(values, size.sqrt_())


def _activate(gate: _Reference, up: _Reference, activation: Activation) -> _Reference:
    """Applies the activation and bounds its error. Each factor's error is scaled by the other factor and its error."""
    gate_bound = gate.values.abs().clamp(max=activation.limit) + 0.05 * gate.size
    up_bound = up.values.abs().clamp(max=activation.limit) + activation.up_shift + 0.05 * up.size
    values = activation(gate.values, up.values)
    return _Reference(values, torch.hypot(gate.size * up_bound, up.size * gate_bound).hypot(values))


def _run_expert(x: Tensor, layout: ExpertLayout, record: Tensor, slices: int) -> _Reference:
    """Returns the sum over the expert's first `slices` slices, each of which is a small expert in itself."""
    hidden, width = layout.hidden, layout.slice_width
    biases = layout.biases(record) if layout.biased else None
    values, squares = torch.zeros_like(x) + (biases[2] if biases else 0), torch.zeros_like(x)
    for index in range(slices):
        data, own = record[index * layout.slice_bytes :], slice(index * width, (index + 1) * width)
        gate = _multiply(x, Matrix(layout.gate, width, hidden, data))
        up = _multiply(x, Matrix(layout.up, width, hidden, data[layout.up_offset :]))
        if biases:
            gate, up = (
                replace(gate, values=gate.values + biases[0][own]),
                replace(up, values=up.values + biases[1][own]),
            )
        activated = _activate(gate, up, layout.activation)
        down = _multiply(
            activated.values, Matrix(layout.down, hidden, width, data[layout.down_offset :]), activated.size
        )
        values += down.values
        squares += down.size.square()
    return _Reference(values, squares.sqrt())
