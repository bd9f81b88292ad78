"""GBNF grammars accept exactly what they describe, with Python's `re` and `json` as the references."""

import itertools
import json
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from llguidance import LLMatcher, LLTokenizer

from stoker import Sampling, StokerError
from stoker.chat.conversation import Tool
from stoker.chat.grammar.gbnf import as_lark
from stoker.chat.grammar.lark import LarkWriter
from stoker.chat.grammar.spec import AnswerConstraints
from stoker.engine.constraint import Constraint, grammar_of
from tests.chat.test_format import TOOLS, allows
from tests.support.models.chat_models import ANSWERS, CALLS

BYTES = LLTokenizer("byte")
RECURSION = '\nunused ::= "a" unused?'  # in a recursive grammar, every character becomes a lexeme


def accepted(grammar, texts, opening=""):
    matcher = LLMatcher(BYTES, grammar, log_level=0)
    assert not matcher.is_error(), matcher.get_error()
    trials = ((text, matcher.deep_copy()) for text in texts)
    return [text for text, each in trials if each.consume_tokens([*(opening + text).encode()]) and each.is_accepting()]


@pytest.mark.parametrize("more", ["", RECURSION], ids=["regular", "recursive"])
@pytest.mark.parametrize(
    ("gbnf", "regex", "alphabet"),
    [
        ('root ::= word "s"\nword ::= [a-z]+', "[a-z]+s", "as1"),
        ('root ::= ws "\\n" # a comment\nws ::= [ \\n]*', "[ \n]*\n", " \na"),
        ('root ::= start\nstart ::= | "ab" | "abc" "a"?', "|ab|abca?", "abc"),
        ('root ::= "\\u00e9\\x41" | "\\[" "\\"" | "/#"', 'éA|\\["|/#', 'éA["/#'),
        ("root ::= [-+a-c^]{2} [a-]", "[-+a-c^]{2}[a-]", "-+b^,a"),
        ("root ::= [^\\]\\x00-\\x1F&&]{1, 2}", "[^\\]\0-\x1f&]{1,2}", "]\n&é"),
        ('root ::= my-Rule{2,}\nmy-Rule ::= (\n  "a" .\n)', "(?s)(a.){2,}", "a\nb"),
    ],
)
def test_gbnf_accepts_the_same_texts_as_the_equivalent_regex(gbnf, regex, alphabet, more):
    lark = LarkWriter(BYTES)
    alone, nested = as_lark(gbnf + more), lark.grammar(f'"!" {lark.nested(gbnf + more)}')
    texts = ["".join(each) for length in range(5) for each in itertools.product(alphabet, repeat=length)][:400]
    expected = [text for text in texts if re.fullmatch(regex, text)]
    assert expected and accepted(alone, texts) == expected
    assert accepted(nested, texts, "!") == expected


def is_json(text):
    with suppress(ValueError):
        return json.loads(text) is not None
    return False


def test_recursive_grammar_accepts_the_lists_that_json_does():
    texts = list(map("".join, itertools.product("[],", repeat=7)))
    assert accepted(as_lark('root ::= "[" (root ("," root)*)? "]"'), texts) == list(filter(is_json, texts)) != []


def test_free_text_in_a_recursive_grammar_stays_within_the_parsers_limit(formats):
    """Every token of the vocabulary is parsed, which is more work than llguidance allows by default."""
    tokenizer, grammar = formats("granite").tokenizer, 'root ::= text "END" | "(" root ")"\ntext ::= (a | b | c)*\n'
    grammar += "a ::= .\nb ::= [^x]\nc ::= [^y]"
    with ThreadPoolExecutor(1) as thread:
        constraint = Constraint(grammar_of(Sampling(grammar=grammar), tokenizer.grammars), thread)
        for token in tokenizer.encode("hello there", 99):
            constraint.advance(token)
            assert any(constraint.mask.result()) and not constraint.error


def test_gbnf_applies_after_reasoning_and_still_allows_calls(formats, dialect):
    answers = *map(ANSWERS[dialect].format, ("((yes))", "(yes", "Yes.")), CALLS[dialect]
    constraints = AnswerConstraints(grammar='root ::= "yes" | "(" root ")"')
    assert [allows(formats(dialect), each, constraints) for each in answers] == [True, False, False, True]


def test_allowed_tools_are_optional_and_no_other_can_be_called(formats, dialect):
    tools, answers = [*TOOLS, Tool("other")], (ANSWERS[dialect].format("No."), CALLS[dialect])
    for name, expected in (("weather", [True, True]), ("other", [True, False])):
        constraints = AnswerConstraints(allowed_tools=frozenset([name]))
        assert [allows(formats(dialect), each, constraints, tools) for each in answers] == expected


@pytest.mark.parametrize(
    ("gbnf", "named"), [('start ::= "a"', "'root'"), ("root ::= b", "'b'"), ('root ::= "a', "at '\"a'")]
)
def test_invalid_gbnf_error_names_the_mistake(gbnf, named):
    with pytest.raises(StokerError, match=named):
        as_lark(gbnf)
