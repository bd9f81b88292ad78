"""The fields that constrain an answer to a schema, a regex or a grammar, under every server's names for them."""

import json
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, model_validator
from pydantic_core import from_json

from stoker.chat.conversation import Json
from stoker.server.body import Fields, Items
from stoker.server.errors import RequestError

MAX_CHOICES = 10_000

_ANY_OBJECT = {"type": "object"}
_GBNF_ESCAPES = {code: f"\\x{code:02x}" for code in (*range(0x20), *b'"\\')}

# vLLM also takes a schema as text.
Schema = Annotated[
    Json,
    BeforeValidator(
        lambda given: from_json(given, allow_inf_nan=False) if isinstance(given, str) else given,
        json_schema_input_type=Json | str,
    ),
]
Choices = Annotated[Items[str], Field(min_length=1, max_length=MAX_CHOICES)]


class ResponseFormat(Fields):
    """A format in the form of Responses and Messages. llama-server takes this form in Chat Completions too."""

    type: Literal["text", "json_object", "json_schema"] = "text"
    schema_: Json | None = Field(default=None, alias="schema")
    description: str = ""

    @model_validator(mode="before")
    @classmethod
    def _unwrapped(cls, data: Any) -> Any:
        """Flattens Chat Completions' nested `json_schema`, and fills in the `type` where a schema implies it."""
        match data:
            case {"json_schema": dict(nested)}:
                data = {"schema": _schema_in(nested), "description": nested.get("description")} | data
        return {"type": "json_schema"} | data if isinstance(data, dict) and data.get("schema") is not None else data

    @model_validator(mode="after")
    def _has_schema(self) -> Self:
        if self.type == "json_schema" and self.schema_ is None:
            raise ValueError("It needs json_schema or schema")
        return self

    def effective_schema(self) -> Json | None:
        return {"text": None, "json_object": self.schema_ or _ANY_OBJECT, "json_schema": self.schema_}[self.type]

    def instruction(self) -> str:
        """Returns text for the system prompt if the format has descriptions, which a grammar cannot convey."""
        schema = json.dumps(self.effective_schema(), ensure_ascii=False)
        if self.type == "text" or not (self.description or '"description": "' in schema):
            return ""
        return "\n".join(filter(None, ["Answer in JSON that matches this schema.", self.description, schema]))


def _schema_in(nested: Json) -> Any:
    """Returns the schema in a `json_schema` object. Some programs send the bare schema in place of that object."""
    if nested.get("schema") is not None:
        return nested["schema"]
    return {key: value for key, value in nested.items() if key not in ("schema", "name", "strict", "description")}


class StructuredOutputs(Fields):
    """vLLM's `structured_outputs`."""

    unsupported: ClassVar = {"structural_tag": [], "whitespace_pattern": [], "disable_additional_properties": [False]}

    json_: Schema | None = Field(default=None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: Choices | None = None
    grammar: str = ""


class FormatFields(Fields):
    response_format: ResponseFormat = ResponseFormat()
    structured_outputs: StructuredOutputs = StructuredOutputs()
    # llama-server's
    json_schema: Schema | None = None
    grammar: str = ""
    # vLLM's earlier names
    guided_json: Schema | None = None
    guided_regex: str = ""
    guided_choice: Choices | None = None
    guided_grammar: str = ""
    # Ollama's
    format: Literal["", "json"] | Json = ""

    def format_fields(self) -> dict[str, ResponseFormat]:
        """Returns the API's own fields that hold a `ResponseFormat`, by name."""
        return {"response_format": self.response_format}

    def answer_format(self) -> Json:
        """Returns `AnswerConstraints`' keywords for the one format that was given, or none for free text."""
        vllm = self.structured_outputs
        candidates: list[tuple[str, str, Any]] = [
            *((name, "json_schema", format_.effective_schema()) for name, format_ in self.format_fields().items()),
            ("structured_outputs.json", "json_schema", vllm.json_),
            ("structured_outputs.json_object", "json_schema", _ANY_OBJECT if vllm.json_object else None),
            ("structured_outputs.regex", "regex", vllm.regex),
            ("structured_outputs.choice", "grammar", _grammar_of(vllm.choice)),
            ("structured_outputs.grammar", "grammar", vllm.grammar or None),
            ("json_schema", "json_schema", self.json_schema),
            ("grammar", "grammar", self.grammar or None),
            ("guided_json", "json_schema", self.guided_json),
            ("guided_regex", "regex", self.guided_regex or None),
            ("guided_choice", "grammar", _grammar_of(self.guided_choice)),
            ("guided_grammar", "grammar", self.guided_grammar or None),
            ("format", "json_schema", _ANY_OBJECT if self.format == "json" else self.format or None),
        ]
        given = {name: {kind: value} for name, kind, value in candidates if value is not None}
        first: Json = next(iter(given.values()), {})
        # Clients that are made for many servers send the same format under several names.
        if any(other != first for other in given.values()):
            raise RequestError(f"Give only one of {' and '.join(given)}.", param=next(iter(given)))
        return first | {"format_field": next(iter(given))} if given else {}


def _grammar_of(choices: list[str] | None) -> str | None:
    """Returns a GBNF grammar that matches any one of the strings."""
    return "root ::= " + " | ".join(f'"{choice.translate(_GBNF_ESCAPES)}"' for choice in choices) if choices else None
