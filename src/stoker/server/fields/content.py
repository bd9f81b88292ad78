"""A message's parts as the text that the model reads, in every API.

No part is dropped, and none is refused: clients keep a refused message in the history, or merge the next one into it,
so a 400 would end the conversation for good. An image stays in the text, as `chat/attachments.py` describes. Anything
else that is not text becomes a note that tells the model so.
"""

import base64
import json
import re
from contextlib import suppress
from typing import Any, Self

from pydantic import ConfigDict, model_validator

from stoker.chat.attachments import attachment_note, image_in, image_text
from stoker.chat.conversation import Tool
from stoker.server.body import Fields
from stoker.server.errors import RequestError

_TEXT_TYPES = ("text", "input_text", "output_text", "reasoning_text", "summary_text")
_MEDIA_TYPES = ("audio_url", "video_url", "input_audio", "input_video", "image_embeds")
_HIDDEN_KEYS = ("cache_control", "prompt_cache_breakpoint", "encrypted_content")
_IMAGE_FILE = re.compile(r"data:image/(?!svg)", re.IGNORECASE)
_BINARY = re.compile(r"data:[^,]{0,100};base64,|[A-Za-z0-9+/=]{1000}")


class ContentPart(Fields):
    model_config = ConfigDict(extra="allow")

    type: str
    text: str | None = None

    @model_validator(mode="after")
    def _has_text(self) -> Self:
        if self.type == "text" and self.text is None:
            raise ValueError("A text part needs text")
        return self

    def value(self) -> str:
        return (self.text or "") if self.type in _TEXT_TYPES else _part_text(self.model_dump(exclude_unset=True))


def text_of(content: Any) -> str:
    """Returns a tool's result as text. The result may be text, a list of parts, or any other JSON."""
    if content is None or isinstance(content, str):
        return content or ""
    if are_parts(content):
        return "\n".join(map(_part_text, content))
    return json.dumps(content, ensure_ascii=False)


def are_parts(content: Any) -> bool:
    return isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content)


def tool_loaded_note(tool: Tool) -> str:
    """Returns the text that shows a deferred tool at the point in the conversation where it is loaded."""
    return f"This tool can now be called: {json.dumps(tool.for_template()['function'], ensure_ascii=False)}"


def as_json(part: Any) -> str:
    """Shows a part of an unknown type as JSON, such as what another server's hosted tool has left in the history."""
    return json.dumps(_without_binary(part), ensure_ascii=False)


def _part_text(part: Any) -> str:
    match part:
        case {"type": str(kind), "text": str(text)} if kind in _TEXT_TYPES:
            return text
        case {"type": "refusal", "refusal": str(text)} | {"type": "compaction", "content": str(text)}:
            return text
        case {"type": "document" | "search_result", "citations": {"enabled": True}}:
            raise RequestError("Stoker does not support citations. Leave them out of the request.", param="citations")
        case {"type": "document", "source": dict(source)}:
            return _with_headings(_document_text(source), Title=part.get("title"), Context=part.get("context"))
        case {"type": "search_result", "content": content}:
            return _with_headings(text_of(content), Title=part.get("title"), Source=part.get("source"))
        case {"type": "file", "file": dict(file)} | ({"type": "input_file"} as file):
            return _with_headings(_file_text(file.get("file_data")), File=file.get("filename"))
        case _ if isinstance(data := image_in(part), str):
            return image_text(data)
        case {"type": str(kind)} if kind in _MEDIA_TYPES:
            return attachment_note(kind)
    return as_json(part)


def _file_text(data: Any) -> str:
    if isinstance(data, str) and _IMAGE_FILE.match(data):
        return image_text(data)
    return _decoded(data) or attachment_note("file")


def _document_text(source: dict[str, Any]) -> str:
    match source:
        case {"type": "text", "data": content} | {"type": "content", "content": content}:
            return text_of(content)
    return _decoded(source.get("data")) or attachment_note("document")


def _with_headings(text: str, **headings: Any) -> str:
    return "\n".join([*(f"{name}: {value}" for name, value in headings.items() if value), text])


def _decoded(data: Any) -> str:
    """Returns the text of a file in Base64 or in a data URL, or an empty string if the file is not text."""
    with suppress(ValueError):
        text = base64.b64decode(str(data or "").rpartition(",")[2]).decode("utf-8-sig")
        return "" if "\0" in text or text.startswith("%PDF") else text
    return ""


def _without_binary(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_binary(member) for key, member in value.items() if key not in _HIDDEN_KEYS}
    if isinstance(value, list):
        return list(map(_without_binary, value))
    return attachment_note("binary data") if isinstance(value, str) and _BINARY.match(value) else value
