"""What tuning.py compares tuned tiles with."""

from functools import cache

import torch
from torch import Tensor

from stoker.kernels.ops import Slots
from stoker.kernels.table_files import from_entry
from stoker.kernels.tables import Choice, Shape
from stoker.tune.workload import Workload

_TOLERANCE = 0.02  # torch rounds to BF16 after every op


def vllm_default(shape: Shape, tokens: int) -> Choice:
    """The tiles that vLLM 0.35 picks for BF16 on NVIDIA without a table, for our GEMM."""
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
    """The same experts and routes through `torch._grouped_mm`."""

    def __init__(self, shape: Shape, slots: Slots, problem: Workload) -> None:
        self._gate_up, self._down = _stacked(shape, slots.memory)
        self._problem, self._top_k = problem, shape.top_k
        self._ids = torch.arange(shape.experts, dtype=torch.int32, device=slots.memory.device)
        problem.reset()
        self.whole()
        if not (error := problem.error()) < _TOLERANCE:
            raise RuntimeError(f"torch._grouped_mm is off by {error}, so it is not doing the same work.")
        _, self._rows, self._ends = self._sorted()

    def whole(self) -> None:
        """All that our op does: from tokens and routes to each route's weighted row."""
        order, rows, ends = self._sorted()
        weights = self._problem.routed.weights.flatten()[order, None].bfloat16()
        self._problem.out.flatten(0, 1).index_copy_(0, order, self._multiply(rows, ends) * weights)

    def products(self) -> None:
        """Only the two products and the activation."""
        self._multiply(self._rows, self._ends)

    def _sorted(self) -> tuple[Tensor, Tensor, Tensor]:
        routes, order = self._problem.routed.routes.flatten().sort()
        ends = torch.searchsorted(routes, self._ids, right=True, out_int32=True)
        return order, self._problem.routed.x[order // self._top_k], ends

    def _multiply(self, rows: Tensor, ends: Tensor) -> Tensor:
        gate, up = torch._grouped_mm(rows, self._gate_up.mT, ends).chunk(2, dim=1)
        return torch._grouped_mm(torch.nn.functional.silu(gate) * up, self._down.mT, ends)


@cache
def _stacked(shape: Shape, memory: Tensor) -> tuple[Tensor, Tensor]:
    experts = [[each.bfloat16() for each in shape.layout.decode(record)] for record in memory.chunk(shape.experts)]
    return torch.stack([torch.cat(each[:2]) for each in experts]), torch.stack([each[2] for each in experts])
