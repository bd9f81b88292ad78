"""What the matmul kernels share: their compile-time description, and all that follows the sums.

Each computes out[route] = finish(matrix · x[route // fan_out]), where `finish` applies scales, biases and the
activation. For a dense layer, a route is just a token.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from stoker.formats import Activation
from stoker.kernels.gpu.decoders import row_biases, row_multipliers
from stoker.kernels.gpu.fields import constant
from stoker.kernels.gpu.numerics import to_bf16, to_f16
from stoker.kernels.gpu.views import View

FEW_PROGRAMS = tl.constexpr(32)  # a launch of no more than this counts as small for `wait_for_previous`


@dataclass(frozen=True)
class GemmSpec:
    """The compile-time description of a matmul. With `up`, `view` is the gate, and the result is their activation."""

    view: View
    out_stride: int
    up: View | None = None
    activation: Activation = Activation()
    fan_out: int = 1
    accumulate: bool = False
    logit_stride: int = 0  # unless 0, the routes' weights are logits, whose sigmoids scale the activation
    stack: "Stack | None" = None


@dataclass(frozen=True)
class Stack:
    """Dense matrices along the grid's third axis, each with its own part of a token's input and of its output."""

    count: int
    x_step: int
    data_step: int
    out_step: int


@triton.jit
def stack_member(x: tl.tensor, data: tl.tensor, out: tl.tensor, STACK: tl.constexpr) -> tl.tuple:
    index = tl.program_id(2)
    return x + index * STACK.x_step, data + index * STACK.data_step, out + index * STACK.out_step


@triton.jit
def block_rows(block: tl.tensor, VIEW: tl.constexpr, BLOCK_N: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Returns this program's output rows, and the matrix rows to read for them, which are clamped to the last."""
    rows = block * BLOCK_N + tl.arange(0, BLOCK_N)
    return rows, rows if VIEW.rows % BLOCK_N == 0 else tl.minimum(rows, VIEW.rows - 1)


@triton.jit
def _activate(gate: tl.tensor, up: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION.limit < 1e30:
        gate, up = tl.minimum(gate, ACTIVATION.limit), tl.clamp(up, -ACTIVATION.limit, ACTIVATION.limit)
    slope = ACTIVATION.steepness + ACTIVATION.cubic * gate * gate if ACTIVATION.cubic > 0 else ACTIVATION.steepness
    return gate * tl.sigmoid(slope * gate) * (up + ACTIVATION.up_shift)


@triton.jit
def row_terms(data: tl.tensor, up_data: tl.tensor, read: tl.tensor, bias: tl.tensor, SPEC: tl.constexpr) -> tl.tuple:
    """Returns each row's multiplier and bias, followed by those of the up matrix if there is one."""
    biases = row_biases(data, read, constant(SPEC.view)) if bias is None else tl.load(bias + read)
    terms = row_multipliers(data, read, constant(SPEC.view)), biases  # type: tuple
    if SPEC.up is not None:
        terms += row_multipliers(up_data, read, constant(SPEC.up)), row_biases(up_data, read, constant(SPEC.up))
    return terms


@triton.jit
def output_target(
    rows: tl.tensor, routes: tl.tensor, live: tl.tensor, weights: tl.tensor, scale: tl.tensor, out: tl.tensor,
    SPEC: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Returns the output's pointers and mask, the values to add the results to, and each route's scale."""
    if weights is not None:
        scale = tl.load(weights + routes * max(1, SPEC.logit_stride), live, 0.0)[None, :]
    to = out + routes.to(tl.int64)[None, :] * SPEC.out_stride + rows[:, None]
    mask = (rows < SPEC.view.rows)[:, None] & live[None, :]
    return to, mask, tl.load(to, mask) if SPEC.accumulate else 0.0, scale


@triton.jit
def finish(total: tl.tensor, up: tl.tensor, terms: tl.tuple, target: tl.tuple, SPEC: tl.constexpr) -> None:
    """Applies scales, biases and the activation to `total` and `up`, both [rows, routes], and stores the result."""
    to, mask, before, scale = target
    total, biases = total * terms[0][:, None], terms[1][:, None]
    if SPEC.up is None:
        total = (total + biases) * scale
    else:
        up *= terms[2][:, None]
        if SPEC.logit_stride > 0:
            total = _activate(total, up, constant(SPEC.activation)) * tl.sigmoid(scale)
        else:
            total = _activate(total * scale + biases, up * scale + terms[3][:, None], constant(SPEC.activation))
    if SPEC.accumulate:
        total += before
    if to.dtype.element_ty == tl.bfloat16:
        total = to_bf16(total)
    elif to.dtype.element_ty == tl.float16:
        total = to_f16(total)
    tl.store(to, total, mask)
