"""What is done with a client's schema or grammar in the sandbox: it is written in Lark, compiled and tried out."""

import random
import time
from dataclasses import dataclass

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from stoker.chat.grammar.spec import GrammarSpec
from stoker.errors import StokerError

# llguidance's default for one mask. Free text in a recursive GBNF grammar takes a few for each token of the vocabulary.
_LEAST_PARSER_ITEMS = 50_000
_WALKS, _WALK_TOKENS = 3, 64
_WALK_SECONDS = 0.04  # of CPU time, after which a walk takes no further step


@dataclass(frozen=True)
class Vocabulary:
    tokens: LLTokenizer
    # Sets of tokens, a bit for each as in a mask:
    ends: int
    closers: int  # the quote and the special tokens, which end free text


def load_vocabulary(tokenizer_json: str, size: int, end_ids: list[int]) -> Vocabulary:
    tokens = LLTokenizer(tokenizer_json, size, end_ids)
    closers = {*tokens.greedy_tokenize('"'), *filter(tokens.is_special_token, range(size))}
    return Vocabulary(tokens, sum(1 << id_ for id_ in end_ids), sum(1 << id_ for id_ in closers))


def new_matcher(tokens: LLTokenizer, grammar: str) -> LLMatcher:
    limits = LLParserLimits(step_max_items=max(_LEAST_PARSER_ITEMS, 16 * tokens.vocab_size), verbose_errors=False)
    return LLMatcher(tokens, grammar, log_level=0, limits=limits)


def error_of(matcher: LLMatcher) -> str | None:
    return matcher.get_error().strip().partition("\n")[0][:300] if matcher.is_error() else None


def vet(vocabulary: Vocabulary, grammar_spec: GrammarSpec) -> str:
    """Returns the grammar in Lark, or raises if it cannot be used.

    llguidance builds its lexer as the answer goes, so a grammar that compiles may still fail, or take gigabytes, some
    tokens later. Random walks look for that. A grammar that fails on only some of them can still give answers.
    """
    grammar = grammar_spec.write(vocabulary.tokens)
    matcher = new_matcher(vocabulary.tokens, grammar)
    mask = matcher.compute_bitmask()
    if error := error_of(matcher):
        raise StokerError(error)
    rng = random.Random(0)
    errors = [_walk(vocabulary, matcher, mask, rng) for _ in range(_WALKS)]
    if all(errors):
        raise StokerError(errors[0])
    return grammar


def _walk(vocabulary: Vocabulary, start: LLMatcher, mask: bytes, rng: random.Random) -> str | None:
    """Returns the error that it ran into, if any."""
    matcher, deadline = start.deep_copy(), time.process_time() + _WALK_SECONDS
    for _ in range(_WALK_TOKENS):
        allowed = int.from_bytes(mask, "little") & ~vocabulary.ends
        if not allowed or matcher.is_stopped() or time.process_time() > deadline:
            break
        closers = allowed & vocabulary.closers
        matcher.consume_token(_any_of(closers if closers and rng.random() < 0.5 else allowed, rng))
        mask = matcher.compute_bitmask()
    return error_of(matcher)


def _any_of(tokens: int, rng: random.Random) -> int:
    """The last of them up to a random place."""
    lowest = (tokens & -tokens).bit_length()
    return (tokens & ((1 << rng.randint(lowest, tokens.bit_length())) - 1)).bit_length() - 1
