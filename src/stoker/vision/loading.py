"""Loads a tower's weights into RAM, where they stay even if the tower runs on a GPU."""

from contextlib import suppress

import torch
from torch import Tensor, nn

from stoker.errors import EngineError, StokerError
from stoker.hardware.device import Device
from stoker.hardware.machine import free_host_bytes
from stoker.hardware.memory import host_bytes, partly_pinned_bytes
from stoker.vision.tower import Tower

_CPU_WORKING_BYTES = 2**30  # for the activations of the largest image
_SPARE_PINNED_BYTES = 128 << 20  # of the driver's limit, since steps upload their embeddings through pinned memory


def load_modules(tower: Tower, dtype: torch.dtype, gpu: Device | None) -> nn.ModuleDict:
    """Loads the parameters in `dtype`. The few buffers stay in float32, since Gemma's are large numbers."""
    with torch.device("meta"):
        modules = tower.modules().eval()
    counts = {name: parameter.numel() for name, parameter in modules.named_parameters()}
    nbytes = sum(counts.values()) * dtype.itemsize
    _check_free_ram(nbytes if gpu else nbytes + min(nbytes, _CPU_WORKING_BYTES))
    memory = _pinned_if_possible(nbytes, gpu) if gpu else host_bytes(nbytes)
    places, tensors = dict(zip(counts, memory.view(dtype).split([*counts.values()]), strict=True)), {}
    for name, empty in modules.state_dict().items():
        values = tower.source.read(name, *empty.shape)
        tensors[name] = places[name].view(empty.shape).copy_(values) if name in places else values
    modules.load_state_dict(tensors, assign=True)
    for name, module in list(modules.named_modules()):
        if hasattr(module, "inv_freq"):  # RoPE's frequencies are computed, and not stored
            modules.set_submodule(name, type(module)(module.config))
    return modules


def _check_free_ram(needed: int) -> None:
    if needed > (free := free_host_bytes()):
        raise EngineError(
            f"The vision tower needs {needed / 2**30:.1f} GiB of RAM, and {free / 2**30:.1f} GiB is free. "
            "Close other programs, lower --kv-host-memory, or start with --no-vision."
        )


def _pinned_if_possible(nbytes: int, gpu: Device) -> Tensor:
    """A GPU copies from pinned memory about four times as fast."""
    gpu.make_current()
    with suppress(StokerError):
        return partly_pinned_bytes(nbytes, gpu, [nbytes], _SPARE_PINNED_BYTES)[0]
    return host_bytes(nbytes)
