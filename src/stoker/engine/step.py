"""A step on the host: what the scheduler has decided for one forward pass, as plain data that every rank receives.

`batch.py` turns it into the device's form, `Batch`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

import numpy as np
from torch import Tensor

from stoker.state.pages import NewPages
from stoker.vision.tower import DecoderRules


class Mode(Enum):
    """The mode picks the experts' schedule, since a prompt must not fill the expert cache as an answer does."""

    PREFILL = auto()  # some sequence runs a chunk of its prompt
    DECODE = auto()


@dataclass(frozen=True)
class BenchControls:
    """What a benchmark asks for one of its requests. Only `measuring.py` reads it."""

    trace_offset: int = 0  # where the request's position 0 lies in a replayed trace
    times_waits: bool = False  # its decode steps time how long each layer waits for missed experts
    accept: Sequence[float] = ()  # if given, the share of steps that accept the MTP head's first, second, ... draft
    script: Sequence[int] = ()  # if given, the prompt and then the answer that greedy sampling is made to pick


@dataclass(frozen=True)
class Drafts:
    """Where the drafts that follow a sequence's first token come from. Rows beyond `depth` are unused.

    `tokens` are the host's predictions from the sequence's `start` on. The device uses them if the one at the true
    start is the sequence's first token, and otherwise takes the MTP head's drafts, if the head runs in this step.
    """

    depth: int
    tokens: Sequence[int] = ()
    min_confidence: float = 0.0  # the head's drafts end where the product of their probabilities falls below this


@dataclass(frozen=True)
class ChunkImages:
    """What a chunk holds of images."""

    runs: Sequence[
        tuple[int, Tensor]
    ]  # embeddings, each with the index in the chunk of the first token that they replace
    # With M-RoPE, [rules.rope_lookback + query length, 3]: each token's position on each axis, minus its RoPE position.
    rope_offsets: np.ndarray | None
    rules: DecoderRules


@dataclass(slots=True)
class ScheduledSequence:
    """One request's part of a step.

    The scheduler runs a step ahead of the tokens that it has seen. If the sequence's next token is still on the device,
    `token_ids` is empty, and the device supplies the token and the true position. That position lies beyond `start` by
    as many drafts as the step before has accepted.
    """

    request_id: int
    row: int  # its state row
    start: int  # the position of its first token in this step
    query_len: int
    token_ids: list[int]
    num_logits: int  # logits are wanted for this many of its last tokens; 0 in the middle of a prompt
    new_pages: NewPages | None = None  # the entries to add to its page table
    new_window_pages: NewPages | None = None  # the same for its sliding window's table
    restore_row: int | None = None  # the state row of a snapshot to restore before this chunk
    snapshot_rows: Mapping[int, int] = field(default_factory=dict)  # the state rows to save snapshots in, by position
    scored_ids: Sequence[int] = ()  # for prompt log-probabilities: the token that follows each one from `start` on
    top_logprobs: int = 0  # how many alternatives to report beside each of those
    bench: BenchControls = BenchControls()
    pending_drafts: int = 0  # how many drafts the step before may still accept
    drafts: Drafts | None = None  # every sequence of a step has them, or none has
    rope_shift: int = 0  # its RoPE positions minus its KV positions, which differ after an image with M-RoPE
    images: ChunkImages | None = None

    @property
    def end(self) -> int:
        return self.start + self.query_len

    @property
    def latest_end(self) -> int:
        return self.end + self.pending_drafts


@dataclass(frozen=True)
class Step:
    mode: Mode
    sequences: Sequence[ScheduledSequence]  # those of one token come first
    lent_blocks: frozenset[int] | None = None  # the KV pool's blocks that the expert cache may use, if that has changed

    @property
    def has_drafts(self) -> bool:
        return self.sequences[0].drafts is not None

    @property
    def head_depth(self) -> int:
        """How many passes of the MTP head come before the forward pass."""
        drafts = (sequence.drafts for sequence in self.sequences)
        return max((each.depth for each in drafts if each and not each.tokens), default=0)

    @property
    def query_lens(self) -> list[int]:
        return [sequence.query_len for sequence in self.sequences]

    @property
    def num_tokens(self) -> int:
        return sum(self.query_lens)
