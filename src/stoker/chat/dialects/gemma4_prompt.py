"""Keeps what Gemma 4's templates would lose or move: much of a tool's schema, and the text before a call."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace

from stoker.chat.control import NONCE, as_control_tokens
from stoker.chat.conversation import Json, Message, Tool
from stoker.chat.dialects.schemas import described, note, with_only_properties

# These tags are our own. They mark text on its way through the template, and are gone from the finished prompt.
_TEXT, _END_TEXT = as_control_tokens("<text>"), as_control_tokens("</text>")
_NO_MARKER = f"(?:(?!{NONCE}).)*+"
_TEXT_BEFORE_CALLS = re.compile(
    rf"{_TEXT}(?P<text>{_NO_MARKER}){_END_TEXT}(?:{NONCE}<turn\|>\n)?(?:{NONCE}<\|turn>model\n)?"
    rf"(?P<thought>{NONCE}<\|channel>{_NO_MARKER}{NONCE}<channel\|>)?",
    re.DOTALL,
)


def with_text_apart(messages: Iterable[Message]) -> Iterator[Message]:
    """Gives the text that came with calls a message of its own.

    The template would put that text after the calls' results, and end the model's turn there.
    """
    for message in messages:
        if message.calls and message.text:
            yield Message("assistant", _TEXT + message.text + _END_TEXT)
            message = replace(message, text="")
        yield message


def with_text_in_place(prompt: str) -> str:
    """Moves the text that `with_text_apart` marked to where the model wrote it: between its thought and its calls."""
    return _TEXT_BEFORE_CALLS.sub(r"\g<thought>\g<text>", prompt)


def for_template(tool: Tool) -> Tool:
    """Returns the tool with every keyword that the template would leave out written into a description."""
    tool = with_only_properties(tool)
    parameters = {"type": "object"} | tool.parameters | {"properties": _properties(tool.parameters)}
    return replace(tool, parameters=parameters)


def _properties(schema: Json) -> Json:
    return {name: _property(member) for name, member in schema.get("properties", {}).items()}


def _property(schema: Json) -> Json:
    kind = schema.get("type") or " | ".join(
        dict.fromkeys(branch.get("type", "any") for branch in schema.get("anyOf", []))
    )
    shown = {"type", "description", "nullable"}
    shown |= {"string": {"enum"}, "array": {"items"}, "object": {"properties", "required"}}.get(kind, set())
    if "type" not in schema and all(branch.keys() == {"type"} for branch in schema.get("anyOf", [])):
        shown.add("anyOf")
    fields = {key: value for key, value in schema.items() if key in shown}
    if kind == "object":  # without `properties`, the template takes any other keyword for a property
        fields["properties"] = _properties(schema)
    if "properties" in (items := fields.get("items", {})):  # the template shows all other keywords of `items`
        fields["items"] = items | {"properties": _properties(items)}
    description = described(schema.get("description", ""), note(schema, shown))
    return fields | {"type": kind or "any", "description": description}
