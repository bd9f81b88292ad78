"""OpenAI Chat Completions."""

from typing import Any, ClassVar, Literal, Self

from fastapi import APIRouter, Request, Response
from pydantic import Field, field_validator, model_validator

from stoker.engine.output import Logprob, Output
from stoker.engine.sampling import MAX_LOGPROBS
from stoker.server import bridge
from stoker.server.body import Fields, Items
from stoker.server.errors import RequestError
from stoker.server.openai import CommonFields, Json, Reply, finite
from stoker.server.served import Served
from stoker.server.tokens import Spelling


class TextPart(Fields):
    type: str
    text: str

    @field_validator("type")
    @classmethod
    def _text_only(cls, kind: str) -> str:
        if kind != "text":
            raise ValueError(f"Stoker reads only text, and does not support {kind[:40]!r} parts")
        return kind


class Message(Fields):
    unsupported: ClassVar = {"tool_calls": [[]], "tool_call_id": [], "function_call": [], "audio": []}

    role: Literal["system", "developer", "user", "assistant"]
    content: Items[TextPart] = Field(default_factory=list)

    @field_validator("content", mode="before")
    @classmethod
    def _parts(cls, content: Any) -> Any:
        if not isinstance(content, str | list):
            raise ValueError("Input should be a string or a list of text parts")
        return [{"type": "text", "text": content}] if isinstance(content, str) else content

    @model_validator(mode="after")
    def _has_content(self) -> Self:
        if self.role != "assistant" and "content" not in self.model_fields_set:
            raise ValueError(f"A {self.role} message needs content")
        return self

    def for_template(self) -> dict[str, str]:
        role = "system" if self.role == "developer" else self.role
        return {"role": role, "content": "\n".join(part.text for part in self.content)}


class ChatFields(CommonFields):
    unsupported: ClassVar = {
        "tools": [[]],
        "tool_choice": ["none", "auto"],
        "functions": [[]],
        "function_call": ["none", "auto"],
        "response_format": [{"type": "text"}],
        "logit_bias": [{}],
        "reasoning_effort": [],
        "verbosity": ["medium"],
        "chat_template_kwargs": [{}],
        "modalities": [["text"]],
        "audio": [],
        "web_search_options": [],
    }

    messages: Items[Message] = Field(min_length=1)
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)

    @model_validator(mode="after")
    def _logprobs_agree(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true.", param="top_logprobs")
        return self


class ChatReply(Reply):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, generation: bridge.Generation, model_name: str, spelling: Spelling) -> None:
        super().__init__(generation, model_name)
        self._spelling = spelling

    def whole_choice(self, index: int, output: Output) -> Json:
        message = {"role": "assistant", "content": output.text, "refusal": None}
        return {"message": message, "logprobs": self._logprobs(output.logprobs)}

    def opening_choice(self) -> Json:
        return {"delta": {"role": "assistant", "content": ""}, "logprobs": None}

    def chunk_choice(self, index: int, piece: Output) -> Json:
        return {"delta": {"content": piece.text}, "logprobs": self._logprobs(piece.logprobs)}

    def _logprobs(self, logprobs: list[Logprob]) -> Json | None:
        content = [
            self._token(each.token_id, each.logprob) | {"top_logprobs": [self._token(*top) for top in each.top.items()]}
            for each in logprobs
        ]
        return {"content": content, "refusal": None} if content else None

    def _token(self, token: int, logprob: float) -> Json:
        return {"token": self._spelling.text(token), "logprob": finite(logprob), "bytes": self._spelling.utf8(token)}


def routes(served: Served) -> APIRouter:
    router = APIRouter()
    spelling = Spelling(served.llm)

    @router.post("/v1/chat/completions")
    async def create(request: Request) -> Response:
        fields = await ChatFields.read(request)
        sampling = fields.sampling(
            max_tokens=fields.max_completion_tokens or fields.max_tokens,
            logprobs=fields.top_logprobs if fields.logprobs else None,
        )
        messages = [message.for_template() for message in fields.messages]
        generation = await bridge.start(served, [messages], sampling, fields.n)
        return await ChatReply(generation, served.name, spelling).respond(request, fields)

    return router
