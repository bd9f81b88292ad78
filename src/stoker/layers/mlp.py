"""A dense MLP, which serves as a dense layer's feed-forward block or as a shared expert."""

from collections.abc import Sequence

from torch import Tensor

from stoker.checkpoint.source import MatrixRef
from stoker.checkpoint.weights import Weights
from stoker.formats import Activation
from stoker.formats.record import ROW_MULTIPLE
from stoker.kernels.interface import Kernels
from stoker.layers.linear import Linear, with_rows

PROJECTIONS = "gate_proj", "up_proj", "down_proj"


class Mlp:
    def __init__(
        self,
        weights: Weights,
        module: str,
        hidden: int,
        width: int,
        activation: Activation = Activation(),
        names: Sequence[str] = PROJECTIONS,
    ) -> None:
        *wide, down = (f"{module}.{name}" for name in names)
        block = weights.source.format_of(MatrixRef(down, hidden, width)).col_multiple
        unit = block if block > ROW_MULTIPLE and width >= block * weights.shard.ranks else ROW_MULTIPLE
        own = weights.shard.span(width, unit, "an MLP's width")
        self.activation_bytes = 2 * len(own)
        [self._gate], [self._up] = (weights.matrices(with_rows(MatrixRef(name, width, hidden), own)) for name in wide)
        self._down = Linear.of_columns(weights, down, hidden, width, own)
        self._activation = activation

    def __call__(
        self, kernels: Kernels, x: Tensor, add_to: Tensor | None, scale: float = 1.0, logits: Tensor | None = None
    ) -> Tensor:
        """If `logits` are given, each token's output is scaled by the sigmoid of its logit."""
        gated = kernels.gated(x, self._gate, self._up, logits, self._activation)
        return self._down(kernels, gated, scale, add_to=add_to)
