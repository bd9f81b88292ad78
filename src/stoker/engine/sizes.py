"""All that planning needs to know of a model."""

from dataclasses import dataclass

from stoker.checkpoint.weights import Weights
from stoker.engine.runner import SCORED_ROWS
from stoker.layers.decoder import Decoder
from stoker.state.profile import Profile

_LOGIT_COPIES = 8  # that sampling or scoring holds at once


@dataclass(frozen=True)
class ModelSizes:
    dense_bytes: int
    expert_bytes: int  # of them all
    slot_bytes: int  # of the largest
    state: Profile
    activation_bytes: int  # per token of a step
    layers: int  # that have experts
    experts_per_layer: int
    top_k: int
    hidden_size: int
    vocab_size: int
    max_positions: int

    @classmethod
    def of(cls, model: Decoder, weights: Weights) -> "ModelSizes":
        layers = weights.expert_layers
        return cls(
            dense_bytes=weights.dense_bytes,
            expert_bytes=weights.expert_bytes,
            slot_bytes=max(layer.layout.record_bytes for layer in layers),
            state=model.profile,
            activation_bytes=model.activation_bytes,
            layers=len(layers),
            experts_per_layer=len(layers[0].experts),
            top_k=max(layer.top_k for layer in layers),
            hidden_size=model.hidden_size,
            vocab_size=model.vocab_size,
            max_positions=model.max_positions,
        )

    @property
    def experts(self) -> int:
        return self.layers * self.experts_per_layer

    def working_bytes(self, step_tokens: int, requests: int) -> int:
        logit_bytes = 4 * self.vocab_size * max(SCORED_ROWS, _LOGIT_COPIES * requests)
        return step_tokens * self.activation_bytes + 2 * logit_bytes

    def mailbox_bytes(self, tokens: int) -> int:
        """Each token's input, and each of its routes' id, weight and output."""
        return tokens * (2 * self.hidden_size + self.top_k * (8 + 2 * self.hidden_size))
