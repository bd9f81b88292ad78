"""The pre-norm decoder that families fill with their blocks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

from torch import Tensor

from stoker.checkpoint.config import Config
from stoker.checkpoint.source import MatrixRef
from stoker.checkpoint.weights import Weights
from stoker.errors import StokerError
from stoker.kernels.ops import Kernels
from stoker.layers.linear import Linear, RmsNorm
from stoker.layers.moe import Moe
from stoker.layers.step import Step
from stoker.state.profile import Profile, StateSpec


@dataclass(frozen=True)
class Scales:
    embedding: float = 1.0
    residual: float = 1.0  # of what each block adds
    logits: float = 1.0


class Mixer(Protocol):
    """The block through which a token sees those before it."""

    @property
    def state_spec(self) -> StateSpec: ...

    @property
    def activation_bytes(self) -> int: ...

    def __call__(self, step: Step, x: Tensor, state: Any, residual: Tensor, scale: float, /) -> None:
        """Adds scale * its output to `residual`. `state` is the pool's answer to `state_spec`."""


@dataclass(frozen=True)
class _Layer:
    mixer_norm: RmsNorm
    mixer: Mixer
    moe_norm: RmsNorm
    moe: Moe

    def guess(self, step: Step, residual: Tensor) -> Tensor:
        return self.moe.guess(step, self.moe_norm(step.kernels, residual))


def require(config: Config, **expected: object) -> None:
    """Refuses a variant of a family that its file does not build. A missing or empty setting counts as None."""
    for key, value in expected.items():
        if (getattr(config, key, None) or None) != value:
            raise StokerError(f"The config sets {key} to {getattr(config, key)!r}; we can run only {value!r} there.")


def layer_kinds(config: Config, *known: str) -> list[str]:
    kinds = list(config.layer_types)
    if len(kinds) != config.num_hidden_layers or set(kinds) - set(known):
        raise StokerError(
            f"The config's layer_types must be {' or '.join(known)} for each of its {config.num_hidden_layers} layers."
        )
    return kinds


class Decoder:
    def __init__(
        self,
        weights: Weights,
        config: Config,
        blocks: Callable[[str, int], tuple[Mixer, Moe]],
        scales: Scales = Scales(),
        *,
        root: str = "model",  # the module that holds all but the head
        norm_offset: float = 0,  # added to the norms' weights
    ) -> None:
        """`blocks` builds a layer's blocks from the layer's module name and index."""
        require(config, hidden_act="silu")
        self.vocab_size: int = config.vocab_size
        self.hidden_size: int = config.hidden_size
        self.max_positions: int = config.max_position_embeddings
        self._scales = scales

        def norm(module: str) -> RmsNorm:
            return RmsNorm(weights, module, self.hidden_size, config.rms_norm_eps, norm_offset)

        embedding = MatrixRef(f"{root}.embed_tokens", self.vocab_size, self.hidden_size, "embedding")
        self._embedding = weights.matrices(embedding)[0] if config.tie_word_embeddings else weights.table(embedding)
        self._layers = []
        alike: dict[object, list[int]] = {}
        for index in range(config.num_hidden_layers):
            module, first_shape = f"{root}.layers.{index}", len(weights.shapes)
            mixer, moe = blocks(module, index)
            alike.setdefault((mixer.state_spec, *weights.shapes[first_shape:]), []).append(index)
            self._layers.append(
                _Layer(norm(f"{module}.input_layernorm"), mixer, norm(f"{module}.post_attention_layernorm"), moe)
            )
        # These reach every kernel. The last of a kind is there because late layers may be unpinned.
        self.sample_layers = sorted({kind[end] for kind in alike.values() for end in (0, -1)})
        self._norm = norm(f"{root}.norm")
        self._head = (
            Linear([self._embedding])
            if config.tie_word_embeddings
            else Linear.load(weights, {"lm_head": self.vocab_size}, self.hidden_size)
        )

    @property
    def profile(self) -> Profile:
        return Profile(tuple(layer.mixer.state_spec for layer in self._layers))

    @property
    def activation_bytes(self) -> int:
        """Device memory that a step needs for each of its tokens."""
        blocks = (max(layer.mixer.activation_bytes, layer.moe.activation_bytes) for layer in self._layers)
        return 8 * self.hidden_size + max(blocks)

    def forward(self, step: Step, layers: Sequence[int] | None = None) -> Tensor:
        """The residual stream after the last layer, [T, H]. Warm-up runs only some `layers`."""
        kernels, scale = step.kernels, self._scales.residual
        residual = kernels.embed(self._embedding, step.batch.ids, step.sampled, self._scales.embedding)
        for index in layers or range(len(self._layers)):
            layer, state = self._layers[index], step.state[index]
            layer.mixer(step, layer.mixer_norm(kernels, residual), state, residual, scale)
            can_guess = index + 1 < len(self._layers) and step.trace is None  # no router foresees a replay
            guess = partial(self._layers[index + 1].guess, step, residual) if can_guess else None
            layer.moe(step, layer.moe_norm(kernels, residual), residual, scale, guess)
        return residual

    def logits(self, kernels: Kernels, residual: Tensor) -> Tensor:
        return self._head(kernels, self._norm(kernels, residual), self._scales.logits)
