"""A decoder-only model: the embedding, the layers that a family builds, and the LM head."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, Any, Protocol

from torch import Tensor

from stoker.checkpoint.config import Config
from stoker.checkpoint.source import MatrixRef
from stoker.checkpoint.weights import Weights
from stoker.errors import StokerError
from stoker.kernels.interface import Kernels
from stoker.layers.forward_context import ForwardContext
from stoker.layers.linear import Linear, with_rows, zeros
from stoker.layers.ngram_table import NgramTable
from stoker.layers.ranks import Ranks
from stoker.state.layout import StateLayout, StateSpec

if TYPE_CHECKING:
    from stoker.layers.mtp import MtpHead


@dataclass(frozen=True)
class Scales:
    embedding: float = 1.0
    residual: float = 1.0  # scales what each block adds to the residual stream
    logits: float = 1.0
    logit_cap: float | None = None  # soft-caps the logits with a tanh


class Block(Protocol):
    @property
    def state_specs(self) -> Sequence[StateSpec]:
        """The state that the block keeps between steps. It is called with one tensor or `KvPages` for each spec."""

    @property
    def activation_bytes(self) -> int:
        """The device memory that the block needs for each token of a step."""


class Mixer(Block, Protocol):
    """The block through which a token sees the tokens before it: attention or a recurrence."""

    def __call__(
        self, ctx: ForwardContext, x: Tensor, state: Sequence[Any], add_to: Tensor | None, scale: float, /
    ) -> Tensor:
        """Returns scale * the block's output, or adds that to `add_to`."""


class Layer(Block, Protocol):
    def __call__(self, ctx: ForwardContext, residual: Tensor, state: Sequence[Any], next_layer: Any, /) -> Tensor:
        """Returns the new residual stream. `next_layer` is given if its experts should be prefetched."""


def require(config: Config, **expected: object) -> None:
    """Refuses a variant of a family that Stoker cannot build. A missing or empty setting counts as None."""
    for key, value in expected.items():
        if (getattr(config, key, None) or None) != value:
            raise StokerError(f"The config sets {key} to {getattr(config, key)!r}; we can run only {value!r} there.")


def layer_kinds(config: Config, *known: str, key: str = "layer_types") -> list[str]:
    kinds = list(getattr(config, key))
    if len(kinds) != config.num_hidden_layers or set(kinds) - set(known):
        raise StokerError(
            f"The config's {key} must be {' or '.join(known)} for each of its {config.num_hidden_layers} layers."
        )
    return kinds


class Decoder:
    def __init__(
        self,
        weights: Weights,
        config: Config,
        layer: Callable[[str, int], Layer],
        finish: Callable[[Kernels, Tensor], Tensor],
        scales: Scales = Scales(),
        *,
        root: str = "model",  # the module that holds everything but the LM head
        streams: int = 1,  # residual streams of hyper-connections, each of which starts as the embedding
    ) -> None:
        """`layer` builds a layer from its module's name and its index. `finish` computes the LM head's input."""
        self.vocab_size: int = config.vocab_size
        self.hidden_size: int = config.hidden_size
        self.num_layers: int = config.num_hidden_layers
        self.query_heads: int = config.num_attention_heads
        self.residual_size = streams * self.hidden_size
        self.max_positions: int = config.max_position_embeddings
        self.ngram_tables: list[NgramTable] = []
        self.mtp: MtpHead | None = None  # `forward` does not run it
        self.finish, self._scales = finish, scales

        self._shard, self._vocab_shard = weights.shard, weights.shard.even_span(self.vocab_size, "a vocabulary")
        embedding = with_rows(
            MatrixRef(f"{root}.embed_tokens", self.vocab_size, self.hidden_size, "embedding"), self._vocab_shard
        )
        self._embedding = weights.matrices(embedding)[0] if config.tie_word_embeddings else weights.table(embedding)
        self._layers = []
        layers_by_kind: dict[object, list[int]] = {}
        for index in range(config.num_hidden_layers):
            first_shape = len(weights.shapes)
            self._layers.append(layer(f"{root}.layers.{index}", index))
            layers_by_kind.setdefault((*self._layers[-1].state_specs, *weights.shapes[first_shape:]), []).append(index)
        # Warm-up runs only these layers, which between them launch every kernel. The last layer of each kind is
        # included because late layers' experts may be in unpinned memory.
        self.sample_layers = sorted({kind[end] for kind in layers_by_kind.values() for end in (0, -1)})
        self._states = [slice(*ends) for ends in pairwise([0, *accumulate(len(x.state_specs) for x in self._layers)])]
        self._head = (
            Linear([self._embedding])
            if config.tie_word_embeddings
            else Linear.load(
                weights, {"lm_head": self.vocab_size}, self.hidden_size, row_orders={"lm_head": self._vocab_shard}
            )
        )

    def with_mtp(self, head: "MtpHead") -> "Decoder":
        """Returns a model with the same layers and this head."""
        model = copy.copy(self)
        model.mtp = head
        return model

    @property
    def lm_head_bytes(self) -> int:
        return sum(matrix.format.nbytes(matrix.rows, matrix.cols) for matrix in self._head.matrices)

    @property
    def state_layout(self) -> StateLayout:
        of_head = self.mtp.state_specs if self.mtp else ()
        return StateLayout((*(spec for layer in self._layers for spec in layer.state_specs), *of_head), len(of_head))

    @property
    def activation_bytes(self) -> int:
        """The device memory that a step needs for each of its tokens."""
        around = 4 * (self.residual_size + self.hidden_size) + 6 * self.hidden_size * (self._shard.ranks > 1)
        return around + max(block.activation_bytes for block in (*self._layers, self.mtp) if block)

    def forward(self, ctx: ForwardContext, layers: Sequence[int] | None = None) -> Tensor:
        """Returns the residual stream after the last layer, [T, residual_size]. Warm-up runs only some `layers`."""
        residual = self._first_residual(ctx)
        for index in layers or range(len(self._layers)):
            next_layer = self._layers[index + 1] if index + 1 < len(self._layers) else None
            residual = self._layers[index](ctx, residual, ctx.state[self._states[index]], next_layer)
        return residual

    def logits(self, ranks: Ranks, residual: Tensor) -> Tensor:
        return self.lm_head(ranks, self.finish(ranks.kernels, residual))

    def lm_head(self, ranks: Ranks, x: Tensor) -> Tensor:
        kernels, cap = ranks.kernels, self._scales.logit_cap
        scale = self._scales.logits / (cap or 1)
        if ranks.is_alone:
            logits = self._head(kernels, x, scale)
        else:
            own = zeros(kernels, x[:, :1].expand(-1, self._shard.longest(self.vocab_size)))
            self._head(kernels, x, scale, add_to=own)
            logits = ranks.side_by_side(own)[:, : self.vocab_size]
        if cap:
            kernels.in_torch(lambda: logits.tanh_().mul_(cap))
        return logits

    def embed(self, ctx: ForwardContext) -> Tensor:
        table = self._embedding, self._vocab_shard, self.vocab_size
        rows = ctx.ranks.embed(*table, ctx.batch.ids, self._scales.embedding)
        if ctx.images:
            ctx.images.place(rows)
        return rows

    def _first_residual(self, ctx: ForwardContext) -> Tensor:
        rows = self.embed(ctx)
        if self.residual_size == self.hidden_size:
            return rows
        streams = rows.new_empty(len(rows), self.residual_size // self.hidden_size, self.hidden_size)
        ctx.kernels.in_torch(lambda: streams.copy_(rows[:, None]))
        return streams.flatten(1)
