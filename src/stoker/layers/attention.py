"""Grouped-query attention with rotary positions."""

from typing import Literal

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from stoker.checkpoint.config import Config
from stoker.checkpoint.weights import Weights
from stoker.errors import StokerError
from stoker.kernels.ops import MAX_HEAD_DIM, MAX_HEAD_GROUP, KvPages, QkNorm, Rotary
from stoker.layers.linear import Linear, ungrouped
from stoker.layers.step import Step
from stoker.state.profile import KvSpec

_FIXED_SCALINGS = ("linear", "yarn", "llama3")  # the others change with the sequence's length


class Attention:
    def __init__(
        self,
        weights: Weights,
        module: str,
        config: Config,
        *,
        qk_norm: Literal["head", "projection"] | None = None,
        norm_offset: float = 0,  # added to that norm's weights
        scale: float | None = None,
        window: int | None = None,
        sinks: bool = False,
        gated: bool = False,  # in q_proj, each head's queries are followed by as many gates of its output
    ) -> None:
        hidden, heads = config.hidden_size, config.num_attention_heads
        kv_heads, dim = config.num_key_value_heads or heads, getattr(config, "head_dim", None) or hidden // heads
        if dim % 2 or dim > MAX_HEAD_DIM or heads % kv_heads or heads // kv_heads > MAX_HEAD_GROUP:
            raise StokerError(f"The config has {heads} heads of {dim} over {kv_heads} KV heads, which we cannot run.")
        if window is not None and window < 1:
            raise StokerError(f"The config's sliding_window is {window}, but a token must see at least itself.")
        self.state_spec = KvSpec(kv_heads, dim, window if window and window < config.max_position_embeddings else 0)
        self._gates = heads * dim if gated else 0
        rows = {f"{module}.q_proj": self._gates + heads * dim} | {f"{module}.{x}_proj": kv_heads * dim for x in "kv"}
        orders = {}
        if gated:  # the gates go first, which leaves queries, keys and values side by side
            order = ungrouped(heads, (heads * dim, self._gates))
            orders[f"{module}.q_proj"] = order[heads * dim :] + order[: heads * dim]
        bias = getattr(config, "attention_bias", False)
        self._qkv = Linear.load(weights, rows, hidden, bias, orders)
        self._out = Linear.load(weights, {f"{module}.o_proj": hidden}, heads * dim, bias)
        self._rotary = _rotary(config, dim, weights.device.torch)
        self._scale = dim**-0.5 if scale is None else scale
        self._sinks = weights.vector(f"{module}.sinks", heads) if sinks else None
        self._norm = None
        if qk_norm:
            per_head = qk_norm == "head"
            q = weights.vector(f"{module}.q_norm.weight", dim if per_head else heads * dim)
            k = weights.vector(f"{module}.k_norm.weight", dim if per_head else kv_heads * dim)
            self._norm = QkNorm(q + norm_offset, k + norm_offset, per_head, config.rms_norm_eps)

    @property
    def activation_bytes(self) -> int:
        """Per token: the float32 projections, and the queries and the output in 16 bits."""
        return 8 * self._qkv.rows - 4 * self._gates

    def __call__(self, step: Step, x: Tensor, kv: KvPages, residual: Tensor, scale: float) -> None:
        kernels, projected = step.kernels, self._qkv(step.kernels, x)
        gates = projected[:, : self._gates] if self._gates else None
        queries = kernels.rope_store(projected[:, self._gates :], step.batch, kv, self._rotary, self._norm)
        mixed = kernels.attention(queries, step.batch, kv, self._scale, self._sinks, gates)
        self._out(kernels, mixed, scale, add_to=residual)


def _rotary(config: Config, dim: int, device: torch.device) -> Rotary:
    kind = config.rope_parameters.get("rope_type", "default")
    turned = int(dim * (config.rope_parameters.get("partial_rotary_factor") or 1))
    if turned % 2 or not 0 < turned <= dim:
        raise StokerError(
            f"The config's partial_rotary_factor turns {turned} of a head's {dim} columns, which cannot be."
        )
    if kind == "default":
        frequencies = 1 / config.rope_parameters["rope_theta"] ** (torch.arange(0, turned, 2).float() / turned)
        magnitude = 1.0
    elif kind in _FIXED_SCALINGS:
        frequencies, magnitude = ROPE_INIT_FUNCTIONS[kind](config)
    else:
        raise StokerError(f"The config asks for {kind!r} RoPE scaling; we have {', '.join(_FIXED_SCALINGS)}.")
    return Rotary(frequencies.to(device), float(magnitude))
