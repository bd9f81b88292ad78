"""Compiles the grammars of one vocabulary. Nothing is compiled in this process that has not passed in the sandbox."""

import hashlib
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

import tokenizers
from llguidance import LLMatcher, LLTokenizer

from stoker.chat.conversation import Json
from stoker.chat.grammar import sandbox, vetting
from stoker.chat.grammar.spec import GrammarSpec
from stoker.chat.tool_schema import is_valid
from stoker.errors import EngineError, StokerError
from stoker.hardware.threads import DaemonExecutor

# The CPU time for vetting one grammar. The base leaves time to refuse within a second. 300 tools need under a second.
BASE_SECONDS, SECONDS_PER_TOOL, MAX_SECONDS = 0.75, 0.01, 5.0
# The stack of every thread that runs llguidance. What fitted the sandbox's stack then fits with room to spare.
STACK_BYTES = 8 * sandbox.STACK_BYTES
_VALIDATION_SECONDS = 0.1
_THREADS = 2  # this many grammars are vetted at once, and as many that passed before are compiled
# The size of the cache of verdicts. A verdict is the result of vetting: the grammar's text, or why it was refused.
_VERDICTS, _VERDICT_CHARACTERS = 1024, 16 << 20


class GrammarError(StokerError):
    """A format or a set of tools that cannot be enforced."""

    def __init__(self, field: str, reason: str) -> None:
        super().__init__(f"{field} cannot be enforced: {reason}")
        self.field = field


class Grammar(str):
    """A grammar's text in Lark, which has been vetted and compiled. `Sampling` takes it as it takes any grammar."""

    matcher: LLMatcher  # in its state before the first token. Each answer advances a copy of its own
    first_mask: bytes
    lock: threading.Lock  # guards the lexer that the copies share, for which llguidance would wait holding the GIL


class Grammars:
    """Vets and compiles grammars. Its threads and its sandbox start at the first grammar, and end at `close`.

    They also end when the object is collected.
    """

    def __init__(self, backend: tokenizers.Tokenizer | None, vocab_size: int, end_ids: list[int]) -> None:
        self._describe = describe = partial(_vocabulary_arguments, backend, vocab_size, end_ids)
        self._sandbox = sandbox.Sandbox(lambda: sandbox.pack(vetting.load_vocabulary, *describe()))
        self._lock = threading.Lock()
        self._pools: dict[str, DaemonExecutor] = {}
        self._verdicts: OrderedDict[bytes, str | StokerError] = OrderedDict()  # the least recently used first
        self.close = weakref.finalize(self, _close, self._sandbox, self._pools)

    @cached_property
    def vocabulary(self) -> LLTokenizer:
        """The tokenizer in llguidance's form, which takes a second or more to build."""
        try:
            return LLTokenizer(*self._describe())
        except ValueError as error:
            raise StokerError(f"Structured output does not work with this model's tokenizer: {error}") from None

    def warm_up(self) -> None:
        """Builds the vocabulary now. That holds the GIL, so a server does it before it has streams to stall."""
        with suppress(StokerError):  # this model cannot have grammars
            _ = self.vocabulary

    def compile(self, grammar_spec: GrammarSpec) -> Future[Grammar]:
        """Starts to vet and compile, and returns at once. Cancelling the future stops the work, even once begun."""
        future: Future[Grammar] = Future()
        self._submit("grammar", future, partial(self._look_up, grammar_spec, future))
        return future

    def is_valid(self, arguments: Any, schema: Json) -> bool:
        """Whether the arguments fit a client's schema. The answer is no if the check exceeds the sandbox's limits."""
        with suppress(StokerError, EngineError):
            return bool(self._sandbox.run(sandbox.pack(_is_valid, arguments, schema), _VALIDATION_SECONDS))
        return False

    def _submit(self, pool: str, future: Future[Grammar], step: Callable[[], None]) -> None:
        with self._lock:
            if not self.close.alive:
                raise EngineError("The engine is closed.")
            if pool not in self._pools:
                self._pools[pool] = DaemonExecutor(pool, _THREADS, stack_bytes=STACK_BYTES)
        self._pools[pool].submit(_unless_cancelled, future, step)

    def _look_up(self, grammar_spec: GrammarSpec, future: Future[Grammar]) -> None:
        """Compiles a grammar whose verdict is cached, and queues any other on the pool that waits for the sandbox."""
        _ = self.vocabulary  # this raises if this model cannot have grammars
        stages = [_Stage(spec) for spec in grammar_spec.stages()]
        finish = partial(self._finish, stages, future)
        if all(stage.key in self._verdicts for stage in stages):
            finish()
        else:
            self._submit("vetting", future, finish)

    def _finish(self, stages: list["_Stage"], future: Future[Grammar]) -> None:
        *_, text = (self._vetted(stage, future) for stage in stages)
        grammar = Grammar(text)
        grammar.matcher = vetting.new_matcher(self.vocabulary, text)  # both calls release the GIL
        grammar.first_mask, grammar.lock = grammar.matcher.compute_bitmask(), threading.Lock()
        future.set_result(grammar)

    def _vetted(self, stage: "_Stage", future: Future[Grammar]) -> str:
        if (verdict := self._verdicts.get(stage.key)) is None:
            try:
                verdict = self._sandbox.run(stage.call, stage.seconds, future)
            except sandbox.LimitError as error:
                verdict = StokerError(f"it {error}. Make it smaller or simpler.")
            except StokerError as error:
                verdict = StokerError(str(error)[:500])
        self._remember(stage.key, verdict)
        if isinstance(verdict, StokerError):
            raise GrammarError(stage.field, str(verdict))
        return verdict

    def _remember(self, key: bytes, verdict: str | StokerError) -> None:
        with self._lock:
            verdicts = self._verdicts
            verdicts[key] = verdict
            verdicts.move_to_end(key)
            characters = sum(len(str(cached)) for cached in verdicts.values())
            while len(verdicts) > _VERDICTS or characters > _VERDICT_CHARACTERS:
                characters -= len(str(verdicts.popitem(last=False)[1]))


class _Stage:
    """One run of vetting in the sandbox: its packed call, its time limit and its key in the cache of verdicts."""

    def __init__(self, grammar_spec: GrammarSpec) -> None:
        self.field = grammar_spec.blamed_field
        self.seconds = min(BASE_SECONDS + SECONDS_PER_TOOL * len(grammar_spec.tools), MAX_SECONDS)
        try:
            self.call = sandbox.pack(vetting.vet, grammar_spec)
        except (RecursionError, ValueError):
            raise GrammarError(self.field, "it is nested too deeply, or contains itself.") from None
        self.key = hashlib.sha256(self.call).digest()


def _unless_cancelled(future: Future[Grammar], step: Callable[[], None]) -> None:
    """Runs a step, and passes its error to the future. That is never marked as running, so it stays cancellable."""
    try:
        if not future.cancelled():
            step()
    except BaseException as error:  # a panic in Rust is no `Exception`
        with suppress(InvalidStateError):
            future.set_exception(error if isinstance(error, Exception) else RuntimeError(repr(error)))


def _vocabulary_arguments(
    backend: tokenizers.Tokenizer | None, vocab_size: int, end_ids: list[int]
) -> tuple[str, int, list[int]]:
    if backend is None or not end_ids:
        raise StokerError("Structured output needs a model with a tokenizer and an end token.")
    return backend.to_str(), max(vocab_size, backend.get_vocab_size()), end_ids


def _is_valid(_: vetting.Vocabulary, arguments: Any, schema: Json) -> bool:
    return is_valid(arguments, schema)


def _close(process_sandbox: sandbox.Sandbox, pools: dict[str, DaemonExecutor]) -> None:
    process_sandbox.close()
    for pool in pools.values():
        pool.shutdown(wait=False)
