"""The alternatives that tuned tiles are compared with: vLLM's default rule, and torch's grouped matmul."""

from functools import cache

import torch
from torch import Tensor
from torch.nn.functional import grouped_mm, silu

from stoker.kernels.ops import Slots
from stoker.kernels.table_files import from_entry
from stoker.kernels.tables import Choice, Shape
from stoker.tune.workload import Workload

_TOLERANCE = 0.02  # torch rounds to BF16 after every op


def vllm_default(shape: Shape, tokens: int) -> Choice:
    """Returns the tiles that vLLM 0.35 picks for BF16 on NVIDIA when it has no table, to be used in our GEMM."""
    entry = {
        "BLOCK_SIZE_M": 16 << sum(tokens > most for most in (32, 96, 512)),
        "BLOCK_SIZE_N": 64 if tokens <= 64 else 128,
        "BLOCK_SIZE_K": 128 if tokens <= 64 else 64,
        "GROUP_SIZE_M": 16 if tokens > 128 * shape.experts else 1,
        "num_warps": 4 if tokens <= 128 else 8,
        "num_stages": 4 if tokens <= 32 else 3,
    }
    return from_entry(entry, has_tiles=True)


class GroupedMm:
    """Runs the tuner's experts and routes through torch's `grouped_mm`, and first checks that the results agree."""

    def __init__(self, shape: Shape, slots: Slots, workload: Workload) -> None:
        self._gate_up, self._down = _stacked(shape, slots.memory)
        self._workload, self._top_k = workload, shape.top_k
        self._ids = torch.arange(shape.experts, dtype=torch.int32, device=slots.memory.device)
        workload.reset()
        self.run_whole_op()
        if not (error := workload.error()) < _TOLERANCE:
            raise RuntimeError(f"torch's grouped_mm is off by {error}, so it is not doing the same work.")
        _, self._rows, self._ends = self._sorted()

    def run_whole_op(self) -> None:
        """Does all that our op does, from the tokens and their routes to each route's weighted output."""
        order, rows, ends = self._sorted()
        weights = self._workload.routed.weights.flatten()[order, None].bfloat16()
        self._workload.out.flatten(0, 1).index_copy_(0, order, self._multiply(rows, ends) * weights)

    def run_products(self) -> None:
        """Does only the two matmuls and the activation, on inputs that are already sorted by expert."""
        self._multiply(self._rows, self._ends)

    def _sorted(self) -> tuple[Tensor, Tensor, Tensor]:
        routes, order = self._workload.routed.routes.flatten().sort()
        ends = torch.searchsorted(routes, self._ids, right=True, out_int32=True)
        return order, self._workload.routed.x[order // self._top_k], ends

    def _multiply(self, rows: Tensor, ends: Tensor) -> Tensor:
        gate, up = grouped_mm(rows, self._gate_up.mT, offs=ends).chunk(2, dim=1)
        return grouped_mm(silu(gate) * up, self._down.mT, offs=ends)


@cache
def _stacked(shape: Shape, memory: Tensor) -> tuple[Tensor, Tensor]:
    """Returns all experts' gate and up matrices as one tensor, and their down matrices as another."""
    gates, ups, downs = zip(*map(shape.layout.decode, memory.chunk(shape.experts)), strict=True)
    return torch.cat([torch.stack(gates), torch.stack(ups)], 1).bfloat16(), torch.stack(downs).bfloat16()
