"""Holds an answer to a grammar, with a mask of the tokens that may come next.

Each mask is computed on a worker thread, while the forward pass whose logits it applies to is running.
"""

from concurrent.futures import Executor, Future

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
        self._threads = threads
        self.error: str | None = None
        self.mask: Future[bytes] = Future()  # a bit for each token, the lowest first
        self.mask.set_result(grammar.first_mask)

    @property
    def is_ready(self) -> bool:
        return self.mask.done() and not self.error  # in this order, since the worker sets `error` first

    def advance(self, token: int) -> None:
        """Starts computing the mask that follows `token`."""
        self.mask = self._threads.submit(self._mask_after, token)

    def _mask_after(self, token: int) -> bytes:
        try:
            with self._grammar.lock:
                matcher = self._matcher = self._matcher or self._grammar.matcher.deep_copy()
                matcher.consume_token(token)
                mask = matcher.compute_bitmask()
        except Exception as error:  # otherwise the sampler would raise it, and fail the whole batch
            self.error = repr(error)
            return b""
        self.error = error_of(matcher)
        return mask
