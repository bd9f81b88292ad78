"""Helpers with which both forms of the Gated DeltaNet read a token's projections. `DeltaShape` has the layouts."""

import triton
import triton.language as tl


@triton.jit
def key_head_of(head: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    return head % SHAPE.key_heads if SHAPE.tiled else head // (SHAPE.value_heads // SHAPE.key_heads)


@triton.jit
def silu(x: tl.tensor) -> tl.tensor:
    return x * tl.sigmoid(x)


@triton.jit
def l2_normalise(x: tl.tensor) -> tl.tensor:
    return x * tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) + 1e-6)


@triton.jit
def load_logits(
    projected: tl.tensor, live: tl.tensor, head: tl.tensor, SHAPE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the logits of a head's beta and of its decay. `projected` points at each token's row."""
    logits = projected + (SHAPE.channels + SHAPE.value_width) + head
    return tl.load(logits, live, 0.0), tl.load(logits + SHAPE.value_heads, live, 0.0)


@triton.jit
def beta_and_log_decay(logits: tl.tuple, rate: tl.tensor, bias: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    decay_logit = logits[1] + bias
    small = tl.exp(-tl.abs(decay_logit))
    # Heads with long memories depend on the digits that 1 + small would round away.
    softplus = tl.maximum(decay_logit, 0.0) + tl.where(small < 0.01, small - 0.5 * small * small, tl.log(1.0 + small))
    return tl.sigmoid(logits[0]), -rate * softplus
