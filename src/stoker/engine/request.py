"""One request, from its prompt to its last piece of output."""

import secrets
import time
from collections import deque
from collections.abc import Callable, Set
from contextlib import suppress

from stoker.chat.text_stream import TextStream
from stoker.chat.tokenizer import Tokenizer
from stoker.engine.constraint import Constraint
from stoker.engine.group import Group, SharedPrompt
from stoker.errors import EngineError
from stoker.output import FinishReason, Logprob, Output
from stoker.sampling import Sampling


class Request:
    """Once it is added to an engine, only `cancel` may be called from another thread."""

    deliver: Callable[[Output | EngineError], None]

    def __init__(self, prompt: list[int], sampling: Sampling, max_len: int, tokenizer: Tokenizer) -> None:
        self.arrived = time.perf_counter()
        self.sampling = sampling
        self.seed = secrets.randbits(63) if sampling.seed is None else int(sampling.seed)
        if not isinstance(prompt, SharedPrompt):
            prompt = SharedPrompt(prompt, Group(), stop_ids_of(sampling, tokenizer))
        self.prompt, self.group, self.stop_ids = prompt, prompt.group, prompt.stop_ids
        # The prompt, then the answer as far as the host has seen it. This list and `keys` are shared with the prompt's
        # other choices until it is first admitted.
        self.tokens: list[int] = prompt
        self.prompt_tokens = len(prompt)
        # Even a request that only scores its prompt samples a token, and drops it.
        wanted = max_len if sampling.max_tokens is None else max(1, sampling.max_tokens)
        self.max_len = min(max_len, len(prompt) + wanted)
        self.prompt_logprobs = prompt.logprobs
        self.cached_tokens: int | None = None  # set when it is first admitted
        self.trace_offset = 0  # where position 0 lies in a replayed trace
        self.constraint: Constraint | None = None
        self.cancelled = self.finished = False

        # The scheduler's:
        self.cancellations: deque[Request] | None = None  # where it tells of its own
        self.unseen = 0  # tokens that steps in flight will sample
        self.computed = 0  # tokens whose KV exists once those steps end
        self.number = 0  # in order of arrival
        self.row = -1
        self.pages: list[int] = []
        self.keys = prompt.keys
        self.mapped = 0  # pages that the device's table lists
        self.published = 0  # pages offered for reuse
        self.places: list[int] = []  # where its prompt wants checkpoints
        self.marks: dict[int, int] = {}  # by place, the rows of checkpoints that are not offered yet
        self.rolling = 0  # the place of the checkpoint that its next one replaces
        self.saved = 0  # the frontier: tokens that it has asked to be saved
        self.loadable = self.max_len  # a load has failed beyond this many tokens
        self.loaded = 0  # tokens that loads have brought for it

        self._text = TextStream(
            tokenizer, prompt, sampling.stop, sampling.keep_special, sampling.include_stop_str_in_output
        )

    @property
    def length(self) -> int:
        return len(self.tokens) + self.unseen

    @property
    def can_sample(self) -> bool:
        return self.constraint is None or (not self.unseen and self.constraint.is_ready)

    @property
    def scores_prompt(self) -> bool:
        """Whether logits at prompt positions are still needed, which a reused prefix would not give."""
        return self.sampling.prompt_logprobs is not None and len(self.prompt_logprobs) < self.prompt_tokens - 1

    def cancel(self) -> None:
        self.cancelled = True
        if self.cancellations is not None and not self.finished:
            self.cancellations.append(self)
            self.group.wake_engine()

    def accept(self, token: int, logprob: Logprob | None) -> Output:
        """Takes the next token of the answer, and returns the piece to deliver."""
        piece = self._piece()
        if len(self.tokens) == self.prompt_tokens:
            piece.prompt_logprobs = self.prompt_logprobs
        if self.sampling.max_tokens == 0:
            return self._finish(piece, "length")
        self.tokens.append(token)
        piece.token_ids, piece.logprobs = [token], [logprob] if logprob else []
        if token in self.stop_ids:
            return self._finish(piece, "stop")
        piece.text = self._text.add(token, may_stop=len(self.tokens) - self.prompt_tokens > self.sampling.min_tokens)
        if self._text.stopped:
            piece.stop_text = self._text.stop_text
            return self._finish(piece, "stop")
        if len(self.tokens) >= self.max_len:
            return self._finish(piece, "length")
        if self.constraint:
            self.constraint.accept(token)
        return piece

    def abandon(self) -> Output:
        return self._finish(self._piece(), "cancelled")

    def fail(self, error: EngineError) -> None:
        self.finished = True
        with suppress(Exception):  # there is nobody else to tell
            self.deliver(error)

    def _piece(self) -> Output:
        return Output(prompt_tokens=self.prompt_tokens, cached_tokens=self.cached_tokens or 0)

    def _finish(self, piece: Output, reason: FinishReason) -> Output:
        piece.text += self._text.finish()
        piece.finish_reason, self.finished = reason, True
        return piece


def stop_ids_of(sampling: Sampling, tokenizer: Tokenizer) -> Set[int]:
    stop_ids = *sampling.stop_token_ids, *(() if sampling.ignore_eos else tokenizer.end_ids)
    return {id_ for id_ in stop_ids if id_ is not None and 0 <= id_ < tokenizer.vocab_size}
