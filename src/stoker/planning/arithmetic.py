"""How much arithmetic a token takes in a model, for the estimates of speed."""

import statistics
from dataclasses import dataclass

from stoker.checkpoint.weights import Weights
from stoker.layers.decoder import Decoder
from stoker.state.layout import KvSpec, StateLayout

_SELECTED_TOKENS = 2048  # what sparse attention reads: the best 512 entries of 4 tokens each


@dataclass(frozen=True)
class Arithmetic:
    """The counts for one rank's share of a model."""

    layers: int  # with experts or without
    dense_weights: int  # that every token of a prompt is multiplied by
    expert_weights: int  # of one expert
    query_heads: float
    has_grid_experts: bool  # their codes index a codebook's rows, as in IQ3_S, which the CPU decodes slowly

    @classmethod
    def of(cls, model: Decoder, weights: Weights) -> "Arithmetic":
        layout = statistics.mode([layer.layout for layer in weights.expert_layers] or [None])
        return cls(
            layers=model.num_layers,
            dense_weights=sum(matrix.rows * matrix.cols for matrix in weights.layer_matrices),
            expert_weights=3 * layout.hidden * layout.width if layout else 0,
            query_heads=model.query_heads / weights.shard.ranks,
            has_grid_experts=layout is not None and layout.gate.codes.cols > 1,
        )

    def attention_flops(self, state: StateLayout, position: float) -> float:
        """The operations with which the token at `position` attends, in all layers."""
        specs = [spec for spec in state.specs if isinstance(spec, KvSpec)]
        if any(spec.tokens_per_entry > 1 for spec in specs):
            position = min(position, _SELECTED_TOKENS)
        entries = (min(position, spec.window or position) / spec.tokens_per_entry for spec in specs)
        return 4 * self.query_heads * sum(count * spec.dim for count, spec in zip(entries, specs, strict=True))
