"""OpenAI Chat Completions: the route, and its reply."""

import asyncio
from collections.abc import Iterator

from fastapi import APIRouter, Request, Response

from stoker.chat.answer import Answer
from stoker.chat.conversation import Json
from stoker.chat.parsing.events import ArgumentsDelta, CallBroken, CallStart, Reasoning, Text
from stoker.output import Logprob, Output
from stoker.server import answering
from stoker.server.apis.chat_fields import ChatFields
from stoker.server.apis.openai import ChoicesReply, finite
from stoker.server.apis.tokens import Spelling
from stoker.server.bridge import Generation
from stoker.server.served import Served


class ChatReply(ChoicesReply):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(
        self, generation: Generation, name: str, fields: ChatFields, answers: list[Answer], spelling: Spelling
    ) -> None:
        super().__init__(generation, name, fields)
        self._answers = answers
        self._spelling = spelling
        self._last_calls = [-1] * len(answers)  # for each, the index of the call that began last

    def whole_choice(self, index: int, output: Output) -> Json:
        message = self._fields(index)
        for call in message.get("tool_calls", ()):
            del call["index"]
        message["content"] = message["content"] or (None if "tool_calls" in message else "")
        return {"message": {"role": "assistant", **message, "refusal": None}, **self._rest(index, output)}

    def opening_choice(self) -> Json:
        return {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}

    def chunk_choices(self, index: int, piece: Output) -> Iterator[Json]:
        delta = self._fields(index)
        if any(delta.values()) or piece.logprobs or piece.finish_reason:
            yield {"delta": delta, **self._rest(index, piece)}

    def _fields(self, index: int) -> Json:
        """Of a message or a delta, from the answer's new events."""
        texts: list[str] = []
        thoughts: list[str] = []
        calls: dict[int, Json] = {}
        for event in self._answers[index].take_events():
            match event:
                case Text():
                    texts.append(event.text)
                case Reasoning():
                    thoughts.append(event.text)
                case CallStart():
                    self._last_calls[index] = number = self._last_calls[index] + 1
                    function = {"name": event.name, "arguments": ""}
                    calls[number] = {"index": number, "id": event.id, "type": "function", "function": function}
                case ArgumentsDelta():
                    number = self._last_calls[index]
                    call = calls.setdefault(number, {"index": number, "function": {"arguments": ""}})
                    call["function"]["arguments"] += event.text
                case CallBroken():
                    raise answering.failure_of(event)
        optional = {"reasoning_content": "".join(thoughts), "tool_calls": list(calls.values())}
        return {"content": "".join(texts)} | {name: value for name, value in optional.items() if value}

    def _rest(self, index: int, piece: Output) -> Json:
        reason = "tool_calls" if piece.finish_reason == "stop" and self._answers[index].calls else piece.finish_reason
        return {"logprobs": self._logprobs(piece.logprobs), "finish_reason": reason}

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
        ask = await asyncio.to_thread(fields.ask, served.llm.sampling_defaults)
        generation, answers = await answering.start(served, ask, fields.stream)
        return await ChatReply(generation, served.name, fields, answers, spelling).respond(request, fields.stream)

    return router
