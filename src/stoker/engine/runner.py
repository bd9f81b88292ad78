"""The engine's interface to the device.

`ModelRunner` implements it for one rank. `MeasuredRunner` and `ParallelRunner` wrap another runner.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from torch import Tensor

from stoker.engine.logprobs import Logprobs
from stoker.engine.speculation.device_drafts import StepDrafts
from stoker.engine.step import Step


@dataclass(frozen=True)
class PromptLogprobs:
    request_id: int
    start: int  # the position whose logits gave the first of them
    logprobs: Logprobs


@dataclass(frozen=True)
class ForwardOutput:
    logits: Tensor | None  # the sequences' `num_logits` rows, in order. The next forward pass may overwrite them
    prompt_logprobs: list[PromptLogprobs] = field(default_factory=list)
    drafts: StepDrafts | None = None


@dataclass(frozen=True)
class NextTokens:
    """What sampling tells the device. Each tensor has an entry for each request that was sampled."""

    rows: Tensor  # state rows
    tokens: Tensor  # the next input
    accepted: Tensor | None = None  # how many drafts come before it, if any request had drafts


class Completion(Protocol):
    """The end of a step on the device."""

    def is_done(self) -> bool: ...

    def wait(self) -> None:
        """Returns once the step's results can be read. Raises `EngineError` if they cannot be trusted."""


class Runner(Protocol):
    """A step is `forward`, then `finish` or `abort_step`. These calls only queue work, and do not wait for a GPU."""

    def forward(self, step: Step) -> ForwardOutput: ...

    def finish(self, sampled: NextTokens | None = None) -> Completion:
        """Stores what was sampled on the device, and keeps the accepted drafts. Only rank 0 samples."""

    def abort_step(self) -> None:
        """Cleans up after a step that broke off. No sequence's state can be trusted afterwards."""

    def set_budget(self, nbytes: int) -> str | None:
        """Resizes the expert cache between steps. Returns the reason if it cannot keep to `nbytes`."""

    def sleep(self) -> str | None:
        """Drops the graphs, and frees the GPU's memory. Returns the reason if it cannot."""

    def restore(self) -> str | None:
        """The first half of waking: puts the weights and the context back. Returns the reason if there is no room."""

    def resume(self) -> str | None:
        """The second half, once every rank is restored: grows the expert cache, and captures the graphs again."""

    def heartbeat(self) -> int:
        """Returns a number that changes as a step advances on a CPU. Any thread may call it."""


class OtherRanks(Protocol):
    """The processes of the other ranks, whose lives are tied to the engine's."""

    def watch(self, on_failure: Callable[[str], None]) -> None:
        """`on_failure` gets the reason, on another thread, if a rank dies or falls silent."""

    def fail(self, reason: str) -> str:
        """Kills the other ranks, which also ends any collective that waits for them."""

    def close(self) -> None: ...
