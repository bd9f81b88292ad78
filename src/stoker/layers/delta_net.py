"""Gated DeltaNet: linear attention whose memory is a matrix per head, which each token decays and corrects."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from stoker.checkpoint.config import Config
from stoker.checkpoint.shard import Shard, entries_of
from stoker.checkpoint.weights import Weights
from stoker.errors import StokerError
from stoker.kernels.ops import DELTA_HEAD_DIMS, DeltaRule, DeltaShape
from stoker.layers.forward_context import ForwardContext
from stoker.layers.linear import Linear, ungrouped
from stoker.state.layout import RecurrentSpec


class DeltaNet:
    def __init__(self, weights: Weights, module: str, config: Config, *, may_be_fused: bool = False) -> None:
        """Fused projections (`in_proj_qkvz`, `in_proj_ba`) have their rows grouped by key head."""
        whole = _shape(config)
        keys, values = _own_heads(weights.shard, whole)
        # The width of each part of the projections, and this rank's rows in it.
        parts = dict.fromkeys("qk", (whole.key_width, entries_of(keys, whole.key_dim)))
        parts |= dict.fromkeys("vz", (whole.value_width, entries_of(values, whole.value_dim)))
        parts |= dict.fromkeys("ba", (whole.value_heads, values))

        def widths(names: str) -> list[int]:
            return [parts[name][0] for name in names]

        def own(names: str) -> list[int]:
            return [sum(widths(names[:at])) + row for at, name in enumerate(names) for row in parts[name][1]]

        rows, orders = {}, {}
        for fused, separate in (("qkvz", ("qkv", "z")), ("ba", ("b", "a"))):
            is_fused = may_be_fused and weights.source.has(f"{module}.in_proj_{fused}")
            for names in (fused,) if is_fused else separate:
                name = f"{module}.in_proj_{names}"
                rows[name] = sum(widths(names))
                stored = ungrouped(whole.key_heads, widths(names)) if is_fused else range(rows[name])
                orders[name] = tuple(stored[row] for row in own(names))
        shape = replace(whole, key_heads=len(keys), value_heads=len(values))
        self.state_specs = (RecurrentSpec(shape.recurrent_floats),)
        self._in = Linear.load(weights, rows, config.hidden_size, row_orders=orders)
        self._out = Linear.of_columns(weights, f"{module}.out_proj", config.hidden_size, whole.value_width, own("v"))
        filters = weights.vector(f"{module}.conv1d.weight", whole.channels, 1, whole.taps)
        self._rule = DeltaRule(
            shape,
            filters=filters[own("qkv"), 0].T.contiguous(),
            rates=torch.exp(weights.vector(f"{module}.A_log", whole.value_heads))[own("b")],
            biases=weights.vector(f"{module}.dt_bias", whole.value_heads)[own("b")],
            norm=weights.vector(f"{module}.norm.weight", shape.value_dim),
            eps=config.rms_norm_eps,
        )

    @property
    def activation_bytes(self) -> int:
        """Counts, per token, the float32 projections and the op's scratch, which is mostly freed before the output."""
        return 4 * self._in.rows + self._rule.shape.scratch_bytes

    def __call__(
        self, ctx: ForwardContext, x: Tensor, state: Sequence[Any], add_to: Tensor | None, scale: float
    ) -> Tensor:
        return self._out(ctx.kernels, self._mix(ctx, self._in(ctx.kernels, x), state[0]), scale, add_to=add_to)

    def _mix(self, ctx: ForwardContext, projected: Tensor, recurrent: Tensor) -> Tensor:
        """With drafts, the recurrence runs twice. That costs far less than a copy of the state for each draft."""
        if ctx.batch.has_drafts:
            ctx.advance(lambda accepted: ctx.kernels.delta_net(projected, accepted, recurrent, self._rule))
        return ctx.kernels.delta_net(projected, ctx.batch, recurrent, self._rule)


def _own_heads(shard: Shard, shape: DeltaShape) -> tuple[range, tuple[int, ...]]:
    """Returns this rank's key heads, and its value heads, which read them."""
    values, run = shard.heads(shape.value_heads, "linear value heads"), shape.value_heads // shape.key_heads
    stored = (head % run * shape.key_heads + head // run for head in values) if shape.tiled else values
    return shard.shared_heads(shape.key_heads, "linear key heads"), tuple(sorted(stored))


def _shape(config: Config) -> DeltaShape:
    key_heads, value_heads = config.linear_num_key_heads, config.linear_num_value_heads
    dims, taps = (config.linear_key_head_dim, config.linear_value_head_dim), config.linear_conv_kernel_dim
    if not 0 < key_heads <= value_heads or value_heads % key_heads or set(dims) - set(DELTA_HEAD_DIMS) or taps < 2:
        raise StokerError(
            f"The config's linear attention has {key_heads} key heads of {dims[0]}, {value_heads} value heads of "
            f"{dims[1]} and a convolution over {taps} tokens, which we cannot run."
        )
    tiled, gate = getattr(config, "linear_tiled_value_heads", False), getattr(config, "output_gate_type", None)
    return DeltaShape(key_heads, value_heads, *dims, taps, tiled, gate == "sigmoid")
