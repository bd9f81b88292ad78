"""Reads a tool's JSON schema. These functions accept a schema of any shape, and never raise for a malformed one."""

import json
import re
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

import jsonschema_rs

from stoker.chat.conversation import Json, Tool

_REFERENCE = re.compile(r'"\$ref": "([^"]*)"')


def properties(schema: Json) -> Json:
    return found if isinstance(found := schema.get("properties"), dict) else {}


def resolve(reference: Any, root: Json) -> Any:
    """Returns what a `$ref` such as `#/$defs/Place` points to, or None if it is not a JSON pointer into `root`."""
    if not isinstance(reference, str):
        return None
    start, *steps = unquote(reference).split("/")
    with suppress(LookupError, TypeError, ValueError):
        target: Any = root
        for step in steps:
            target = target[int(step) if isinstance(target, list) else step.replace("~1", "/").replace("~0", "~")]
        return target if start == "#" else None
    return None


def definitions_for(schema: Json, root: Json) -> Json:
    """Returns the definitions of `root` that `schema` leads to. With all, each parameter would be its tool's size."""
    sections = {name: root[name] for name in ("$defs", "definitions") if isinstance(root.get(name), dict)}
    used: Json = {}
    unread = [schema]
    while unread:
        for reference in _REFERENCE.findall(json.dumps(unread.pop())):
            match reference.split("/"):
                case ["#", section, name, *_] if name in sections.get(section, ()):
                    if name not in used.setdefault(section, {}):
                        used[section][name] = sections[section][name]
                        unread.append(sections[section][name])
                case _:  # an anchor, or a name with escapes
                    return sections
    return used


def alternatives(schema: Any, root: Json) -> list[Json]:
    """Flattens references and unions into the schemas of which a value must match one.

    Each reference is followed once, since references may form a loop.
    """
    found, unread, followed = [], [schema], set()
    while unread:
        if not isinstance(inner := unread.pop(), dict):
            continue
        if isinstance(reference := inner.get("$ref"), str) and reference not in followed:
            followed.add(reference)
            unread.append(resolve("#" + reference.partition("#")[2], root))  # the schema's own URL may come first
        elif isinstance(branches := inner.get("anyOf") or inner.get("oneOf") or inner.get("allOf"), list):
            unread += branches
        else:
            found.append(inner)
    return found


def choices(schema: Json) -> list[Any]:
    """Returns the values that `const` or `enum` lists, or an empty list if the schema has neither."""
    return [schema["const"]] if "const" in schema else enum if isinstance(enum := schema.get("enum"), list) else []


def is_required(schema: Json, key: str) -> bool:
    return isinstance(required := schema.get("required"), list) and key in required


def types(tool: Tool, key: str) -> list[Any]:
    """Returns the JSON types that the parameter `key` may have. None stands for an alternative that names no type."""
    root = tool.parameters
    found: list[Any] = []
    for schema in alternatives(properties(root).get(key), root):
        found += schema["type"] if isinstance(schema.get("type"), list) else [schema.get("type")]
        found += ["string" for choice in choices(schema) if isinstance(choice, str)]
    return found


def is_valid(arguments: Any, schema: Json) -> bool:
    """Validates with native code, so a client's schema must go through `Grammars.is_valid`, which uses the sandbox."""
    with suppress(ValueError, jsonschema_rs.ReferencingError):
        return jsonschema_rs.is_valid(schema, arguments, offline=True)
    return False
