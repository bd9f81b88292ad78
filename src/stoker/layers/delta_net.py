"""Gated DeltaNet: linear attention, whose memory is a matrix per head that each token fades and corrects."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from stoker.checkpoint.config import Config
from stoker.checkpoint.weights import Weights
from stoker.errors import StokerError
from stoker.kernels.ops import DELTA_HEAD_DIMS, DeltaRule, DeltaShape
from stoker.layers.linear import Linear, ungrouped
from stoker.layers.step import Step
from stoker.state.profile import SlotSpec


class DeltaNet:
    def __init__(self, weights: Weights, module: str, config: Config, *, may_be_fused: bool = False) -> None:
        """Fused projections (`in_proj_qkvz`, `in_proj_ba`) have their rows grouped by key head."""
        shape = _shape(config)
        heads, values = shape.value_heads, shape.value_width
        rows: dict[str, int] = {}
        orders = {}
        for fused, widths, separate in (
            ("qkvz", (shape.key_width, shape.key_width, values, values), {"qkv": shape.channels, "z": values}),
            ("ba", (heads, heads), {"b": heads, "a": heads}),
        ):
            name = f"{module}.in_proj_{fused}"
            if may_be_fused and weights.source.has(name):
                rows[name], orders[name] = sum(widths), ungrouped(shape.key_heads, widths)
            else:
                rows |= {f"{module}.in_proj_{part}": count for part, count in separate.items()}
        self.state_specs = (SlotSpec(shape.slot_floats),)
        self._in = Linear.load(weights, rows, config.hidden_size, row_orders=orders)
        self._out = Linear.load(weights, {f"{module}.out_proj": config.hidden_size}, values)
        self._rule = DeltaRule(
            shape,
            filters=weights.vector(f"{module}.conv1d.weight", shape.channels, 1, shape.taps)[:, 0].T.contiguous(),
            rates=torch.exp(weights.vector(f"{module}.A_log", heads)),
            biases=weights.vector(f"{module}.dt_bias", heads),
            norm=weights.vector(f"{module}.norm.weight", shape.value_dim),
            eps=config.rms_norm_eps,
        )

    @property
    def activation_bytes(self) -> int:
        """Per token: the float32 projections and the op's scratch, most of which is freed before it has an output."""
        return 4 * self._in.rows + self._rule.shape.scratch_bytes

    def __call__(self, step: Step, x: Tensor, state: Sequence[Any], add_to: Tensor | None, scale: float) -> Tensor:
        mixed = step.kernels.delta_net(self._in(step.kernels, x), step.batch, state[0], self._rule)
        return self._out(step.kernels, mixed, scale, add_to=add_to)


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
