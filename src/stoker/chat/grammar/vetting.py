"""Vets a client's schema or grammar: checks that it can end, writes it in Lark, compiles it and tries it out.

All of this runs in the sandbox. llguidance builds its lexer as an answer goes, so a grammar that compiles may still
exceed a limit, or take gigabytes, some tokens later. Random walks through the grammar's masks look for that.
"""

import random
import re
import time
from dataclasses import dataclass

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from stoker.chat.grammar import sandbox
from stoker.chat.grammar.gbnf import as_lark
from stoker.chat.grammar.lark import NO_FORCING
from stoker.chat.grammar.lark_parts import lark_parts
from stoker.chat.grammar.parts import Part, regex_parts
from stoker.chat.grammar.schema_parts import schema_parts
from stoker.chat.grammar.spec import AnswerConstraints, GrammarSpec
from stoker.errors import StokerError

# This is llguidance's default for one mask. Free text in a recursive GBNF grammar needs more: a few items for each
# token of the vocabulary.
_MIN_PARSER_ITEMS = 50_000
_WALKS = 3  # from the start of the whole grammar
_MIN_WALK_TOKENS, _MAX_WALK_TOKENS = 3, 64
# The CPU time for all walks, once for the whole grammar and again for its parts. One mask may run past it.
_WALKING_SECONDS = 0.15
_PART_SECONDS = 0.02  # the most that one part gets of that, once it has had `_MIN_WALK_TOKENS`
_LIMIT_ERROR = re.compile("too many|max is", re.IGNORECASE)  # how llguidance words the errors of its own limits


@dataclass(frozen=True)
class Vocabulary:
    """The model's tokens, and two sets of them that have one bit for each token, as a mask does."""

    tokens: LLTokenizer
    ends: int  # the tokens that end an answer
    closers: int  # the quote and the special tokens, which end free text


def load_vocabulary(tokenizer_json: str, size: int, end_ids: list[int]) -> Vocabulary:
    tokens = LLTokenizer(tokenizer_json, size, end_ids)
    closers = {*tokens.greedy_tokenize('"'), *filter(tokens.is_special_token, range(size))}
    return Vocabulary(tokens, sum(1 << id_ for id_ in end_ids), sum(1 << id_ for id_ in closers))


def new_matcher(tokens: LLTokenizer, grammar: str, precomputes: bool = True) -> LLMatcher:
    limits = LLParserLimits(
        step_max_items=max(_MIN_PARSER_ITEMS, 16 * tokens.vocab_size),
        precompute_large_lexemes=precomputes,
        verbose_errors=False,
    )
    return LLMatcher(tokens, grammar, log_level=0, limits=limits)


def error_of(matcher: LLMatcher) -> str | None:
    """Returns the first line of the matcher's error, if it has one."""
    return matcher.get_error().strip().partition("\n")[0][:300] if matcher.is_error() else None


def vet(vocabulary: Vocabulary, spec: GrammarSpec) -> str:
    """Returns the grammar in Lark, or raises if it cannot be used."""
    if spec.dialect:  # its format, if it has one, has been vetted alone: see `GrammarSpec.stages`
        spec = _without_unusable_schemas(vocabulary, spec)
    elif errors := _try_parts(vocabulary, {"": _format_parts(spec.constraints)}):
        raise StokerError(errors[""])
    grammar = spec.write(vocabulary.tokens)
    _try_whole(vocabulary, grammar)
    return grammar


def _format_parts(constraints: AnswerConstraints) -> list[Part]:
    if constraints.json_schema is not None:
        return schema_parts(constraints.json_schema)
    if constraints.regex is not None:
        return list(regex_parts(constraints.regex))
    return lark_parts(as_lark(constraints.grammar or ""))


def _without_unusable_schemas(vocabulary: Vocabulary, spec: GrammarSpec) -> GrammarSpec:
    """A tool whose schema cannot be used takes any arguments instead. If that tool is strict, this raises."""
    parts, errors = {}, {}
    for tool in spec.tools:
        try:
            parts[tool.name] = schema_parts(tool.parameters)
        except StokerError as error:
            errors[tool.name] = str(error)
    errors |= _try_parts(vocabulary, parts)
    for tool in spec.tools:
        if tool.strict and tool.name in errors:
            raise StokerError(f"in the tool {tool.name[:80]!r}, {errors[tool.name]}")
    return spec.without_schemas(errors.keys())


def _try_parts(vocabulary: Vocabulary, parts_by_tool: dict[str, list[Part]]) -> dict[str, str]:
    """Walks through each part, the largest first, until time is up. Returns the errors of limits, by tool."""
    parts = [(part, tool) for tool, own in parts_by_tool.items() for part in own]
    parts.sort(key=lambda entry: -entry[0].size)
    walker = _Walker(vocabulary, closing_chance=0.05)  # a low chance keeps a walk inside a string's pattern
    outcomes: dict[str, str | None] = {}  # by the part's text, since tools often repeat a part
    errors = {}
    for done, (part, tool) in enumerate(parts):
        if (seconds_left := walker.seconds_left) < 0:
            break
        with sandbox.step_limit():
            if (grammar := part.write()) not in outcomes:
                # Looking ahead or precomputing would do a costly regex's work outside the limits of a mask.
                matcher = new_matcher(vocabulary.tokens, f"{NO_FORCING}\n{grammar}", precomputes=False)
                seconds = min(seconds_left / (len(parts) - done), _PART_SECONDS)
                # A part may fail to compile for harmless reasons, such as a keyword that needs those of its parent.
                outcomes[grammar] = None if matcher.is_error() else walker.walk(matcher, seconds)
        if (error := outcomes[grammar]) and _LIMIT_ERROR.search(error):
            errors[tool] = error
    return errors


def _try_whole(vocabulary: Vocabulary, grammar: str) -> None:
    """Raises if any walk exceeds a limit, or if all fail. A dead end on one path leaves the other paths usable."""
    matcher = new_matcher(vocabulary.tokens, grammar)
    walker = _Walker(vocabulary, closing_chance=0.5)
    matcher.compute_bitmask()
    if error := error_of(matcher):
        raise StokerError(error)
    errors = [walker.walk(matcher.deep_copy(), _WALKING_SECONDS / _WALKS) for _ in range(_WALKS)]
    for error in filter(None, errors):
        if _LIMIT_ERROR.search(error) or all(errors):
            raise StokerError(error)


class _Walker:
    """Makes random walks through grammars, for `_WALKING_SECONDS` in all from its creation."""

    def __init__(self, vocabulary: Vocabulary, closing_chance: float) -> None:
        """`closing_chance` is the chance of ending free text, at each token where the grammar allows that."""
        self._vocabulary, self._closing_chance = vocabulary, closing_chance
        self._rng, self._deadline = random.Random(0), time.process_time() + _WALKING_SECONDS

    @property
    def seconds_left(self) -> float:
        return self._deadline - time.process_time()

    def walk(self, matcher: LLMatcher, seconds: float) -> str | None:
        """Feeds the matcher random tokens that it allows, and returns the error that it runs into, if any."""
        end = time.process_time() + seconds
        for length in range(_MAX_WALK_TOKENS):
            if self.seconds_left < 0 or (length >= _MIN_WALK_TOKENS and time.process_time() > end):
                break
            allowed = int.from_bytes(matcher.compute_bitmask(), "little") & ~self._vocabulary.ends
            if not allowed or matcher.is_stopped():
                break
            closers = allowed & self._vocabulary.closers
            closes = closers and self._rng.random() < self._closing_chance
            matcher.consume_token(_random_token(closers if closes else allowed, self._rng))
        return error_of(matcher)


def _random_token(mask: int, rng: random.Random) -> int:
    """Picks a random id, and returns the nearest token of the mask at or below it."""
    lowest = (mask & -mask).bit_length()
    return (mask & ((1 << rng.randint(lowest, mask.bit_length())) - 1)).bit_length() - 1
