"""The pre-norm decoder that families fill with their blocks."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from stoker.checkpoint.config import Config
from stoker.checkpoint.source import MatrixRef
from stoker.checkpoint.weights import Weights
from stoker.errors import StokerError
from stoker.kernels.ops import Kernels
from stoker.layers.attention import Attention
from stoker.layers.linear import Linear, RmsNorm
from stoker.layers.moe import Moe
from stoker.layers.step import Step
from stoker.state.pool import KvSpec


@dataclass(frozen=True)
class Scales:
    embedding: float = 1.0
    residual: float = 1.0  # of what each block adds
    logits: float = 1.0


@dataclass(frozen=True)
class _Layer:
    attention_norm: RmsNorm
    attention: Attention
    moe_norm: RmsNorm
    moe: Moe


def require(config: Config, **expected: object) -> None:
    """Refuses a variant of a family that its file does not build. A missing or empty setting counts as None."""
    for key, value in expected.items():
        if (getattr(config, key, None) or None) != value:
            raise StokerError(f"The config sets {key} to {getattr(config, key)!r}; we can run only {value!r} there.")


class Decoder:
    def __init__(
        self,
        weights: Weights,
        config: Config,
        blocks: Callable[[str], tuple[Attention, Moe]],
        scales: Scales = Scales(),
    ) -> None:
        """`blocks` builds a layer's blocks from the layer's module name."""
        require(config, hidden_act="silu", sliding_window=None)
        self.vocab_size: int = config.vocab_size
        self.hidden_size: int = config.hidden_size
        self.max_positions: int = config.max_position_embeddings
        self._scales = scales

        def norm(module: str) -> RmsNorm:
            return RmsNorm(weights, module, self.hidden_size, config.rms_norm_eps)

        [self._embedding] = weights.matrices(
            MatrixRef("model.embed_tokens", self.vocab_size, self.hidden_size, "embedding")
        )
        self._layers = []
        for module in (f"model.layers.{index}" for index in range(config.num_hidden_layers)):
            attention, moe = blocks(module)
            self._layers.append(
                _Layer(norm(f"{module}.input_layernorm"), attention, norm(f"{module}.post_attention_layernorm"), moe)
            )
        self._norm = norm("model.norm")
        self._head = (
            Linear([self._embedding])
            if config.tie_word_embeddings
            else Linear.load(weights, {"lm_head": self.vocab_size}, self.hidden_size)
        )

    def state_specs(self) -> list[KvSpec]:
        return [layer.attention.state_spec for layer in self._layers]

    @property
    def activation_bytes(self) -> int:
        """Device memory that a step needs for each of its tokens."""
        return 8 * self.hidden_size + max(
            layer.attention.activation_bytes + layer.moe.activation_bytes for layer in self._layers
        )

    def forward(self, step: Step) -> Tensor:
        """The residual stream after the last layer, [T, H]."""
        kernels, scale = step.kernels, self._scales.residual
        residual = kernels.embed(self._embedding, step.batch.ids, step.sampled, self._scales.embedding)
        for layer, kv in zip(self._layers, step.kv, strict=True):
            layer.attention(step, layer.attention_norm(kernels, residual), kv, residual, scale)
            layer.moe(step, layer.moe_norm(kernels, residual), residual, scale)
        return residual

    def logits(self, kernels: Kernels, residual: Tensor) -> Tensor:
        return self._head(kernels, self._norm(kernels, residual), self._scales.logits)
