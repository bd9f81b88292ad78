"""Anthropic Messages: the routes, and their reply."""

import asyncio
import uuid
from collections.abc import Iterator

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse

from stoker.chat.answer import Answer
from stoker.chat.conversation import Call, Json
from stoker.chat.parsing.events import ArgumentsDelta, CallBroken, CallCut, CallStart, Reasoning, Text
from stoker.errors import EngineError
from stoker.output import Output, join
from stoker.server.apis.messages_fields import CountFields, MessagesFields
from stoker.server.apis.tokenize import chat_tokens
from stoker.server.chat_generation import broken_call_error, start_chat
from stoker.server.chat_request import encode_reasoning
from stoker.server.errors import describe_for_anthropic
from stoker.server.generation import Generation
from stoker.server.reply import Reply, data_event, discard, named_event
from stoker.server.served_model import ServedModel


class MessagesReply(Reply):
    def __init__(self, generation: Generation, name: str, fields: MessagesFields, answer: Answer, thinks: bool) -> None:
        super().__init__(generation)
        self._fields = fields
        self._answer = answer
        self._head = {"id": f"msg_{uuid.uuid4().hex}", "type": "message", "role": "assistant", "model": name}
        self._end: Json = {"stop_reason": None, "stop_sequence": None}
        self._blocks: list[Json] = []
        self._open: str | None = None  # the last block's type, until it is closed
        self._parts: list[str] = []  # the open block's text so far
        self._thinks = thinks  # otherwise any reasoning is left out of the reply
        self._shows_thinking = fields.thinking.display != "omitted"

    def full_body(self, answers: list[list[Output]]) -> Json:
        discard(self.piece_events(0, join(answers[0])))
        return self._message() | self._timings()

    def start_events(self) -> Iterator[bytes]:
        yield named_event("message_start", message=self._message())

    def piece_events(self, index: int, piece: Output) -> Iterator[bytes]:
        for event in self._answer.take_events():
            match event:
                case Text():
                    yield from self._extend("text", event.text)
                case Reasoning() if self._thinks:
                    yield from self._extend("thinking", event.text)
                case CallStart():
                    id_ = event.id.replace("call_", "toolu_")
                    yield from self._begin({"type": "tool_use", "id": id_, "name": event.name, "input": {}})
                case ArgumentsDelta():
                    yield self._delta("input_json_delta", partial_json=event.text)
                case Call():
                    self._blocks[-1]["input"] = event.values
                    yield from self._close()
                case CallCut():
                    # The block is dropped unclosed: clients run a call when its block stops, and an unstreamed reply
                    # cannot hold half of a JSON object.
                    self._blocks.pop()
                    self._open = None
                case CallBroken():
                    raise broken_call_error(event)
        if piece.finish_reason:
            yield from self._close()
            self._end = {"stop_reason": self._stop_reason(piece), "stop_sequence": piece.stop_text}

    def keep_alive_events(self) -> Iterator[bytes]:
        """Sends an empty delta where it can, since Claude Code gives up after ten minutes of nothing but pings."""
        if self._open == "tool_use":
            yield self._delta("input_json_delta", partial_json="")
        elif self._thinks and self._open != "text":
            yield from self._extend("thinking", "")
            yield self._delta("thinking_delta", thinking="")
        else:
            yield named_event("ping")

    def end_events(self) -> Iterator[bytes]:
        yield named_event("message_delta", delta=self._end, usage=self._usage(), **self._timings())
        yield named_event("message_stop")

    def error_events(self, error: EngineError) -> Iterator[bytes]:
        yield b"event: error\n" + data_event(describe_for_anthropic(error)[1])

    def _extend(self, kind: str, text: str) -> Iterator[bytes]:
        if self._open != kind:
            yield from self._begin({"type": kind, kind: ""} | ({"signature": ""} if kind == "thinking" else {}))
        self._parts.append(text)
        if text and (kind == "text" or self._shows_thinking):
            yield self._delta(f"{kind}_delta", **{kind: text})

    def _begin(self, block: Json) -> Iterator[bytes]:
        yield from self._close()
        yield named_event("content_block_start", index=len(self._blocks), content_block=block)
        self._blocks.append(block)
        self._open, self._parts = block["type"], []

    def _close(self) -> Iterator[bytes]:
        text = "".join(self._parts)
        if self._open == "text":
            self._blocks[-1]["text"] = text
        elif self._open == "thinking":
            shown, encoded = (text, "") if self._shows_thinking else ("", text)
            self._blocks[-1] |= {"thinking": shown, "signature": encode_reasoning(encoded)}
            yield self._delta("signature_delta", signature=self._blocks[-1]["signature"])
        if self._open:
            yield named_event("content_block_stop", index=len(self._blocks) - 1)
        self._open = None

    def _delta(self, kind: str, **fields: str) -> bytes:
        return named_event("content_block_delta", index=len(self._blocks) - 1, delta={"type": kind, **fields})

    def _stop_reason(self, piece: Output) -> str:
        if piece.finish_reason == "length":
            is_cut = self._generation.usage.answer_tokens < self._fields.max_tokens
            return "model_context_window_exceeded" if is_cut else "max_tokens"
        return "stop_sequence" if piece.stop_text else "tool_use" if self._answer.calls else "end_turn"

    def _message(self) -> Json:
        return {**self._head, "content": self._blocks, **self._end, "usage": self._usage()}

    def _usage(self) -> Json:
        """Returns the usage. In this API, `input_tokens` does not include the cached tokens."""
        usage = self._generation.usage
        return {
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,
            "cache_read_input_tokens": usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.answer_tokens,
            "output_tokens_details": {"thinking_tokens": self._answer.reasoning_tokens},
        }


def routes(served: ServedModel) -> APIRouter:
    router, thinks_by_default = APIRouter(), bool(served.chat_format.defaults.thinking)

    @router.post("/v1/messages")
    async def create(request: Request) -> Response:
        fields = await MessagesFields.read(request)
        chat_request = await asyncio.to_thread(fields.chat_request, served.llm.sampling_defaults)
        generation, [answer] = await start_chat(served, chat_request, fields.stream)
        thinks = fields.thinking.is_on or ("thinking" not in fields.model_fields_set and thinks_by_default)
        return await MessagesReply(generation, served.name, fields, answer, thinks).respond(request, fields.stream)

    def count(fields: CountFields) -> int:
        return len(chat_tokens(served, fields.conversation()))

    @router.post("/v1/messages/count_tokens")
    async def count_tokens(request: Request) -> Response:
        return JSONResponse({"input_tokens": await asyncio.to_thread(count, await CountFields.read(request))})

    return router
