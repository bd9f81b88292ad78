"""A request's counts of tokens and its speeds. Replies, the log and the page all get them from here."""

from dataclasses import asdict, dataclass

from stoker.chat.conversation import Json
from stoker.output import Output

_NOTABLE_WAIT_SECONDS = 1.0


@dataclass(frozen=True)
class PromptProgress:
    """llama-server's `prompt_progress`, in tokens. Several prompts of one request are added up."""

    total: int
    cache: int
    processed: int  # cached tokens included
    time_ms: int  # since the engine began

    def field(self) -> Json:
        return {"prompt_progress": asdict(self)}


class Timings:
    """Times a request's two phases: from its first step to its first token, and from there to its last token.

    Times are from `time.perf_counter`, and are taken on the engine's thread, so a busy event loop does not change them.
    Each prompt counts once, by its first choice. The answers of all choices are added up.
    """

    def __init__(self, prompt_tokens: int, arrived: float) -> None:
        self.prompt_tokens = prompt_tokens
        self.cached_tokens = self.done_tokens = self.new_tokens = 0
        self.drafted_tokens = self.accepted_tokens = 0
        self._arrived = arrived
        self._done_by_prompt: dict[int, int] = {}
        self._prompt_span, self._answer_span = _Span(), _Span()
        self._answering: set[int] = set()  # the choices that have a token

    def add_progress(self, prompt: int, cached: int, done: int, at: float) -> None:
        """Notes that `done` tokens of a prompt are cached or computed. After a preemption, that number may go back."""
        if prompt not in self._done_by_prompt:
            self.cached_tokens += cached
        before = self._done_by_prompt.get(prompt, 0)
        self._done_by_prompt[prompt] = max(before, done)
        self.done_tokens += max(0, done - before)
        self._prompt_span.extend(at)

    def add_piece(self, choice: int, piece: Output, at: float) -> None:
        self.drafted_tokens += piece.drafted_tokens
        self.accepted_tokens += piece.accepted_tokens
        if piece.token_ids:
            self.new_tokens += len(piece.token_ids)
            self._answering.add(choice)
            self._answer_span.extend(at)

    @property
    def has_started(self) -> bool:
        return self._prompt_span.start is not None

    def progress(self) -> PromptProgress:
        milliseconds = round(1000 * self._prompt_span.seconds)
        return PromptProgress(self.prompt_tokens, self.cached_tokens, self.done_tokens, milliseconds)

    def report(self) -> Json:
        """Returns llama-server's `timings`. As there, an answer's first token takes no step, so it is in no speed."""
        computed, decoded = self.done_tokens - self.cached_tokens, self.new_tokens - len(self._answering)
        return {
            "cache_n": self.cached_tokens,
            **_phase("prompt", computed, computed, self._prompt_span.seconds),
            **_phase("predicted", self.new_tokens, decoded, self._answer_span.seconds),
            **(
                {"draft_n": self.drafted_tokens, "draft_n_accepted": self.accepted_tokens}
                if self.drafted_tokens
                else {}
            ),
        }

    def remarks(self) -> list[str]:
        """Returns what the log and the page add in words, after the figures that every request has."""
        remarks = [f"{self.accepted_tokens} of {self.drafted_tokens} drafts accepted"] if self.drafted_tokens else []
        if (start := self._prompt_span.start) is not None and start - self._arrived >= _NOTABLE_WAIT_SECONDS:
            remarks.append(f"waited {start - self._arrived:.1f} s to start")
        return remarks


class _Span:
    """The time from the first of some events to the latest."""

    def __init__(self) -> None:
        self.start: float | None = None
        self.seconds = 0.0

    def extend(self, at: float) -> None:
        self.start = at if self.start is None else self.start
        self.seconds = at - self.start


def _phase(name: str, tokens: int, timed_tokens: int, seconds: float) -> Json:
    return {
        f"{name}_n": tokens,
        f"{name}_ms": 1000 * seconds,
        f"{name}_per_token_ms": 1000 * seconds / timed_tokens if timed_tokens else 0.0,
        f"{name}_per_second": timed_tokens / seconds if seconds else 0.0,
    }
