"""Gemma 4: `<|tool_call>call:F{K:<|"|>V<|"|>}<tool_call|>`, and reasoning in a channel named `thought`.

Arguments are like JSON with sorted, bare keys, no spaces, and raw strings between a quote token.
"""

import json
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from stoker.chat import tool_schema
from stoker.chat.control import as_control_tokens
from stoker.chat.conversation import Json, Message, Tool
from stoker.chat.dialects import gemma4_prompt, parameters
from stoker.chat.dialects.base import Calls, Dialect, PromptState
from stoker.chat.grammar.lark import Lark, literal, one_of
from stoker.chat.parsing import families
from stoker.errors import StokerError

_CALL, _END_CALL, _QUOTE, _CHANNEL = "<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>"
_UNENFORCED = parameters.STRING_RULES | {
    *("$ref", "anyOf", "oneOf", "allOf"),  # at the top, since further in they are resolved first
    *("not", "if", "uniqueItems", "prefixItems", "contains", "unevaluatedItems", "unevaluatedProperties"),
    *("patternProperties", "propertyNames", "minProperties", "maxProperties", "dependentRequired", "dependentSchemas"),
}


class Gemma4(Dialect):
    signature, has_calls, orders_results = _CALL, True, True
    thoughts, syntax = families.GEMMA_THOUGHTS, families.GEMMA
    call_markers, call_end, inner_markers = (_CALL,), _END_CALL, (_QUOTE,)
    stop_markers = "<turn|>", "<|tool_response>"
    think, end_think = f"{_CHANNEL}thought", "<channel|>"

    @property
    def markers(self) -> tuple[str, ...]:
        return _CHANNEL, *super().markers

    def for_template(self, messages: list[Message], tools: Sequence[Tool]) -> tuple[list[Json], list[Json]]:
        declared = list(map(gemma4_prompt.declared, tools))
        return super().for_template(list(gemma4_prompt.with_text_apart(messages)), declared)

    def mended(self, prompt: str) -> str:
        return gemma4_prompt.with_text_in_place(prompt)

    def answer_opening(self, prompt_state: PromptState) -> str:
        return as_control_tokens(self.end_think) if prompt_state.is_reasoning else ""

    def calls(self, lark: Lark, tools: Sequence[Tool], many: bool) -> Calls:
        named = (f"{literal(f'call:{tool.name}')} {_Arguments(lark, tool).grammar()}" for tool in tools)
        rest = lark.rule(f"{one_of(named)} {lark.marker(_END_CALL)}")
        return Calls(_CALL, f"{rest} ({lark.marker(_CALL)} {rest})*" if many else rest)


def _written(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_written(value[key])}" for key in sorted(value, key=str.lower)) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_written, value)) + "]"
    return _QUOTE + value + _QUOTE if isinstance(value, str) else json.dumps(value)


class _Arguments:
    """The grammar for a tool's schema in that notation."""

    def __init__(self, lark: Lark, tool: Tool) -> None:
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
        return one_of(self._rule(each, key) for each in found) if found else self._anything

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
        """From the last to the first: those from here on, if they open the object and if they follow another."""
        opening = following = ""
        for key in sorted(members := tool_schema.properties(schema), key=str.lower, reverse=True):
            member = self._lark.rule(f"{literal(key + ':')} {self._value(members[key], key)}")
            is_required = tool_schema.is_required(schema, key)
            opening = self._lark.rule(f"{member} {following}" + ("" if is_required else f" | {opening or literal('')}"))
            following = self._lark.rule(f'("," {member}){"" if is_required else "?"} {following}')
        return opening

    @cached_property
    def _string(self) -> str:
        return f"{self._lark.marker(_QUOTE)} {self._lark.through(_QUOTE)}"

    @cached_property
    def _anything(self) -> str:
        scalar = self._lark.json({"type": ["number", "boolean", "null"]})
        return self._lark.recursive(
            lambda value: one_of([self._string, scalar, _listed("[]", value), _listed("{}", _member(value))])
        )


def _member(value: str) -> str:
    return r'/[^{}\[\],:"<\s]+/ ":" ' + value


def _listed(brackets: str, item: str, least: object = None, most: object = None) -> str:
    least = least if isinstance(least, int) else 0
    more = f"{{{max(least - 1, 0)},{most - 1 if isinstance(most, int) else ''}}}"
    items = "" if most == 0 else item if most == 1 else f'{item} ("," {item}){more}'
    return f"{literal(brackets[0])} {f'({items})?' if items and not least else items} {literal(brackets[1])}"
