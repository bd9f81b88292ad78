"""All that planning needs to know of a model."""

from dataclasses import dataclass, replace

from stoker.checkpoint.weights import Weights
from stoker.experts.slots import slot_classes
from stoker.layers.decoder import Decoder
from stoker.state.layout import StateLayout

SCORED_ROWS = 64  # prompt positions whose logits exist at once
_LOGIT_COPIES = 8  # that sampling or scoring holds at once


@dataclass(frozen=True)
class ModelSizes:
    dense_bytes: int
    table_bytes: int  # of dense weights that may stay in host memory, and are not among those
    record_bytes: tuple[int, ...]  # of one expert in each layer that has them
    state: StateLayout
    activation_bytes: int  # per token of a step
    experts_per_layer: int
    top_k: int
    hidden_size: int
    vocab_size: int
    max_positions: int
    keeps_snapshots: bool = True  # if it needs them
    ngram_bytes: int = 0  # of the n-gram tables, unless they stay on disk
    ngram_width: int = 0  # of the rows that a token takes from them
    ranks: int = 1  # all else is of one of them
    expert_groups: int = 1  # groups of ranks that each hold some of a layer's experts

    @classmethod
    def of(cls, model: Decoder, weights: Weights, kv_dtype: str = "auto") -> "ModelSizes":
        layers = weights.expert_layers
        return cls(
            dense_bytes=weights.dense_bytes - weights.table_bytes,
            table_bytes=weights.table_bytes,
            record_bytes=tuple(layer.layout.record_bytes for layer in layers),
            state=model.state_layout.in_fp8() if kv_dtype == "fp8" else model.state_layout,
            activation_bytes=model.activation_bytes,
            experts_per_layer=len(layers[0].experts),
            top_k=max(layer.top_k for layer in layers),
            hidden_size=model.hidden_size,
            vocab_size=model.vocab_size,
            max_positions=model.max_positions,
            ngram_bytes=weights.large_table_bytes,
            ngram_width=sum(table.width for table in model.ngram_tables),
            ranks=weights.shard.ranks,
            expert_groups=layers[0].share.expert_groups,
        )

    def with_tables_on_device(self) -> "ModelSizes":
        return replace(self, dense_bytes=self.dense_bytes + self.table_bytes, table_bytes=0)

    @property
    def layers(self) -> int:
        return len(self.record_bytes)

    @property
    def experts(self) -> int:
        return self.layers * self.experts_per_layer

    @property
    def expert_bytes(self) -> int:
        return self.experts_per_layer * sum(self.record_bytes)

    @property
    def routed_share(self) -> float:
        """Of the experts, that one token uses."""
        return self.top_k / (self.experts_per_layer * self.expert_groups)

    def slot_classes(self, slots: int) -> dict[int, int]:
        return slot_classes(self.record_bytes, slots, self.top_k)

    def cache_bytes(self, slots: int) -> int:
        return sum(size * count for size, count in self.slot_classes(slots).items())

    def working_bytes(self, step_tokens: int, requests: int) -> int:
        logit_bytes = 4 * self.vocab_size * max(SCORED_ROWS, _LOGIT_COPIES * requests)
        return step_tokens * (self.activation_bytes + 2 * self.ngram_width) + 2 * logit_bytes

    def mailbox_bytes(self, tokens: int) -> int:
        """Each token's input, and each of its routes' id, weight and output."""
        return tokens * (2 * self.hidden_size + self.top_k * (8 + 2 * self.hidden_size))
