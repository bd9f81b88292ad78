"""Keeps what gpt-oss's template would lose: much of a tool's schema, a message's later calls, and text beside calls."""

import re
from collections.abc import Iterator
from dataclasses import replace

from stoker.chat.control import NONCE, as_control_tokens
from stoker.chat.conversation import Json, Message, Tool
from stoker.chat.dialects.schemas import as_json, note, simplified

_PREAMBLE = as_control_tokens("<preamble>")  # our own tag, which is gone from the finished prompt
_BODY = rf"(?:(?!{NONCE}).)*+{NONCE}<\|end\|>"
_USER, _ANALYSIS, _COMMENTARY = (
    as_control_tokens(f"<|start|>{header}<|message|>")
    for header in ("user", "assistant<|channel|>analysis", "assistant<|channel|>commentary")
)
_PREAMBLE_AS_USER_TEXT = re.compile(
    f"{re.escape(_USER)}{_PREAMBLE}(?P<body>{_BODY})(?P<analysis>{re.escape(_ANALYSIS)}{_BODY})?", re.DOTALL
)
_SCALARS = {"string": "string", "integer": "number", "number": "number", "boolean": "boolean"}
_INDENT = "    "


def one_call_per_message(messages: list[Message]) -> Iterator[Message]:
    """Gives each call a message of its own, followed by its results.

    The template shows only a message's first call, and takes each result to answer the latest call. It also cannot show
    a preamble, which is the text that comes with a call, so that passes through the template as a user's message.
    """
    results: dict[tuple[int, str], list[Message]] = {}  # by the index of the assistant's message, and the call's id
    answer = -1
    for at, message in enumerate(messages):
        if message.role == "assistant":
            answer = at
        elif message.role == "tool":
            results.setdefault((answer, message.call_id), []).append(message)
    for at, message in enumerate(messages):
        if message.calls and message.text:
            yield Message("user", _PREAMBLE + message.text)
        elif not message.calls and message.role != "tool":
            yield message
        for number, call in enumerate(message.calls):
            yield Message("assistant", reasoning="" if number else message.reasoning, calls=[call])
            yield from results.get((at, call.id), [])


def with_preambles_in_place(prompt: str) -> str:
    """Turns each preamble into the assistant's message on the commentary channel, between its analysis and its call."""
    return _PREAMBLE_AS_USER_TEXT.sub(lambda found: (found["analysis"] or "") + _COMMENTARY + found["body"], prompt)


def for_template(tool: Tool) -> Tool:
    """Returns the tool with our own TypeScript type for each parameter that the template would not show whole."""
    schema = simplified(tool)
    given = tool.parameters.get("properties")
    properties = {
        name: _parameter(member, given.get(name) if isinstance(given, dict) else None)
        for name, member in schema.get("properties", {}).items()
    }
    remark = note(schema, {"type", "properties", "required"} if _requires_known(schema) else {"type", "properties"})
    description = "\n// ".join(filter(None, (tool.description, remark)))
    return replace(
        tool, description=description, parameters={"properties": properties, "required": schema.get("required", [])}
    )


def _parameter(schema: Json, given: object) -> Json:
    """Returns what the template gets for one parameter. `schema` is the simplified form of the client's `given`."""
    beside_type = {key: schema[key] for key in ("description", "default") if key in schema}
    rest = {key: value for key, value in schema.items() if key not in beside_type}
    if isinstance(given, dict) and given.keys() <= {"type", *beside_type} and "allOf" not in schema:
        # The template shows a list of types, which `simplified` has made into a union.
        return given
    # The template adds an enum's default to a string, which fails for any other value.
    if _is_shown_whole(rest) and ("enum" not in schema or isinstance(schema.get("default", ""), str)):
        return schema
    comments = _comments({key: value for key, value in schema.items() if key != "default"})
    # The template writes a list of one type verbatim, which lets our TypeScript through.
    return beside_type | {"type": [_typescript(schema, "")], "description": "\n// ".join(comments)}


def _is_shown_whole(schema: Json) -> bool:
    """Whether the template's own TypeScript says all that the schema does."""
    match schema.get("type"), sorted(schema.keys() - {"type"}):
        case (("string" | "integer" | "number" | "boolean" | "array" | "object"), []):
            return True
        case "string", ["enum"]:
            return all(isinstance(choice, str) for choice in schema["enum"])
        case "array", ["items"]:
            return schema["items"] in [{}, *({"type": name} for name in (*_SCALARS, "object"))]
        case "object", ["properties"] | ["properties", "required"]:
            return _requires_known(schema) and all(map(_is_shown_whole, schema["properties"].values()))
    return False


def _typescript(schema: Json, indent: str) -> str:
    """Returns the schema as a TypeScript type, laid out as the openai-harmony library does."""
    kind: str = schema.get("type", "any")
    if "enum" in schema:
        found = list(map(as_json, schema["enum"]))
    elif kind == "object" and schema.get("properties"):
        found = ["{\n" + "".join(_members(schema, indent + _INDENT)) + indent + "}"]
    elif kind == "array":
        items = schema.get("items", {})
        text = _commented(items, indent)
        found = [f"({text})[]" if items.keys() & {"enum", "anyOf", "nullable"} or _comments(items) else f"{text}[]"]
    elif kind == "any" and "anyOf" in schema:
        found = [_commented(branch, indent) for branch in schema["anyOf"]]
    else:
        found = [_SCALARS.get(kind, kind)]
    return " | ".join([*found, "null"] if schema.get("nullable") and "null" not in found else found)


def _members(schema: Json, indent: str) -> Iterator[str]:
    required = set(schema.get("required", []))
    for name, member in schema["properties"].items():
        yield from (f"{indent}// {line}\n" for line in _comments(member))
        yield f"{indent}{name}{'' if name in required else '?'}: {_typescript(member, indent)},\n"


def _commented(schema: Json, indent: str) -> str:
    comment = " ".join(_comments(schema))
    return _typescript(schema, indent) + (f" /* {comment} */" if comment else "")


def _comments(schema: Json) -> list[str]:
    texts = schema.get("description", ""), note(schema, _typed_keywords(schema))
    return [line for text in texts if text for line in text.split("\n")]


def _requires_known(schema: Json) -> bool:
    """Whether each required name is a property, so that TypeScript can show it."""
    return set(schema.get("required", [])).issubset(schema.get("properties", {}))


def _typed_keywords(schema: Json) -> set[str]:
    """Returns the keywords that need no note: the description, and those that `_typescript` expresses."""
    keywords, kind = {"type", "description", "nullable", "enum"}, schema.get("type", "any")
    if "enum" in schema:
        return keywords
    if kind == "object" and _requires_known(schema):
        keywords.add("required")
    return keywords | {"object": {"properties"}, "array": {"items"}, "any": {"anyOf"}}.get(kind, set())
