"""Grammars for the dialects that write parameters one by one: a string as raw text, and anything else as JSON.

Each `*_value` function writes the grammar for one parameter's value, including the marker `end` that closes it.
"""

from collections.abc import Callable

from stoker.chat.conversation import Tool
from stoker.chat.grammar.lark import LarkWriter, literal, one_of
from stoker.chat.tool_schema import alternatives, choices, definitions_for, is_required, properties, types
from stoker.errors import StokerError

STRING_RULES = {"pattern", "format", "minLength", "maxLength"}  # keywords that are not enforced on raw text


def all_parameters(tool: Tool, parameter: Callable[[str], str], any_parameter: str) -> str:
    """Joins the grammars that `parameter` writes for each key. A tool with no schema repeats `any_parameter`."""
    if not (schema := tool.parameters):
        return f"({any_parameter})*"
    return " ".join(f"({parameter(key)})" + ("" if is_required(schema, key) else "?") for key in properties(schema))


def any_value(lark: LarkWriter, tool: Tool, key: str, end: str) -> str:
    return text_value(lark, tool, key, end) if "string" in types(tool, key) else json_value(lark, tool, key, end)


def json_value(lark: LarkWriter, tool: Tool, key: str, end: str) -> str:
    root = tool.parameters
    schema = given if isinstance(given := properties(root)[key], dict) else {}
    return f"{lark.json(definitions_for(schema, root) | schema)} {lark.marker(end)}"


def text_value(lark: LarkWriter, tool: Tool, key: str, end: str, *, only_strings: bool = False) -> str:
    schemas = alternatives(properties(tool.parameters)[key], tool.parameters)
    if all(map(choices, schemas)):
        words = [word for schema in schemas for word in choices(schema) if isinstance(word, str) or not only_strings]
        return one_of(lark.marker((word if isinstance(word, str) else literal(word)) + end) for word in words)
    refuse_if_strict(tool, key, {rule for schema in schemas for rule in STRING_RULES & schema.keys()})
    return lark.through(end)


def refuse_if_strict(tool: Tool, key: str, rules: set[str]) -> None:
    """Raises if a strict tool's schema has any `rules`, which are keywords that the grammar would not enforce."""
    if tool.strict and rules:
        raise StokerError(f"This model's calls cannot be held to {min(rules)} in {tool.name}'s {key}. Turn strict off.")
