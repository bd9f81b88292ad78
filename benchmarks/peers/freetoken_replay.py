"""Patches FreeToken 0.1.2 to replay a trace, and to fill its random weights quickly and at a sane scale.

FreeToken has no options for either, so this is the one benchmark module that replaces another program's internals.
"""

from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from freetoken.core import get_global_ctx
from freetoken.engine import engine
from freetoken.kernel.pinned import alloc_pinned_tensor
from freetoken.layers.moe import OffloadMoELayer
from freetoken.models import weight
from freetoken.models.gpt_oss import moe as oss_moe
from freetoken.models.gpt_oss import weight as oss_weight
from freetoken.moe import bench_profile, host_banks
from torch import Tensor

MAX_BATCH = 8


@triton.jit
def _replay_kernel(
    trace: tl.tensor,
    cursor: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    layer: tl.int32,
    length: tl.int32,
    LAYERS: tl.constexpr,
    K: tl.constexpr,
    DECODE: tl.constexpr,
) -> None:
    row, k = tl.program_id(0), tl.arange(0, K)
    if DECODE:  # noqa: SIM108
        token = tl.load(cursor + row)
    else:
        token = tl.load(cursor) + row
    tl.store(ids + row * K + k, tl.load(trace + ((token % length) * LAYERS + layer) * K + k))
    tl.store(weights + row * K + k, tl.full([K], 1.0 / K, tl.float32))
    if DECODE:
        tl.debug_barrier()
        if layer == LAYERS - 1:
            tl.store(cursor + row, token + 1)


class Replay:
    """Stands in for FreeToken's top-k. It is one launch, so it costs less than what it replaces."""

    def __init__(self, experts: np.ndarray) -> None:
        self._experts = experts
        self._trace: Tensor | None = None  # uploaded at the first call, since FreeToken must be the first to use CUDA

    def route(self, layer: int, tokens: int, is_decode: bool) -> tuple[Tensor, Tensor]:
        """Returns the routes' weights and their expert ids."""
        length, layers, top_k = self._experts.shape
        if self._trace is None:
            self._trace = torch.from_numpy(self._experts.astype(np.int32)).cuda()
            self._cursor = torch.zeros(64, dtype=torch.int32, device="cuda")  # each sequence's index in the trace
        ids = torch.empty(tokens, top_k, dtype=torch.int32, device="cuda")
        weights = torch.empty(tokens, top_k, device="cuda")
        arguments = self._trace, self._cursor, ids, weights, layer, length, layers, top_k, is_decode
        _replay_kernel[(tokens,)](*arguments, num_warps=1)
        return weights, ids

    @torch.inference_mode()
    def seek(self, start: int) -> None:
        """Starts the first sequence at this token of the trace, and spaces the others evenly after it."""
        spacing = len(self._experts) // MAX_BATCH
        self._cursor[:MAX_BATCH].copy_(start + torch.arange(MAX_BATCH, dtype=torch.int32) * spacing)


def patch_freetoken(replay: Replay, fetched_share: float | None) -> None:
    make_dense_weights = engine._make_dummy_weight_state_dict

    def forward(layer: Any, hidden_states: Tensor, router_logits: Tensor | None = None) -> Tensor:
        is_decode = not get_global_ctx().batch.is_prefill
        return layer.routed_forward(hidden_states, *replay.route(layer.layer_id, len(hidden_states), is_decode))

    def small_dense_weights(state: dict[str, Tensor], device: torch.device) -> dict[str, Tensor]:
        state = make_dense_weights(state, device=device)
        for tensor in state.values():
            if tensor.dtype in (torch.bfloat16, torch.float16, torch.float32) and tensor.dim() != 1:
                tensor.mul_(0.02)
        return state

    OffloadMoELayer.forward = oss_moe.GptOssMxfp4OffloadMoELayer.forward = forward
    weight.dummy_nvfp4_expert_sources = _nvfp4_banks
    oss_weight._make_dummy_mxfp4_triton_banks = _mxfp4_banks
    engine._make_dummy_weight_state_dict = small_dense_weights
    bench_profile.load_hybrid_fetch_fraction = lambda *args, **kwargs: fetched_share


def _random_bytes(shape: torch.Size) -> Tensor:
    return torch.randint(0, 256, shape, device="cuda", dtype=torch.uint8)


def _nvfp4_banks(config: Any) -> dict[str, list[Tensor]]:
    def bank(shape: tuple[int, ...], dtype: torch.dtype, value: float | None = None) -> list[Tensor]:
        layers = [alloc_pinned_tensor(config.num_experts, *shape, dtype=dtype) for _ in range(config.num_layers)]
        for layer in layers:
            if value is None:
                layer.copy_(_random_bytes(layer.shape))
            else:
                layer.copy_(torch.full(layer.shape, value, device="cuda").to(dtype))
        return layers

    banks, hidden, width = {}, config.hidden_size, config.moe_intermediate_size
    for name, rows, columns in (("gate_up", 2 * width, hidden), ("down", hidden, width)):
        banks[f"{name}_packed"] = bank((rows, columns // 2), torch.uint8)
        banks[f"{name}_scale"] = bank((rows, columns // 16), torch.float8_e4m3fn, 1.0)
        banks[f"{name}_global"] = bank((rows,), torch.float16, 0.01)
    return banks


def _mxfp4_banks(config: Any, *, dtype: torch.dtype, tp_info: Any = None) -> dict[str, list[Tensor]]:
    banks, host = oss_weight._empty_mxfp4_triton_banks(config, dtype=dtype, tp_info=tp_info)
    for name, layers in banks.items():
        shape = layers[0].shape
        if "blocks" in name:
            source = _random_bytes(shape).cpu()
        else:
            source = torch.full(shape, 120, dtype=torch.uint8) if "scales" in name else torch.randn(shape) * 0.02
        for layer in layers:
            layer.copy_(source)
    host_banks.pin_banks(host)
    return banks
