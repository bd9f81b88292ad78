"""Dense projections and norms."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from stoker.checkpoint.source import MatrixRef
from stoker.checkpoint.weights import Weights
from stoker.formats import Matrix
from stoker.kernels.lines.ops import Turn
from stoker.kernels.ops import Kernels
from stoker.layers.step import Step


def ungrouped(groups: int, widths: Sequence[int]) -> tuple[int, ...]:
    """The row order that makes parts of these widths whole, where each of `groups` holds its share of every part."""
    shares = torch.arange(sum(widths)).view(groups, -1).split([width // groups for width in widths], dim=1)
    return tuple(row for share in shares for row in share.flatten().tolist())


class Linear:
    """One or more projections of the same input, side by side in the output."""

    def __init__(self, matrices: list[Matrix], bias: Tensor | None = None) -> None:
        self._matrices = matrices
        self._bias = bias
        self.rows = sum(matrix.rows for matrix in matrices)

    @classmethod
    def load(
        cls,
        weights: Weights,
        modules: Mapping[str, int] | Sequence[tuple[str, int]],
        cols: int,
        bias: bool = False,
        row_orders: Mapping[str, tuple[int, ...]] | None = None,
        role: str = "linear",
    ) -> "Linear":
        """`modules` gives each projection's name and rows, and `row_orders` a `MatrixRef.row_order` for some."""
        pairs = modules.items() if isinstance(modules, Mapping) else modules
        refs = [MatrixRef(name, rows, cols, role, row_order=(row_orders or {}).get(name)) for name, rows in pairs]
        matrices = weights.matrices(*refs)
        if not bias:
            return cls(matrices)
        biases = [
            weights.vector(f"{ref.module}.bias", ref.rows)[list(ref.row_order or range(ref.rows))] for ref in refs
        ]
        return cls(matrices, torch.cat(biases))

    def __call__(self, kernels: Kernels, x: Tensor, scale: float = 1.0, *, add_to: Tensor | None = None) -> Tensor:
        out = x.new_empty(len(x), self.rows, dtype=torch.float32) if add_to is None else add_to
        first = 0
        for matrix in self._matrices:
            part = slice(first, first + matrix.rows)
            bias = None if self._bias is None else self._bias[part]
            kernels.linear(x, matrix, out[:, part], bias, scale, add_to is not None)
            first = part.stop
        return out


class RmsNorm:
    def __init__(self, weights: Weights, module: str, size: int, eps: float, offset: float = 0) -> None:
        self._weight = weights.vector(f"{module}.weight", size) + offset
        self._eps = eps

    def __call__(self, kernels: Kernels, x: Tensor) -> Tensor:
        return kernels.rms_norm(x, self._weight, self._eps)

    def in_place(self, kernels: Kernels, x: Tensor, plus: Tensor | None = None, scale: float = 1.0) -> Tensor:
        kernels.add_normed(x, self._weight, self._eps, plus, scale)
        return x


def zeros(kernels: Kernels, like: Tensor) -> Tensor:
    """In float32, and again at each replay of a graph."""
    out = torch.empty_like(like, dtype=torch.float32)
    kernels.in_torch(out.zero_)
    return out


def turned(step: Step, heads: Tensor, how: Turn, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    out = heads.new_empty(heads.shape, dtype=dtype)
    step.kernels.lines.turn(heads, step.batch, how, out)
    return out


def stacked_product(kernels: Kernels, x: Tensor, stack: Matrix) -> Tensor:
    """The members' outputs side by side, in BF16."""
    out = x.new_empty(len(x), stack.count, stack.rows)
    kernels.stacked_linear(x, stack, out)
    return out.flatten(1)
