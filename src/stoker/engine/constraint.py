"""Holds an answer to a grammar, by saying before each token which ones may come.

A mask needs the token before it, so such a request cannot run a step ahead. It sits out a step instead, while a thread
works out its mask, and nothing that the grammar costs is paid by the rest of the batch.
"""

from concurrent.futures import Executor, Future

from llguidance import LLMatcher

from stoker.chat.grammar.compiler import Grammar, Grammars
from stoker.chat.grammar.spec import AnswerConstraints, GrammarSpec
from stoker.chat.grammar.vetting import error_of
from stoker.sampling import Sampling


def grammar_of(sampling: Sampling, grammars: Grammars) -> Grammar:
    """Waits for it to be vetted and compiled, unless the server has had that done."""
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
        """It costs nothing until the first token, so the choices that wait for a row hold no matcher."""
        self._grammar = grammar
        self._matcher: LLMatcher | None = None
        self._threads = threads
        self.error: str | None = None
        self.mask: Future[bytes] = Future()  # a bit for each token, the lowest first
        self.mask.set_result(grammar.first_mask)

    @property
    def is_ready(self) -> bool:
        return self.mask.done() and not self.error  # in this order, since its thread sets them in the other

    def accept(self, token: int) -> None:
        self.mask = self._threads.submit(self._mask_after, token)

    def _mask_after(self, token: int) -> bytes:
        try:
            with self._grammar.lock:
                matcher = self._matcher = self._matcher or self._grammar.matcher.deep_copy()
                matcher.consume_token(token)
                mask = matcher.compute_bitmask()
        except Exception as error:  # the sampler would raise it, and end the whole batch
            self.error = repr(error)
            return b""
        self.error = error_of(matcher)
        return mask
