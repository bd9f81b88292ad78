"""Vetting refuses a schema or grammar that cannot end, or that has a costly part which a walk from its start misses."""

import random

import pytest
from llguidance import LLTokenizer

from stoker import StokerError
from stoker.chat.conversation import Tool
from stoker.chat.dialects import DIALECTS
from stoker.chat.dialects.base import PromptState
from stoker.chat.grammar import vetting
from stoker.chat.grammar.gbnf import as_lark
from stoker.chat.grammar.lark_parts import lark_parts
from stoker.chat.grammar.parts import rules_that_end
from stoker.chat.grammar.schema_parts import schema_parts
from stoker.chat.grammar.spec import AnswerConstraints, GrammarSpec

SELF, NULL = {"$ref": "#/$defs/d"}, {"type": "null"}
ENDLESS = {"type": "array", "minItems": 2, "maxItems": 3, "items": SELF}
COSTLY = "a?" * 1000  # the first mask of this regex exceeds llguidance's limit on the lexer's work


@pytest.fixture(autouse=True)
def without_time_limits(monkeypatch):
    """These tests vet in their own process, where the sandbox's timer would be fatal, and must not depend on speed."""
    monkeypatch.setattr("stoker.chat.grammar.sandbox.STEP_SECONDS", 0)
    monkeypatch.setattr(vetting, "_WALKING_SECONDS", 60)
    monkeypatch.setattr(vetting, "_PART_SECONDS", 60)


def vet(spec):
    tokens = LLTokenizer("byte")
    return vetting.vet(vetting.Vocabulary(tokens, 1 << tokens.eos_token, 1 << ord('"')), spec)


def with_optional(definition):
    return {"type": "object", "properties": {"a": SELF}, "$defs": {"d": definition}}


def requiring(schema, **keywords):
    return {"type": "object", "properties": {"next": schema}, "required": ["next"], **keywords}


def after_long_string(schema):
    """Returns an object with a value of this schema, which no walk from the object's start is long enough to reach."""
    properties = {"a": {"type": "string", "pattern": "^[xy]{100}$"}, "b": schema}
    return {"type": "object", "properties": properties, "required": ["a", "b"]}


def test_rules_that_end_matches_naive_iteration():
    rng = random.Random(0)
    for _ in range(200):
        rules = {n: [rng.choices(range(9), k=rng.randrange(1, 3)) for _ in range(rng.randrange(3))] for n in range(8)}
        expected = {8}  # which has no rule, and so is a terminal
        for _ in rules:
            expected |= {name for name, alternatives in rules.items() if any(map(expected.issuperset, alternatives))}
        assert rules_that_end(rules) == expected - {8}


@pytest.mark.parametrize(
    "definition",
    [
        ENDLESS,
        SELF,
        requiring(SELF),
        {"type": "array", "minItems": 2, "prefixItems": [NULL, SELF]},
        {"type": "object", "required": ["a"], "additionalProperties": SELF},
        {"type": "object", "minProperties": 1, "additionalProperties": SELF},
        {"anyOf": [ENDLESS, requiring(SELF)]},
        {"allOf": [{"type": "array"}, ENDLESS]},
        requiring({"$ref": "#/%24defs/d/properties/next"}),
    ],
)
def test_schema_without_finite_value_is_refused(definition):
    with pytest.raises(StokerError, match=r"defs/d.* no finite value"):
        schema_parts(with_optional(definition))


@pytest.mark.parametrize(
    "definition",
    [
        ENDLESS | {"minItems": 0},
        ENDLESS | {"type": ["array", "null"]},
        ENDLESS | {"prefixItems": [NULL, NULL]},
        requiring({"anyOf": [SELF, NULL]}),
        requiring({"$ref": "#"}),
        {"properties": {"next": SELF}, "required": ["next"]},  # with no type, a number fits it
    ],
)
def test_recursive_schema_with_finite_value_passes(definition):
    schema = with_optional(definition)
    schema["$defs"]["unused"] = requiring({"$ref": "#/$defs/unused"})
    assert vet(GrammarSpec(AnswerConstraints(json_schema=schema)))


@pytest.mark.parametrize(
    "grammar",
    [
        'root ::= "a" | "b" loop\nloop ::= "(" loop ")"',
        'start: "a" loop?\nloop: ("b" | "c") loop+ // ?\n  | (loop "d"?){2,3}',
        'start: loop\nloop[capture="]"]: "?" loop -> other\nother: "a"',
        'start: "a" | %lark {\nstart: loop\nloop: /a|b/ loop\n}\nloop: "a"',
    ],
)
def test_rule_that_cannot_end_is_refused(grammar):
    with pytest.raises(StokerError, match="loop' can never end"):
        lark_parts(as_lark(grammar))


@pytest.mark.parametrize("dialect", [None, DIALECTS["qwen-xml"]])
@pytest.mark.parametrize("length", [3, 500])
@pytest.mark.parametrize("after", ["!", ",!"])  # llguidance lets the stop's text also begin what follows it
def test_a_stop_that_is_forced_stays_in_the_answer(dialect, length, after):
    grammar = f'%llguidance {{}}\nstart: text "{after}"\ntext[stop=","]: /[a-z]{{0,{length}}}/'
    matcher = vetting.new_matcher(LLTokenizer("byte"), vet(GrammarSpec(AnswerConstraints(grammar=grammar), dialect)))
    for byte in b"a" * length + b",!":
        assert matcher.compute_bitmask()[byte // 8] >> byte % 8 & 1
        matcher.consume_token(byte)
    assert matcher.is_accepting() and not matcher.is_error()


@pytest.mark.parametrize(
    "body", ['"a" start?', '"a" (start ",")*', '"a" [start]', '"a" start{0,2}', '"a" start~0..2', '"a" start\n | "b"']
)
def test_recursive_grammar_that_can_end_passes(body):
    assert vet(GrammarSpec(AnswerConstraints(grammar=f'start: {body} # start\nunused: "a" unused\n%ignore " "')))


@pytest.mark.parametrize(
    "constraints",
    [
        {"regex": "[xy]{100}" + COSTLY},
        {"regex": f"{'x' * 100}(?:b|c{COSTLY})"},
        {"json_schema": after_long_string({"type": "string", "pattern": f"^x{COSTLY}$"})},
        {"json_schema": after_long_string({"anyOf": [requiring({"const": n}) for n in range(2100)]})},
        {"grammar": "root ::= [xy]{100} late\nlate ::= " + '"a"? ' * 1000},
        {"grammar": f"start: /[xy]{{100}}b{COSTLY}/"},
    ],
    ids=["after_repeat", "alternative", "pattern", "wide_union", "gbnf", "regex_in_lark"],
)
def test_costly_part_beyond_the_first_walks_is_refused(constraints):
    with pytest.raises(StokerError, match=r"too many expressions|max is 2000"):
        vet(GrammarSpec(AnswerConstraints(**constraints)))


@pytest.mark.parametrize("name", ["qwen-xml", "gemma4"])
@pytest.mark.parametrize(
    "schema",
    [with_optional(ENDLESS), after_long_string({"type": "array", "items": {"pattern": f"^x{COSTLY}$"}})],
    ids=["endless", "costly"],
)
def test_tool_with_unusable_schema_is_refused_if_strict_and_otherwise_takes_any_arguments(name, schema):
    def forced(tool):
        return vet(GrammarSpec(AnswerConstraints("required"), DIALECTS[name], PromptState(tools={"f": tool})))

    assert forced(Tool("f", parameters=schema)) == forced(Tool("f"))
    with pytest.raises(StokerError, match="in the tool 'f'"):
        forced(Tool("f", parameters=schema, strict=True))
