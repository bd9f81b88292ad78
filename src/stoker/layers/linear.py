"""Dense projections and norms."""

from collections.abc import Mapping

import torch
from torch import Tensor

from stoker.checkpoint.source import MatrixRef
from stoker.checkpoint.weights import Weights
from stoker.formats import Matrix
from stoker.kernels.ops import Kernels


class Linear:
    """One or more projections of the same input, side by side in the output."""

    def __init__(self, matrices: list[Matrix], bias: Tensor | None = None) -> None:
        self._matrices = matrices
        self._bias = bias
        self.rows = sum(matrix.rows for matrix in matrices)

    @classmethod
    def load(cls, weights: Weights, modules: Mapping[str, int], cols: int, bias: bool = False) -> "Linear":
        """`modules` gives each projection's name and rows."""
        matrices = weights.matrices(*(MatrixRef(module, rows, cols) for module, rows in modules.items()))
        biases = [weights.vector(f"{module}.bias", rows) for module, rows in modules.items() if bias]
        return cls(matrices, torch.cat(biases) if bias else None)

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
    def __init__(self, weights: Weights, module: str, size: int, eps: float) -> None:
        self._weight = weights.vector(f"{module}.weight", size)
        self._eps = eps

    def __call__(self, kernels: Kernels, x: Tensor) -> Tensor:
        return kernels.rms_norm(x, self._weight, self._eps)
