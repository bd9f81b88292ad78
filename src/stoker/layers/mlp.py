"""A dense MLP: a whole layer's, or an expert that every token uses."""

from collections.abc import Sequence

from torch import Tensor

from stoker.checkpoint.source import MatrixRef
from stoker.checkpoint.weights import Weights
from stoker.formats import Activation
from stoker.kernels.ops import Kernels
from stoker.layers.linear import Linear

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
        self.activation_bytes = 2 * width
        [self._gate], [self._up] = (weights.matrices(MatrixRef(f"{module}.{n}", width, hidden)) for n in names[:2])
        self._down = Linear.load(weights, {f"{module}.{names[2]}": hidden}, width)
        self._activation = activation

    def __call__(
        self, kernels: Kernels, x: Tensor, add_to: Tensor | None, scale: float = 1.0, logits: Tensor | None = None
    ) -> Tensor:
        """The sigmoid of each token's logit weighs it."""
        gated = kernels.gated(x, self._gate, self._up, logits, self._activation)
        return self._down(kernels, gated, scale, add_to=add_to)
