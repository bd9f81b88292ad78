"""Dense projections and norms."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from stoker.checkpoint.shard import is_whole
from stoker.checkpoint.source import MatrixRef
from stoker.checkpoint.weights import Weights
from stoker.formats import Matrix
from stoker.kernels.interface import Kernels
from stoker.kernels.latent.ops import NormRope
from stoker.layers.forward_context import ForwardContext


def ungrouped(groups: int, widths: Sequence[int]) -> tuple[int, ...]:
    """Returns the row order that makes each part contiguous, where each of `groups` stores its share of every part."""
    shares = torch.arange(sum(widths)).view(groups, -1).split([width // groups for width in widths], dim=1)
    return tuple(row for share in shares for row in share.flatten().tolist())


class Linear:
    """One or more projections of the same input, side by side in the output."""

    def __init__(self, matrices: list[Matrix], bias: Tensor | None = None, input_cols: Tensor | None = None) -> None:
        """If the input is narrower than the matrices, `input_cols` says which of their columns it fills."""
        self.matrices = matrices
        self._bias, self._input_cols = bias, input_cols
        self.rows = sum(matrix.rows for matrix in matrices)

    @classmethod
    def load(
        cls,
        weights: Weights,
        modules: Mapping[str, int] | Sequence[tuple[str, int]],
        cols: int,
        bias: bool = False,
        row_orders: Mapping[str, Sequence[int]] | None = None,
        role: str = "linear",
    ) -> "Linear":
        """`modules` gives each projection's name and rows, and `row_orders` a `MatrixRef.row_order` for some."""
        pairs = modules.items() if isinstance(modules, Mapping) else modules
        refs = [with_rows(MatrixRef(name, rows, cols, role), (row_orders or {}).get(name)) for name, rows in pairs]
        matrices = weights.matrices(*refs)
        if not bias:
            return cls(matrices)
        biases = [
            weights.vector(f"{ref.module}.bias", ref.rows)[list(ref.row_order or range(ref.rows))] for ref in refs
        ]
        return cls(matrices, torch.cat(biases))

    @classmethod
    def of_columns(
        cls, weights: Weights, module: str, rows: int, cols: int, own: Sequence[int], bias: bool = False
    ) -> "Linear":
        """Loads a row-parallel projection, of which this rank has the input columns `own`. The ranks' outputs add up.

        Where `own` would cut a quantisation block, the whole block is kept, and its other inputs are zeros.
        """
        ref = MatrixRef(module, rows, cols)
        kept = own if len(own) == cols else weights.source.format_of(ref).covering_cols(own, cols)
        matrices = weights.matrices(ref if len(kept) == cols else replace(ref, col_order=kept))
        biases = weights.vector(f"{module}.bias", rows) * (weights.shard.rank == 0) if bias else None
        if len(kept) == len(own):
            return cls(matrices, biases)
        return cls(matrices, biases, torch.searchsorted(torch.tensor(kept), torch.tensor(own)).to(weights.device.torch))

    def beside(self, other: "Linear") -> "Linear":
        """Returns a projection whose output is this one's and then the other's. Both have a bias, or neither has."""
        biases = [bias for bias in (self._bias, other._bias) if bias is not None]
        return Linear(self.matrices + other.matrices, torch.cat(biases) if biases else None)

    def __call__(self, kernels: Kernels, x: Tensor, scale: float = 1.0, *, add_to: Tensor | None = None) -> Tensor:
        out = x.new_empty(len(x), self.rows, dtype=torch.float32) if add_to is None else add_to
        return self.write(kernels, x, out, scale, accumulate=add_to is not None)

    def write(self, kernels: Kernels, x: Tensor, out: Tensor, scale: float = 1.0, accumulate: bool = False) -> Tensor:
        """Writes or adds the output to `out`, which may be some columns of a wider tensor."""
        if self._input_cols is not None:
            x = _widened(kernels, x, self._input_cols, self.matrices[0].cols)
        first = 0
        for matrix in self.matrices:
            part = slice(first, first + matrix.rows)
            bias = None if self._bias is None else self._bias[part]
            kernels.linear(x, matrix, out[:, part], bias, scale, accumulate)
            first = part.stop
        return out


def with_rows(ref: MatrixRef, rows: Sequence[int] | None) -> MatrixRef:
    return ref if is_whole(rows, ref.rows) else replace(ref, row_order=rows)


def _widened(kernels: Kernels, x: Tensor, input_cols: Tensor, cols: int) -> Tensor:
    wide = x.new_empty(len(x), cols)
    kernels.in_torch(lambda: wide.zero_().index_copy_(1, input_cols, x))
    return wide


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
    """Returns float32 zeros, which each replay of a graph zeroes again."""
    out = like.new_empty(like.shape, dtype=torch.float32)
    kernels.in_torch(out.zero_)
    return out


def norm_rope(ctx: ForwardContext, heads: Tensor, transform: NormRope, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    out = heads.new_empty(heads.shape, dtype=dtype)
    ctx.kernels.latent.norm_rope(heads, ctx.batch, transform, out)
    return out


def stacked_product(kernels: Kernels, x: Tensor, stack: Matrix) -> Tensor:
    """Returns the outputs of the stack's matrices side by side, in BF16."""
    out = x.new_empty(len(x), stack.count, stack.rows)
    kernels.stacked_linear(x, stack, out)
    return out.flatten(1)
