"""For the dialects that write a call's parameters one by one: a string as it is, and anything else as JSON."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from pydantic_core import from_json

from stoker.chat.conversation import Json, Tool
from stoker.chat.lark import Lark, literal, one_of
from stoker.errors import StokerError

STRING_RULES = {"pattern", "format", "minLength", "maxLength"}
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # as some templates wrote them in training


def properties(schema: Json) -> Json:
    return found if isinstance(found := schema.get("properties"), dict) else {}


def alternatives(schema: Any, root: Json) -> list[Json]:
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


def choices(schema: Json) -> list[Any]:
    return [schema["const"]] if "const" in schema else enum if isinstance(enum := schema.get("enum"), list) else []


def is_required(schema: Json, key: str) -> bool:
    return isinstance(required := schema.get("required"), list) and key in required


def types(tool: Tool | None, key: str) -> list[Any]:
    root = tool.parameters if tool else {}
    found: list[Any] = []
    for each in alternatives(properties(root).get(key), root):
        found += each["type"] if isinstance(each.get("type"), list) else [each.get("type")]
        found += ["string" for choice in choices(each) if isinstance(choice, str)]
    return found


def typed(text: str, allowed: list[Any]) -> Any:
    """A value that does not fit its type stays text, for the tool to refuse."""
    with suppress(ValueError):
        value = from_json(_PYTHON_WORDS.get(text.strip(), text), allow_inf_nan=False)
        kind = {type(None): "null", list: "array", dict: "object"}.get(type(value))
        if "string" not in allowed or (kind and kind in allowed):
            return value
    return text


def in_order(tool: Tool, parameter: Callable[[str], str], any_parameter: str) -> str:
    """The grammar for all its parameters, from that for the one with a given key."""
    if not (schema := tool.parameters):
        return f"({any_parameter})*"
    return " ".join(f"({parameter(key)})" + ("" if is_required(schema, key) else "?") for key in properties(schema))


def any_value(lark: Lark, tool: Tool, key: str, end: str) -> str:
    """This grammar and the next two take in the marker that ends the value."""
    return text_value(lark, tool, key, end) if "string" in types(tool, key) else json_value(lark, tool, key, end)


def json_value(lark: Lark, tool: Tool, key: str, end: str) -> str:
    root = tool.parameters
    schema = properties(root)[key]
    definitions = {name: root[name] for name in ("$defs", "definitions") if name in root}
    return f"{lark.json(definitions | (schema if isinstance(schema, dict) else {}))} {lark.marker(end)}"


def text_value(lark: Lark, tool: Tool, key: str, end: str, *, only_strings: bool = False) -> str:
    schemas = alternatives(properties(tool.parameters)[key], tool.parameters)
    if all(map(choices, schemas)):
        words = [word for each in schemas for word in choices(each) if isinstance(word, str) or not only_strings]
        return one_of(lark.marker((word if isinstance(word, str) else literal(word)) + end) for word in words)
    refuse_if_strict(tool, key, {rule for each in schemas for rule in STRING_RULES & each.keys()})
    return lark.through(end)


def refuse_if_strict(tool: Tool, key: str, rules: set[str]) -> None:
    """`rules` are keywords that the grammar leaves out."""
    if tool.strict and rules:
        raise StokerError(f"This model's calls cannot be held to {min(rules)} in {tool.name}'s {key}. Turn strict off.")
