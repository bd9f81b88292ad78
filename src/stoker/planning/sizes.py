"""The sizes that planning needs to know of a model."""

from dataclasses import dataclass, replace

from stoker.checkpoint.weights import Weights
from stoker.experts.slots import slot_classes
from stoker.layers.decoder import Decoder
from stoker.planning.arithmetic import Arithmetic
from stoker.state.layout import StateLayout

SCORED_ROWS = 64  # the most prompt positions whose logits are in memory at once
_LOGIT_COPIES = 8  # copies of the logits that sampling or scoring holds at once


@dataclass(frozen=True)
class MtpSizes:
    """What an MTP head adds to the fields of `ModelSizes` that have these names."""

    dense_bytes: int
    activation_bytes: int
    q8_0_saves_bytes: int
    lm_head_bytes: int  # not added, since it is the model's own, but read for each draft


@dataclass(frozen=True)
class ModelSizes:
    """The sizes of one rank's share of a model, which include those of its MTP head."""

    dense_bytes: int  # without `table_bytes`
    table_bytes: int  # the embedding table, if it may stay in host memory
    record_bytes: tuple[int, ...]  # the size of one expert, for each layer of the bank
    state: StateLayout
    activation_bytes: int  # per token of a step
    experts_per_layer: int
    top_k: int
    hidden_size: int
    vocab_size: int
    max_positions: int
    arithmetic: Arithmetic
    keeps_snapshots: bool = True  # False if a model that needs snapshots must do without them
    ngram_bytes: int = 0  # the n-gram tables; 0 if they stay on disk
    ngram_width: int = 0  # the total width of the rows that one token reads from the n-gram tables
    ranks: int = 1
    expert_groups: int = 1  # a layer's experts are divided among this many groups of ranks
    q8_0_saves_bytes: int = 0  # what --dense-format q8_0 would take off `dense_bytes`
    mtp: MtpSizes | None = None
    tower_bytes: int = 0  # the GPU memory that a vision tower needs for the largest image. Only rank 0 has one

    @classmethod
    def of(cls, model: Decoder, weights: Weights, kv_dtype: str = "auto") -> "ModelSizes":
        layers, own, mtp = weights.expert_layers, weights.without_mtp, None
        if model.mtp:
            mtp = MtpSizes(
                weights.dense_bytes - own.dense_bytes,
                model.activation_bytes - model.mtp.model.activation_bytes,
                weights.q8_0_saves_bytes - own.q8_0_saves_bytes,
                model.lm_head_bytes,
            )
        return cls(
            dense_bytes=weights.dense_bytes - weights.table_bytes,
            table_bytes=weights.table_bytes,
            record_bytes=tuple(layer.layout.record_bytes for layer in layers),
            state=model.state_layout.in_fp8() if kv_dtype == "fp8" else model.state_layout,
            activation_bytes=model.activation_bytes,
            experts_per_layer=weights.experts_per_layer,
            top_k=max((layer.top_k for layer in layers), default=0),
            hidden_size=model.hidden_size,
            vocab_size=model.vocab_size,
            max_positions=model.max_positions,
            arithmetic=Arithmetic.of(model, own),
            ngram_bytes=weights.large_table_bytes,
            ngram_width=sum(table.width for table in model.ngram_tables),
            ranks=weights.shard.ranks,
            expert_groups=layers[0].share.expert_groups if layers else 1,
            q8_0_saves_bytes=weights.q8_0_saves_bytes,
            mtp=mtp,
        )

    def without_mtp(self) -> "ModelSizes":
        if not self.mtp:
            return self
        return replace(
            self,
            dense_bytes=self.dense_bytes - self.mtp.dense_bytes,
            record_bytes=self.record_bytes[:-1],
            state=self.state.without_mtp(),
            activation_bytes=self.activation_bytes - self.mtp.activation_bytes,
            q8_0_saves_bytes=self.q8_0_saves_bytes - self.mtp.q8_0_saves_bytes,
            mtp=None,
        )

    def with_q8_0_dense(self) -> "ModelSizes":
        mtp = self.mtp and replace(
            self.mtp, dense_bytes=self.mtp.dense_bytes - self.mtp.q8_0_saves_bytes, q8_0_saves_bytes=0
        )
        return replace(self, dense_bytes=self.dense_bytes - self.q8_0_saves_bytes, q8_0_saves_bytes=0, mtp=mtp)

    def with_tables_on_device(self) -> "ModelSizes":
        return replace(self, dense_bytes=self.dense_bytes + self.table_bytes, table_bytes=0)

    @property
    def is_dense(self) -> bool:
        """Whether the model has no experts. Its bank is then empty, and its backend is `resident`."""
        return not self.record_bytes

    @property
    def layers(self) -> int:
        """The model's own MoE layers, which traces and statistics cover."""
        return self.without_mtp().bank_layers

    @property
    def bank_layers(self) -> int:
        """The layers of the expert bank, of which an MTP head's is the last."""
        return len(self.record_bytes)

    @property
    def experts(self) -> int:
        return self.bank_layers * self.experts_per_layer

    @property
    def expert_bytes(self) -> int:
        return self.experts_per_layer * sum(self.record_bytes)

    @property
    def routed_share(self) -> float:
        """The share of this rank's experts that one token uses, on average."""
        return 0.0 if self.is_dense else self.top_k / (self.experts_per_layer * self.expert_groups)

    def slot_classes(self, slots: int) -> dict[int, int]:
        return slot_classes(self.record_bytes, slots, self.top_k)

    def cache_bytes(self, slots: int) -> int:
        return sum(size * count for size, count in self.slot_classes(slots).items())

    def working_bytes(self, step_tokens: int, requests: int) -> int:
        logit_bytes = 4 * self.vocab_size * max(SCORED_ROWS, _LOGIT_COPIES * requests)
        return step_tokens * (self.activation_bytes + 2 * self.ngram_width) + 2 * logit_bytes

    def mailbox_bytes(self, tokens: int) -> int:
        """The mailbox holds each token's input, and an expert id, a weight and an output for each of its routes."""
        return tokens * (2 * self.hidden_size + self.top_k * (8 + 2 * self.hidden_size))
