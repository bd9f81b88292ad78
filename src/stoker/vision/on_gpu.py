"""Runs a tower on a GPU in little memory. A module's weights are copied there for its call, and freed after it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from stoker.hardware.device import Device
from stoker.vision.tower import Inputs, Tower

# This leaves out cuDNN, which would build a new kernel for each size of image, and whose libraries stay on the card.
_ATTENTION_BACKENDS = [
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.OVERRIDEABLE,
    SDPBackend.MATH,
]
_UNFUSED_QUERIES = 64


def stream_weights(modules: nn.Module, gpu: Device) -> None:
    """Makes each module use copies of its own tensors on `gpu`. An instance's attribute hides a parameter or buffer."""

    def upload(module: nn.Module, _: object) -> None:
        for name, tensor in _own_tensors(module).items():
            vars(module)[name] = tensor.to(gpu.torch, non_blocking=True, copy=True)

    def free(module: nn.Module, *_: object) -> None:
        for name in _own_tensors(module):
            vars(module).pop(name, None)

    for module in filter(_own_tensors, modules.modules()):
        module.register_forward_pre_hook(upload)
        module.register_forward_hook(free, always_call=True)


def embed_on_gpu(tower: Tower, modules: nn.ModuleDict, inputs: Inputs, gpu: Device) -> Tensor:
    """Returns what `Tower.embed` does, on `gpu`. The modules must have been through `stream_weights`."""
    with sdpa_kernel(_ATTENTION_BACKENDS), _FrugalOps():
        return tower.embed(modules, {name: tensor.to(gpu.torch) for name, tensor in inputs.items()})


def _own_tensors(module: nn.Module) -> dict[str, Tensor]:
    return dict([*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)])


class _FrugalOps(TorchFunctionMode):
    """Replaces the two ops of transformers' towers that could take far too much time or memory."""

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if func is functional.scaled_dot_product_attention:
            func = _attend
        elif func is functional.conv2d or func is functional.conv3d:
            func = _embed_patches
        return func(*args, **kwargs or {})


def _attend(queries: Tensor, keys: Tensor, values: Tensor, **settings: Any) -> Tensor:
    """Without a fused kernel, as on some AMD cards, torch holds every score at once: 4 GB for a 1080p screenshot."""
    if _has_fused_kernel(queries, keys, values, **settings):
        return functional.scaled_dot_product_attention(queries, keys, values, **settings)
    assert settings.get("attn_mask") is None and not settings.get("is_causal")
    out = queries.new_empty(*queries.shape[:-1], values.shape[-1])  # small parts would each take memory beyond the loan
    for part, to in zip(queries.split(_UNFUSED_QUERIES, -2), out.split(_UNFUSED_QUERIES, -2), strict=True):
        to.copy_(functional.scaled_dot_product_attention(part, keys, values, **settings))
    return out


def _has_fused_kernel(queries: Tensor, keys: Tensor, values: Tensor, **settings: Any) -> bool:
    return torch._fused_sdp_choice(queries, keys, values, **settings) != SDPBackend.MATH.value


def _embed_patches(pixels: Tensor, weight: Tensor, bias: Tensor | None, stride: Sequence[int], *_: object) -> Tensor:
    """A convolution whose windows do not overlap is a matmul, which needs no cuDNN. Its Conv3d can take seconds."""
    assert tuple(stride) == weight.shape[2:]
    for axis, size in enumerate(stride, 2):
        pixels = pixels.unfold(axis, size, size)
    patches = pixels.movedim(1, 1 + len(stride)).flatten(1 + len(stride))  # [batch, *grid, channels * window]
    return functional.linear(patches.to(weight.dtype), weight.flatten(1), bias).movedim(-1, 1)
