"""Qwen3.5 and later: `<tool_call><function=F><parameter=K>V</parameter></function></tool_call>`, a tag to a line.

A string is written as it is and anything else as JSON, so only the tool's schema tells "1" from 1.
"""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from pydantic_core import from_json

from stoker.chat.conversation import Call, Json, Message, Tool
from stoker.chat.dialects.qwen_json import QwenJson
from stoker.chat.lark import Lark, literal, one_of
from stoker.errors import StokerError

_FUNCTION = re.compile(r"\s*<function=([^>\n]+)>(.*)</function>\s*", re.DOTALL)
_PARAMETER = re.compile(r"\s*<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>(?=\s*(?:<parameter=|\Z))", re.DOTALL)
_END = "\n</parameter>\n"
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # as some of these templates wrote them in training
_STRING_RULES = {"pattern", "format", "minLength", "maxLength"}


class QwenXml(QwenJson):
    signature, body_start = "<function=", "<function="

    def for_template(self, messages: list[Message], tools: Sequence[Tool]) -> tuple[list[Json], list[Json]]:
        if not any(message.role == "user" for message in messages):  # which its templates insist on
            at = int(bool(messages) and messages[0].role == "system")
            messages = [*messages[:at], Message("user"), *messages[at:]]
        return super().for_template(messages, tools)

    def parse_calls(self, body: str, tools: Mapping[str, Tool]) -> list[Call]:
        if not (function := _FUNCTION.fullmatch(body)):
            raise ValueError("not a function")
        name, inside, at, values = function[1].strip(), function[2].rstrip(), 0, {}
        schema = tools[name].parameters if name in tools else {}
        while at < len(inside):
            if not (parameter := _PARAMETER.match(inside, at)):
                raise ValueError("not a parameter")
            key, at = parameter[1].strip(), parameter.end()
            values[key] = _typed(parameter[2], _types(_properties(schema).get(key), schema))
        return [Call.of(name, values)]

    def _body(self, lark: Lark, tools: Sequence[Tool]) -> str:
        def one(tool: Tool) -> str:
            required = tool.parameters.get("required")
            parameters = (
                f"({literal(f'<parameter={key}>' + chr(10))} {_value(lark, tool, key)})"
                + ("" if isinstance(required, list) and key in required else "?")
                for key in _properties(tool.parameters)
            )
            anything = f'("<parameter=" /[^>\\n]+/ ">\\n" {lark.through(_END)})*'
            inside = " ".join(parameters) if tool.parameters else anything
            return f'{literal(f"<function={tool.name}>")} "\\n" {inside} "</function>"'

        return one_of(map(one, tools))


def _properties(schema: Json) -> Json:
    return properties if isinstance(properties := schema.get("properties"), dict) else {}


def _alternatives(schema: Any, root: Json) -> list[Json]:
    """The schemas of which a value matches one. Each reference is followed once, since they may form a loop."""
    found, open_, followed = [], [schema], set()
    while open_:
        if not isinstance(each := open_.pop(), dict):
            continue
        if isinstance(path := each.get("$ref"), str) and path not in followed:
            followed.add(path)
            each = root
            for step in path.split("/")[1:]:
                each = each.get(step) if isinstance(each, dict) else None
            open_.append(each)
        elif isinstance(branches := each.get("anyOf") or each.get("oneOf") or each.get("allOf"), list):
            open_ += branches
        else:
            found.append(each)
    return found


def _choices(schema: Json) -> list[Any]:
    return [schema["const"]] if "const" in schema else enum if isinstance(enum := schema.get("enum"), list) else []


def _types(schema: Any, root: Json) -> list[Any]:
    types: list[Any] = []
    for each in _alternatives(schema, root):
        types += each["type"] if isinstance(each.get("type"), list) else [each.get("type")]
        types += ["string" for choice in _choices(each) if isinstance(choice, str)]
    return types


def _typed(text: str, types: list[Any]) -> Any:
    """A value that does not fit its type stays text, for the tool to refuse."""
    with suppress(ValueError):
        value = from_json(_PYTHON_WORDS.get(text.strip(), text), allow_inf_nan=False)
        kind = {type(None): "null", list: "array", dict: "object"}.get(type(value))
        if "string" not in types or (kind and kind in types):
            return value
    return text


def _value(lark: Lark, tool: Tool, key: str) -> str:
    root = tool.parameters
    schema = _properties(root)[key]
    if "string" not in _types(schema, root):
        definitions = {name: root[name] for name in ("$defs", "definitions") if name in root}
        return f"{lark.json(definitions | (schema if isinstance(schema, dict) else {}))} {literal(_END)}"
    alternatives = _alternatives(schema, root)
    if all(map(_choices, alternatives)):
        words = [choice for each in alternatives for choice in _choices(each)]
        return one_of(literal((word if isinstance(word, str) else literal(word)) + _END) for word in words)
    if tool.strict and (rules := {rule for each in alternatives for rule in _STRING_RULES & each.keys()}):
        raise StokerError(f"This model's calls cannot be held to {min(rules)} in {tool.name}'s {key}. Turn strict off.")
    return lark.through(_END)
