"""Simplifies a tool's JSON schema for the templates that write it in a notation of their own.

Those templates know only a few keywords. So references are replaced by what they name, the many ways to say "this type,
or null" become one, and the dialect writes out the keywords that remain as a note. Grammars never use the result.
"""

import json
import re
from collections.abc import Collection, Iterable
from dataclasses import replace
from typing import Any

from stoker.chat.cancellation import stop_if_cancelled
from stoker.chat.conversation import Json, Tool
from stoker.chat.tool_schema import resolve

# References may form loops, or double a schema's size at each step. Beyond these limits they stay references.
_MAX_GROWTH = 8  # as a multiple of the schema's own size
_MAX_DEPTH = 24
_DEFINITIONS = ("$defs", "definitions")
_FOR_VALIDATORS = {"$schema", "$id", *_DEFINITIONS}
_TYPE_NAMES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}


def simplified(tool: Tool) -> Json:
    """Returns the tool's schema, in which these keywords have one form at every depth, wherever they occur.

    `type` is one name, `description` is text, `enum` is a list, `nullable` stands for a null alternative, `anyOf` lists
    two or more simplified schemas, `items` is one, `properties` maps to them, and `required` lists names. A keyword in
    any other form is moved into `allOf`, which only `note` shows.
    """
    root = tool.parameters
    # The outermost title is only the name of the class that the schema was made from.
    untitled = {key: value for key, value in root.items() if key != "title"}
    schema = _Simplifier(root).simplified(untitled, ("#",), 0)
    if '"$ref"' in json.dumps(schema):
        schema |= {key: root[key] for key in _DEFINITIONS if key in root}
    return schema


def with_only_properties(tool: Tool) -> Tool:
    """Returns the tool for a template that shows only its properties, such as Qwen3-Coder's first.

    References are resolved, and the other outermost keywords move into the tool's description.
    """
    schema = simplified(tool)
    parameters: Json = {key: schema.pop(key) for key in ("type", "properties", "required") if key in schema}
    return replace(tool, description=described(tool.description, note(schema, ())), parameters=parameters)


def described(description: str, remark: str) -> str:
    return f"{description} ({remark})" if description and remark else description or remark


def note(schema: Json, shown: Collection[str]) -> str:
    """Returns the keywords that the template does not show, as in `minimum: 1, default: 5`."""
    return ", ".join(f"{key}: {as_json(value)}" for key, value in schema.items() if key not in shown)


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


class _Simplifier:
    def __init__(self, root: Json) -> None:
        self._root = root
        self._spare_characters = _MAX_GROWTH * len(json.dumps(root))
        self._sizes: dict[int, int] = {}  # the length of each reference's target as JSON, by the target's id()

    def simplified(self, schema: Any, within: tuple[str, ...], depth: int) -> Json:
        """Simplifies one schema. `within` lists the references that led to it, so that a loop is not followed."""
        stop_if_cancelled()
        if schema is True:
            return {}
        if not isinstance(schema, dict) or depth > _MAX_DEPTH:
            return {"allOf": [schema]}

        def inner(subschema: Any) -> Json:
            return self.simplified(subschema, within, depth + 1)

        own: Json = {}
        parts: list[Json] = []  # further schemas that a value must also match
        for key, value in schema.items():
            match key, value:
                case "$ref", str() if value not in within and (target := self._target(value)) is not None:
                    named = self.simplified(target, (*within, value), depth + 1)
                    parts.append(_without_title(named, value.rpartition("/")[2]))
                case "allOf", list():
                    parts += map(inner, value)
                case (("anyOf" | "oneOf"), [_, *_]):
                    parts.append(_union(list(map(inner, value))))
                case "type", [_, *_] if all(isinstance(name, str) for name in value):
                    parts.append(_union([{"type": name} for name in value]))
                case "const", _:
                    parts.append({"enum": [value]})
                case "properties", dict():
                    own[key] = {name: _without_title(inner(member), name) for name, member in value.items()}
                case (("items" | "additionalProperties"), dict()):
                    own[key] = inner(value)
                case "items", list():  # a tuple, as it was written before 2020
                    own["prefixItems"] = list(map(inner, value))
                case "additionalProperties", bool():
                    pass  # a model is expected to keep to the properties that it is shown
                case (("type" | "description"), str()) | ("enum", [_, *_]):
                    own[key] = value
                case "required", list() if all(isinstance(name, str) for name in value):
                    own[key] = value
                case (("type" | "description" | "enum" | "required" | "properties" | "items" | "anyOf" | "allOf"), _):
                    parts += [] if value is None else [{"allOf": [{key: value}]}]
                case _ if key not in _FOR_VALIDATORS:
                    own[key] = value
        return _with_type(_merged([own, *parts]))

    def _target(self, reference: str) -> Any:
        """Returns what the reference names, or None if it leads nowhere or would make the schema grow too much."""
        target = resolve(reference, self._root)
        if id(target) not in self._sizes:
            self._sizes[id(target)] = len(json.dumps(target))
        if target is None or self._sizes[id(target)] > self._spare_characters:
            return None
        self._spare_characters -= self._sizes[id(target)]
        return target


def _union(branches: list[Json]) -> Json:
    others = [branch for branch in branches if branch != {"type": "null"}] or branches[:1]
    nullable = {"nullable": True} if len(others) < len(branches) else {}
    if len(others) == 1:
        return others[0] | nullable
    if all(branch.keys() - {"type"} == {"enum"} for branch in others):
        return {"enum": [choice for branch in others for choice in branch["enum"]]} | nullable
    return {"anyOf": others} | nullable


def _merged(parts: Iterable[Json]) -> Json:
    """Returns one schema that requires all that the parts require. Keywords that conflict go into `allOf`."""
    values: dict[str, list[Any]] = {}
    for part in parts:
        for key, value in part.items():
            values.setdefault(key, []).append(value)
    merged: Json = {}
    conflicts = [conflict for listed in values.pop("allOf", []) for conflict in listed]
    for key, given in values.items():
        if key == "properties":
            members: dict[str, list[Json]] = {}
            for name, member in (item for declared in given for item in declared.items()):
                members.setdefault(name, []).append(member)
            merged[key] = {name: group[0] if len(group) == 1 else _merged(group) for name, group in members.items()}
        elif key == "required":
            merged[key] = list(dict.fromkeys(name for names in given for name in names))
        elif key == "description":
            merged[key] = "\n".join(dict.fromkeys(given))
        else:
            merged[key] = given[0]
            conflicts += [{key: other} for other in given[1:] if other != given[0]]
    return merged | ({"allOf": conflicts} if conflicts else {})


def _with_type(schema: Json) -> Json:
    """Names the type where other keywords imply it."""
    implied = {_TYPE_NAMES.get(type(choice)) for choice in schema.get("enum", []) if choice is not None}
    implied |= {name for key, name in (("properties", "object"), ("items", "array")) if key in schema}
    return {"type": implied.pop()} | schema if len(implied) == 1 and None not in implied else schema


def _without_title(schema: Json, name: str) -> Json:
    """Drops a title that only repeats the name, such as Pydantic gives to everything."""
    title, name = (re.sub(r"[\W_]", "", str(text)).lower() for text in (schema.get("title"), name))
    return {key: value for key, value in schema.items() if key != "title" or title != name}
