"""OpenAI Chat Completions: the route, and its reply."""

import asyncio
from collections.abc import Iterator
from itertools import starmap

from fastapi import APIRouter, Request, Response

from stoker.chat.answer import Answer
from stoker.chat.conversation import Json
from stoker.chat.parsing.events import ArgumentsDelta, CallBroken, CallStart, Reasoning, Text
from stoker.output import Logprob, Output
from stoker.server.apis.chat_fields import ChatFields
from stoker.server.apis.openai import ChoicesReply, finite
from stoker.server.apis.token_text import TokenText
from stoker.server.chat_generation import broken_call_error, start_chat
from stoker.server.generation import Generation
from stoker.server.large_json import encoded_batches
from stoker.server.served_model import ServedModel


class ChatReply(ChoicesReply):
    id_prefix = "chatcmpl"
    response_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(
        self, generation: Generation, name: str, fields: ChatFields, answers: list[Answer], token_text: TokenText
    ) -> None:
        super().__init__(generation, name, fields)
        self._answers = answers
        self._token_text = token_text
        self._last_calls = [-1] * len(answers)  # for each choice, the index of its latest tool call

    def full_choice(self, index: int, output: Output) -> Json:
        message = self._message_fields(index)
        for call in message.get("tool_calls", ()):
            del call["index"]
        message["content"] = message["content"] or (None if "tool_calls" in message else "")
        return {
            "message": {"role": "assistant", **message, "refusal": None},
            **self._logprobs_and_finish_reason(index, output),
        }

    def first_chunk_choice(self) -> Json:
        return {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}

    def empty_chunk_choice(self) -> Json:
        return {"delta": {}, "logprobs": None, "finish_reason": None}

    def chunk_choices(self, index: int, piece: Output) -> Iterator[Json]:
        delta = self._message_fields(index)
        if any(delta.values()) or piece.logprobs or piece.finish_reason:
            yield {"delta": delta, **self._logprobs_and_finish_reason(index, piece)}

    def _message_fields(self, index: int) -> Json:
        """Returns the fields of a message or a delta, from the answer's new events."""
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
                    raise broken_call_error(event)
        optional = {"reasoning_content": "".join(thoughts), "tool_calls": list(calls.values())}
        return {"content": "".join(texts)} | {name: value for name, value in optional.items() if value}

    def _logprobs_and_finish_reason(self, index: int, piece: Output) -> Json:
        reason = piece.finish_reason and self._generation.finish_reason(index, piece)
        return {"logprobs": self._logprobs(piece.logprobs), "finish_reason": reason}

    def _logprobs(self, logprobs: list[Logprob]) -> Json | None:
        content = (
            self._token(score.token_id, score.logprob) | {"top_logprobs": list(starmap(self._token, score.top.items()))}
            for score in logprobs
        )
        return {"content": encoded_batches(content), "refusal": None} if logprobs else None

    def _token(self, token: int, logprob: float) -> Json:
        token_text = self._token_text
        return {"token": token_text.text(token), "logprob": finite(logprob), "bytes": token_text.utf8(token)}


def routes(served: ServedModel) -> APIRouter:
    router = APIRouter()
    token_text = TokenText(served.llm)

    @router.post("/v1/chat/completions")
    async def create(request: Request) -> Response:
        fields = await ChatFields.read(request)
        chat_request = await asyncio.to_thread(fields.chat_request, served.llm.sampling_defaults)
        generation, answers = await start_chat(served, chat_request, fields.stream)
        return await ChatReply(generation, served.name, fields, answers, token_text).respond(request, fields.stream)

    return router
