"""Grouped-query attention with rotary positions."""

from typing import Literal

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from stoker.checkpoint.config import Config
from stoker.checkpoint.weights import Weights
from stoker.errors import StokerError
from stoker.kernels.ops import MAX_HEAD_DIM, MAX_HEAD_GROUP, KvPages, QkNorm, Rotary
from stoker.layers.linear import Linear
from stoker.layers.step import Step
from stoker.state.pool import KvSpec

_FIXED_SCALINGS = ("linear", "yarn", "llama3")  # the others change with the sequence's length


class Attention:
    def __init__(
        self,
        weights: Weights,
        module: str,
        config: Config,
        *,
        qk_norm: Literal["head", "projection"] | None = None,
        scale: float | None = None,
    ) -> None:
        hidden, heads = config.hidden_size, config.num_attention_heads
        kv_heads, dim = config.num_key_value_heads or heads, getattr(config, "head_dim", None) or hidden // heads
        if dim % 2 or dim > MAX_HEAD_DIM or heads % kv_heads or heads // kv_heads > MAX_HEAD_GROUP:
            raise StokerError(f"The config has {heads} heads of {dim} over {kv_heads} KV heads, which we cannot run.")
        bias = getattr(config, "attention_bias", False)
        rows = {f"{module}.q_proj": heads * dim, f"{module}.k_proj": kv_heads * dim, f"{module}.v_proj": kv_heads * dim}
        self.state_spec = KvSpec(kv_heads, dim)
        self._qkv = Linear.load(weights, rows, hidden, bias)
        self._out = Linear.load(weights, {f"{module}.o_proj": hidden}, heads * dim, bias)
        self._rotary = _rotary(config, dim, weights.device.torch)
        self._scale = dim**-0.5 if scale is None else scale
        self._norm = None
        if qk_norm:
            per_head = qk_norm == "head"
            q = weights.vector(f"{module}.q_norm.weight", dim if per_head else heads * dim)
            k = weights.vector(f"{module}.k_norm.weight", dim if per_head else kv_heads * dim)
            self._norm = QkNorm(q, k, per_head, config.rms_norm_eps)

    @property
    def activation_bytes(self) -> int:
        """Per token: the float32 projections, and the queries and the output in 16 bits."""
        return 8 * self._qkv.rows

    def __call__(self, step: Step, x: Tensor, kv: KvPages, residual: Tensor, scale: float) -> None:
        queries = step.kernels.rope_store(self._qkv(step.kernels, x), step.batch, kv, self._rotary, self._norm)
        self._out(step.kernels, step.kernels.attention(queries, step.batch, kv, self._scale), scale, add_to=residual)


def _rotary(config: Config, dim: int, device: torch.device) -> Rotary:
    kind = config.rope_parameters.get("rope_type", "default")
    if kind == "default":
        frequencies, magnitude = (
            1 / config.rope_parameters["rope_theta"] ** (torch.arange(0, dim, 2).float() / dim),
            1.0,
        )
    elif kind in _FIXED_SCALINGS:
        frequencies, magnitude = ROPE_INIT_FUNCTIONS[kind](config)
    else:
        raise StokerError(f"The config asks for {kind!r} RoPE scaling; we have {', '.join(_FIXED_SCALINGS)}.")
    if 2 * len(frequencies) != dim:
        raise StokerError("The config turns only part of each head (partial_rotary_factor), which we cannot run.")
    return Rotary(frequencies.to(device), float(magnitude))
