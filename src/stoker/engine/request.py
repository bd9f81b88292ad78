"""One request, from its prompt to its last output."""

import secrets
import time
from collections import deque
from collections.abc import Callable, Set
from contextlib import suppress

from stoker.chat.text_stream import TextStream
from stoker.chat.tokenizer import Tokenizer
from stoker.engine.constraint import Constraint
from stoker.engine.group import Group, SharedPrompt
from stoker.engine.logprobs import Logprobs
from stoker.engine.reasoning_budget import ForcedTokens, ReasoningCounter
from stoker.engine.step import BenchControls
from stoker.errors import EngineError
from stoker.output import FinishReason, Output
from stoker.sampling import Sampling


class Request:
    """Once a request has been added to an engine, other threads may call only `cancel` and `is_wanted`."""

    deliver: Callable[[Output | EngineError], None]

    def __init__(self, prompt: list[int], sampling: Sampling, max_len: int, tokenizer: Tokenizer) -> None:
        self.arrived_at = time.perf_counter()
        self.sampling = sampling
        self.seed = secrets.randbits(63) if sampling.seed is None else int(sampling.seed)
        if not isinstance(prompt, SharedPrompt):
            prompt = SharedPrompt(prompt, Group(), stop_ids_of(sampling, tokenizer))
        self.prompt, self.group, self.stop_ids = prompt, prompt.group, prompt.stop_ids
        self.images = prompt.images
        self.index = next(self.group.indices)
        # The prompt, then the answer as far as it has been committed. Until the request is first admitted, this list
        # and `page_keys` are shared with the prompt's other choices.
        self.tokens: list[int] = prompt
        # Even a request that only scores its prompt samples a token, and then drops it.
        wanted = max_len if sampling.max_tokens is None else max(1, sampling.max_tokens)
        self.max_len = min(max_len, len(prompt) + wanted)
        self.constraint: Constraint | ForcedTokens | None = None  # on the next token
        self.reasoning: ReasoningCounter | None = None  # if it has a reasoning budget
        self.bench = BenchControls()
        self._tokenizer = tokenizer
        self._drafted_tokens = self._accepted_tokens = 0  # since the last output
        self.cancelled = self.finished = False
        self._text = TextStream(
            tokenizer, prompt, sampling.stop, sampling.keep_special, sampling.include_stop_str_in_output
        )

        # Only the scheduler writes the rest.
        self.id = -1  # in order of arrival
        self.cancellations: deque[Request] | None = None  # the scheduler's queue, which `cancel` adds the request to
        self.row = -1  # its state row, while it is running
        self.num_computed = 0  # tokens whose KV will exist once the launched steps have ended
        self.has_pending_token = False  # a token has been sampled on the device, and is not in `tokens` yet
        self.pending_drafts = 0  # how many drafts that step may accept before it. `length` counts none of them
        self.pages: list[int] = []
        self.page_keys = prompt.page_keys  # the prefix cache's hash of each full page of `tokens`
        self.num_mapped_pages = 0  # how many of `pages` the device's page table lists
        self.num_published_pages = 0  # how many of `pages` have been offered to the prefix cache
        self.cached_tokens: int | None = None  # prompt tokens that were already cached at its first admission

    @property
    def length(self) -> int:
        """The tokens that the sequence has, including one that is still on the device."""
        return len(self.tokens) + self.has_pending_token

    @property
    def needs_token(self) -> bool:
        """Whether it is running with all of its tokens computed, so that sampling comes next."""
        return self.row >= 0 and self.num_computed == self.length

    @property
    def has_mask(self) -> bool:
        """Whether the grammar's mask for the next token is ready, if the request has a grammar."""
        return self.constraint is None or self.constraint.is_ready

    @property
    def scores_prompt(self) -> bool:
        """Whether it still needs logits at prompt positions, which a cached prefix would not give."""
        return self.sampling.prompt_logprobs is not None and len(self.prompt.logprobs) < len(self.prompt) - 1

    def is_wanted(self) -> bool:
        return not (self.cancelled or self.finished)

    def cancel(self) -> None:
        self.cancelled = True
        if self.cancellations is not None and not self.finished:
            self.cancellations.append(self)
            self.group.wake_engine()

    def report_progress(self, done: int) -> None:
        self.group.on_progress(self.index, self.cached_tokens or 0, min(done, len(self.prompt)))

    def add_prompt_logprobs(self, start: int, logprobs: Logprobs) -> None:
        """Appends the prompt's log-probabilities from position `start` on, skipping any that a preemption repeats."""
        known, top = self.prompt.logprobs, self.sampling.prompt_logprobs or 0
        known += [logprobs.read(row, top) for row in range(len(known) - start, len(logprobs))]

    def unforced(self, drafts: list[int]) -> list[int]:
        """Returns the drafts up to the first after which a reasoning budget could force a token."""
        if not self.reasoning:
            return drafts
        return drafts[: self.reasoning.count_unforced([self._tokenizer.decode([token]) for token in drafts])]

    def count_drafts(self, drafted: int, accepted: int) -> None:
        """The next output reports them."""
        self._drafted_tokens, self._accepted_tokens = drafted, accepted

    def add_token(self, token: int, logprobs: Logprobs | None = None, row: int = 0) -> Output:
        """Appends the answer's next token, which was sampled in this `row` of `logprobs`. Returns what to deliver."""
        output = self._new_output()
        if len(self.tokens) == len(self.prompt):
            output.prompt_logprobs = self.prompt.logprobs
        if self.sampling.max_tokens == 0:
            return self._finish(output, "length")
        self.tokens.append(token)
        output.token_ids = [token]
        if logprobs and self.sampling.logprobs is not None:
            output.logprobs = [logprobs.read(row, self.sampling.logprobs)]
        if token in self.stop_ids:
            return self._finish(output, "stop")
        output.text = self._text.add(token, may_stop=len(self.tokens) - len(self.prompt) > self.sampling.min_tokens)
        if self._text.stopped:
            output.stop_text = self._text.stop_text
            return self._finish(output, "stop")
        if len(self.tokens) >= self.max_len:
            return self._finish(output, "length")
        if self.constraint:
            self.constraint.advance(token)
        if self.reasoning:
            self.reasoning.add(token, output.text, self._text.is_inside_character)
            self.constraint = self.reasoning.constraint()
        return output

    def abandon(self) -> Output:
        """Finishes a cancelled request, and returns its last output."""
        return self._finish(self._new_output(), "cancelled")

    def fail(self, error: EngineError) -> None:
        self.finished = True
        with suppress(Exception):  # if its reader cannot be told, there is nobody else to tell
            self.deliver(error)

    def _new_output(self) -> Output:
        output = Output(prompt_tokens=len(self.prompt), cached_tokens=self.cached_tokens or 0)
        output.drafted_tokens, output.accepted_tokens = self._drafted_tokens, self._accepted_tokens
        self.count_drafts(0, 0)
        return output

    def _finish(self, output: Output, reason: FinishReason) -> Output:
        output.text += self._text.finish()
        output.finish_reason, self.finished = reason, True
        return output


def stop_ids_of(sampling: Sampling, tokenizer: Tokenizer) -> Set[int]:
    stop_ids = *sampling.stop_token_ids, *(() if sampling.ignore_eos else tokenizer.end_ids)
    return {id_ for id_ in stop_ids if id_ is not None and 0 <= id_ < tokenizer.vocab_size}
