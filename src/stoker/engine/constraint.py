"""Holds an answer to a grammar, with a mask of the tokens that may come next.

Each mask is computed on a worker thread, while the forward pass whose logits it applies to is running.
"""

from collections import deque
from concurrent.futures import Executor, Future
from contextlib import suppress

from llguidance import LLMatcher

from stoker.chat.grammar.compiler import Grammar, Grammars
from stoker.chat.grammar.spec import AnswerConstraints, GrammarSpec
from stoker.chat.grammar.vetting import error_of
from stoker.sampling import Sampling


def grammar_of(sampling: Sampling, grammars: Grammars) -> Grammar:
    """Returns the compiled grammar of `sampling`. It waits for the vetting, unless the server has done that."""
    if isinstance(sampling.grammar, Grammar):
        return sampling.grammar
    schema = None if sampling.json_schema is None else dict(sampling.json_schema)
    name = "json_schema" if schema is not None else "regex" if sampling.regex is not None else "grammar"
    constraints = AnswerConstraints(
        json_schema=schema, regex=sampling.regex, grammar=sampling.grammar, format_field=name
    )
    return grammars.compile(GrammarSpec(constraints)).result()


class Constraint:
    def __init__(self, grammar: Grammar, threads: Executor) -> None:
        """The grammar's matcher is copied only at the first token, so a choice that is waiting costs no memory."""
        self._grammar = grammar
        self._matcher: LLMatcher | None = None
        # Drafts are tried on a second matcher, since an error in a matcher is final, and must not fail the request.
        self._scout: LLMatcher | None = None
        self._threads = threads
        self._unseen: deque[int] = deque()  # the tokens that no worker has given to the matchers yet
        self._latest_mask: bytes | None = grammar.first_mask
        self.error: str | None = None
        self.mask: Future[bytes] = Future()  # a bit for each token, the lowest first
        self.mask.set_result(grammar.first_mask)

    @property
    def is_ready(self) -> bool:
        return self.mask.done() and not self.error  # in this order, since the worker sets `error` first

    def advance(self, token: int) -> None:
        """Starts computing the mask that follows `token`. Tokens that come in quick succession share one."""
        self._unseen.append(token)
        self.mask = self._threads.submit(self._next_mask)

    def look_ahead(self, drafts: list[int]) -> Future[list[bytes]]:
        """Starts computing the mask that follows each draft, up to the first that the grammar forbids or ends with."""
        return self._threads.submit(self._masks_after, drafts)

    def _catch_up(self) -> LLMatcher:
        matcher = self._matcher = self._matcher or self._grammar.matcher.deep_copy()
        while self._unseen:
            token, self._latest_mask = self._unseen.popleft(), None
            matcher.consume_token(token)
            if self._scout:
                self._scout.consume_token(token)
        return matcher

    def _next_mask(self) -> bytes:
        try:
            with self._grammar.lock:
                matcher = self._catch_up()
                mask = self._latest_mask = self._latest_mask or matcher.compute_bitmask()
                self.error = error_of(matcher)
        except Exception as error:  # otherwise the sampler would raise it, and fail the whole batch
            self.error = repr(error)
            return b""
        return mask

    def _masks_after(self, drafts: list[int]) -> list[bytes]:
        """Returns no masks once the scout has failed, as it does for a grammar that llguidance cannot roll back."""
        masks = []
        with suppress(Exception), self._grammar.lock:
            matcher = self._catch_up()
            scout = self._scout = self._scout or matcher.deep_copy()
            for token in drafts[: 0 if scout.is_error() else scout.validate_tokens(drafts)]:
                if scout.is_stopped():  # the draft is the end token
                    break
                scout.consume_token(token)
                masks.append(scout.compute_bitmask())
            if masks:
                scout.rollback(len(masks))
            return [] if scout.is_error() else masks
        return []
