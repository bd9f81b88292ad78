"""How much of the GPU's and the host's memory a plan may use, and what it puts there."""

from collections.abc import Mapping
from dataclasses import dataclass

from stoker.hardware.machine import Gpu, Machine
from stoker.options import Options

CONTEXT_BYTES = 600 << 20  # the CUDA context, which --gpu-memory includes and the driver's free memory does not
DRIVER_BYTES = CONTEXT_BYTES + (256 << 20)  # the context and compiled kernels
GRAPH_LAYER_BYTES = 192 << 10  # what the driver keeps for each layer of a CUDA graph, as measured on an H200
COLLECTIVE_BYTES = 512 << 20  # NCCL's kernels and buffers; assumed, not measured


@dataclass(frozen=True)
class Budget:
    name: str
    limit_bytes: int
    parts: Mapping[str, int]  # bytes for each use, under the name that users see

    @property
    def used_bytes(self) -> int:
        return sum(self.parts.values())

    @property
    def spare_bytes(self) -> int:
        return self.limit_bytes - self.used_bytes

    @property
    def fits(self) -> bool:
        return self.spare_bytes >= 0


def gpu_budget(options: Options, gpu: Gpu, parts: Mapping[str, int]) -> Budget:
    if options.gpu_memory is None:
        return Budget("GPU", int(gpu.free_bytes * options.memory_ratio) + CONTEXT_BYTES, parts)
    return Budget("GPU", min(gpu.free_bytes + CONTEXT_BYTES, int(options.gpu_memory)), parts)


def host_budget(options: Options, machine: Machine, parts: Mapping[str, int]) -> Budget:
    """Returns one rank's budget. Ranks get equal shares of the host's memory."""
    return Budget(
        "Host", min(machine.host_bytes, int(options.host_memory or machine.host_bytes)) // options.tp_size, parts
    )


def gib(nbytes: int) -> str:
    return f"{nbytes / 2**30:.2f} GiB"
