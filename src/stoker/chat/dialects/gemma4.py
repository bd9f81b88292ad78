"""Gemma 4: `<|tool_call>call:F{K:<|"|>V<|"|>}<tool_call|>`, and reasoning in a channel named `thought`.

Arguments look like JSON, but keys are sorted and unquoted, there are no spaces, and strings are raw text between two
quote tokens.
"""

import json
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from stoker.chat import tool_schema
from stoker.chat.control import as_control_tokens
from stoker.chat.conversation import Json, Message, Tool
from stoker.chat.dialects import gemma4_prompt, parameters
from stoker.chat.dialects.base import CallsGrammar, Dialect, PromptState
from stoker.chat.grammar.lark import LarkWriter, literal, one_of
from stoker.chat.parsing.cursor import any_of
from stoker.chat.parsing.json_values import GEMMA_END_CALL, GEMMA_QUOTE
from stoker.chat.parsing.syntax import BLANKS, NAME, CallSyntax, patterns
from stoker.chat.parsing.thoughts import GEMMA_CHANNEL, GEMMA_THOUGHTS
from stoker.errors import StokerError

_CALL = "<|tool_call>"
_SYNTAX = CallSyntax(
    openers=any_of(_CALL),
    closers=any_of(GEMMA_END_CALL),
    last_closer=GEMMA_END_CALL,
    heads=patterns(rf"call:(?P<name>{NAME})(?={BLANKS}[{{(])"),
)
# The keywords that our grammar for this notation ignores, so that a strict tool cannot have them.
_UNENFORCED = parameters.STRING_RULES | {
    *("$ref", "anyOf", "oneOf", "allOf"),  # only in the outermost schema: deeper ones are resolved first
    *("not", "if", "uniqueItems", "prefixItems", "contains", "unevaluatedItems", "unevaluatedProperties"),
    *("patternProperties", "propertyNames", "minProperties", "maxProperties", "dependentRequired", "dependentSchemas"),
}


class Gemma4(Dialect):
    signature, thoughts, syntax, orders_results = _CALL, GEMMA_THOUGHTS, _SYNTAX, True
    call_markers = _CALL, GEMMA_QUOTE, GEMMA_END_CALL
    stop_markers = "<turn|>", "<|tool_response>"

    @property
    def markers(self) -> tuple[str, ...]:
        return GEMMA_CHANNEL, *super().markers

    def for_template(self, messages: list[Message], tools: Sequence[Tool]) -> tuple[list[Json], list[Json]]:
        declared = list(map(gemma4_prompt.for_template, tools))
        return super().for_template(list(gemma4_prompt.with_text_apart(messages)), declared)

    def repair_prompt(self, prompt: str) -> str:
        return gemma4_prompt.with_text_in_place(prompt)

    def answer_opening(self, prompt_state: PromptState) -> str:
        return as_control_tokens(self.thoughts.closing) if prompt_state.is_reasoning else ""

    def calls(self, lark: LarkWriter, tools: Sequence[Tool], many: bool) -> CallsGrammar:
        named = (f"{literal(f'call:{tool.name}')} {_Arguments(lark, tool).grammar()}" for tool in tools)
        rest = lark.rule(f"{one_of(named)} {lark.marker(GEMMA_END_CALL)}")
        return CallsGrammar(_CALL, f"{rest} ({lark.marker(_CALL)} {rest})*" if many else rest)


def _written(value: Any) -> str:
    """Returns a JSON value in Gemma's notation."""
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_written(value[key])}" for key in sorted(value, key=str.lower)) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_written, value)) + "]"
    return GEMMA_QUOTE + value + GEMMA_QUOTE if isinstance(value, str) else json.dumps(value)


class _Arguments:
    """Writes the grammar for a tool's arguments in Gemma's notation. Each `key` names a parameter, for errors."""

    def __init__(self, lark: LarkWriter, tool: Tool) -> None:
        self._lark, self._tool = lark, tool
        self._rules: dict[int, str] = {}  # by the schema's identity, since references may lead back to it

    def grammar(self) -> str:
        try:
            return self._of_type("object", self._tool.parameters, "arguments")
        except RecursionError:
            raise StokerError(f"The schema of {self._tool.name} is nested too deeply to enforce.") from None

    def _value(self, schema: Any, key: str) -> str:
        if isinstance(schema, dict) and isinstance(parts := schema.get("allOf"), list) and len(parts) > 1:
            parameters.refuse_if_strict(self._tool, key, {"allOf"})
        found = tool_schema.alternatives(schema, self._tool.parameters)
        return one_of(self._rule(alternative, key) for alternative in found) if found else self._anything

    def _rule(self, schema: Json, key: str) -> str:
        def expression(name: str) -> str:
            self._rules[id(schema)] = name
            if choices := tool_schema.choices(schema):
                return one_of(self._lark.marker(_written(choice)) for choice in choices)
            if not (kinds := schema.get("type") or ("properties" in schema and "object")):
                parameters.refuse_if_strict(self._tool, key, _UNENFORCED & schema.keys())
                return self._anything
            return one_of(self._of_type(kind, schema, key) for kind in (kinds if isinstance(kinds, list) else [kinds]))

        return self._rules.get(id(schema)) or self._lark.recursive(expression)

    def _of_type(self, kind: Any, schema: Json, key: str) -> str:
        parameters.refuse_if_strict(self._tool, key, _UNENFORCED & schema.keys())
        if kind == "string":
            return self._string
        if kind == "array":
            return _listed("[]", self._value(schema.get("items"), key), schema.get("minItems"), schema.get("maxItems"))
        if kind != "object":
            return self._lark.json(schema | {"type": kind})  # which also refuses a type that does not exist
        if tool_schema.properties(schema) or (others := schema.get("additionalProperties")) is False:
            return f'"{{" {self._members(schema)} "}}"'
        return _listed("{}", _member(self._value(others, key)))

    def _members(self, schema: Json) -> str:
        """Writes an object's properties, working back from the last, since any optional one may be left out.

        `opening` and `following` both match the properties from the current one on: `opening` if none came before,
        and `following`, which starts with a comma, if one did.
        """
        opening = following = ""
        for key in sorted(members := tool_schema.properties(schema), key=str.lower, reverse=True):
            member = self._lark.rule(f"{literal(key + ':')} {self._value(members[key], key)}")
            is_required = tool_schema.is_required(schema, key)
            opening = self._lark.rule(f"{member} {following}" + ("" if is_required else f" | {opening or literal('')}"))
            following = self._lark.rule(f'("," {member}){"" if is_required else "?"} {following}')
        return opening

    @cached_property
    def _string(self) -> str:
        return f"{self._lark.marker(GEMMA_QUOTE)} {self._lark.through(GEMMA_QUOTE)}"

    @cached_property
    def _anything(self) -> str:
        scalar = self._lark.json({"type": ["number", "boolean", "null"]})
        return self._lark.recursive(
            lambda value: one_of([self._string, scalar, _listed("[]", value), _listed("{}", _member(value))])
        )


def _member(value: str) -> str:
    return r'/[^{}\[\],:"<\s]+/ ":" ' + value


def _listed(brackets: str, item: str, least: object = None, most: object = None) -> str:
    """Writes the grammar for between `least` and `most` items in brackets, with commas between them."""
    least = least if isinstance(least, int) else 0
    more = f"{{{max(least - 1, 0)},{most - 1 if isinstance(most, int) else ''}}}"
    items = "" if most == 0 else item if most == 1 else f'{item} ("," {item}){more}'
    return f"{literal(brackets[0])} {f'({items})?' if items and not least else items} {literal(brackets[1])}"
