"""OpenAI Responses: the routes, and their reply."""

import asyncio
import itertools
import time
import uuid
from collections.abc import Callable, Iterator

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse

from stoker.chat.answer import Answer
from stoker.chat.conversation import Call, Json
from stoker.chat.parsing.events import ArgumentsDelta, CallBroken, CallCut, CallStart, Reasoning, Text
from stoker.errors import EngineError
from stoker.output import Output, join
from stoker.server.activity.timings import PromptProgress
from stoker.server.apis.custom_input import CustomInput, input_of
from stoker.server.apis.response_store import ResponseStore
from stoker.server.apis.responses_fields import InputItem, ResponsesFields
from stoker.server.apis.responses_tools import full_name
from stoker.server.chat_generation import broken_call_error, start_chat
from stoker.server.chat_request import ChatRequest, encode_reasoning
from stoker.server.generation import Generation
from stoker.server.limits import cost
from stoker.server.reply import Reply, discard, named_event
from stoker.server.served_model import ServedModel

_PART_TYPES = {"message": "output_text", "reasoning": "reasoning_text"}
_CALL_FIELDS = {"function_call": "arguments", "custom_tool_call": "input"}


class ResponsesReply(Reply):
    def __init__(
        self,
        generation: Generation,
        head: Json,
        fields: ResponsesFields,
        answer: Answer,
        store_response: Callable[[Json], None],
    ) -> None:
        super().__init__(generation, fields.return_progress)
        self._answer = answer
        self._store_response = store_response
        self._tools = {
            full_name(namespace, tool.name): (namespace, tool.name, tool.type) for namespace, tool in fields.functions()
        }
        self._encodes_reasoning = "reasoning.encrypted_content" in fields.include
        self._items: list[Json] = []
        self._response: Json = head | {"status": "in_progress", "output": self._items}
        self._open: str | None = None  # the last item's type, until it is closed
        self._parts: list[str] = []  # the open item's text so far
        self._numbers = itertools.count()
        self._input: CustomInput | None = None  # set if the open item is a custom tool's call

    def full_body(self, answers: list[list[Output]]) -> Json:
        discard(self.piece_events(0, join(answers[0])))
        return self._response

    def start_events(self) -> Iterator[bytes]:
        yield self._event("created", response=self._response)
        yield from self.keep_alive_events()

    def piece_events(self, index: int, piece: Output) -> Iterator[bytes]:
        for event in self._answer.take_events():
            match event:
                case Text() | Reasoning():
                    yield from self._extend("message" if isinstance(event, Text) else "reasoning", event.text)
                case CallStart():
                    yield from self._begin_call(event)
                case ArgumentsDelta():
                    yield from self._extend_call(event.text)
                case Call():
                    yield from self._close_call(event)
                case CallCut():
                    self._abandon()
                case CallBroken():
                    raise broken_call_error(event)
        if piece.finish_reason:
            is_cut = piece.finish_reason == "length"
            status = "incomplete" if is_cut else "completed"
            yield from self._close(status)
            details = {"reason": "max_output_tokens"} if is_cut else None
            self._response |= {"status": status, "incomplete_details": details, "usage": self._usage()}
            self._response |= self._timings()
            self._store_response(self._response)

    def progress_events(self, progress: PromptProgress) -> Iterator[bytes]:
        yield self._event("in_progress", response=self._response, **progress.field())

    def keep_alive_events(self) -> Iterator[bytes]:
        """Sends a real event, since Codex does not take a comment as a sign of life."""
        yield self._event("in_progress", response=self._response)

    def end_events(self) -> Iterator[bytes]:
        yield self._event(self._response["status"], response=self._response, **self._timings())

    def error_events(self, error: EngineError) -> Iterator[bytes]:
        self._abandon()
        self._response |= {"status": "failed", "error": {"code": "server_error", "message": str(error)}}
        return self.end_events()

    def _extend(self, kind: str, text: str) -> Iterator[bytes]:
        if self._open != kind:
            own: Json = {"role": "assistant"} if kind == "message" else {"summary": []}
            yield from self._begin("msg" if kind == "message" else "rs", {"type": kind, "content": [], **own})
            yield self._part_event("content_part.added", part=self._part(""))
        self._parts.append(text)
        yield self._part_event(f"{_PART_TYPES[kind]}.delta", delta=text, logprobs=[])

    def _begin_call(self, start: CallStart) -> Iterator[bytes]:
        namespace, name, kind = self._tools.get(start.name, ("", start.name, "function"))
        self._input = CustomInput() if kind == "custom" else None
        item = {"type": "custom_tool_call" if self._input else "function_call", "call_id": start.id, "name": name}
        item[_CALL_FIELDS[item["type"]]] = ""
        yield from self._begin("ctc" if self._input else "fc", item | ({"namespace": namespace} if namespace else {}))

    def _extend_call(self, piece: str) -> Iterator[bytes]:
        if delta := self._input.add(piece) if self._input else piece:
            self._parts.append(delta)
            yield self._call_event("delta", delta=delta)

    def _close_call(self, call: Call) -> Iterator[bytes]:
        item = self._items[-1]
        field, value = _CALL_FIELDS[item["type"]], input_of(call) if self._input else call.arguments
        if value and not self._parts:
            yield self._call_event("delta", delta=value)
        item[field] = value
        yield self._call_event("done", **{field: value}, **({} if self._input else {"name": item["name"]}))
        yield from self._close()

    def _abandon(self) -> None:
        """Leaves the open item without its `done` events, since Codex runs a call when they come."""
        if self._open:
            item, text = self._items[-1], "".join(self._parts)
            item |= {_CALL_FIELDS[self._open]: text} if self._open in _CALL_FIELDS else {"content": [self._part(text)]}
            item["status"], self._open = "incomplete", None

    def _begin(self, prefix: str, item: Json) -> Iterator[bytes]:
        yield from self._close()
        self._items.append({"id": f"{prefix}_{uuid.uuid4().hex}", "status": "in_progress", **item})
        self._open, self._parts = item["type"], []
        yield self._event("output_item.added", output_index=len(self._items) - 1, item=self._items[-1])

    def _close(self, status: str = "completed") -> Iterator[bytes]:
        if not self._open:
            return
        item, text = self._items[-1], "".join(self._parts)
        if self._open in _PART_TYPES:
            item["content"] = [self._part(text)]
            yield self._part_event(f"{_PART_TYPES[self._open]}.done", text=text, logprobs=[])
            yield self._part_event("content_part.done", part=item["content"][0])
        if self._open == "reasoning" and self._encodes_reasoning:
            item["encrypted_content"] = encode_reasoning(text)
        item["status"], self._open = status, None
        yield self._event("output_item.done", output_index=len(self._items) - 1, item=item)

    def _part(self, text: str) -> Json:
        if self._open == "reasoning":
            return {"type": "reasoning_text", "text": text}
        return {"type": "output_text", "text": text, "annotations": []}

    def _call_event(self, kind: str, **fields: object) -> bytes:
        call = self._items[-1]["type"]
        return self._item_event(f"{call}_{_CALL_FIELDS[call]}.{kind}", **fields)

    def _part_event(self, kind: str, **fields: object) -> bytes:
        return self._item_event(kind, content_index=0, **fields)

    def _item_event(self, kind: str, **fields: object) -> bytes:
        return self._event(kind, item_id=self._items[-1]["id"], output_index=len(self._items) - 1, **fields)

    def _event(self, kind: str, **fields: object) -> bytes:
        return named_event(f"response.{kind}", sequence_number=next(self._numbers), **fields)

    def _usage(self) -> Json:
        usage = self._generation.usage
        return {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.answer_tokens,
            "output_tokens_details": {"reasoning_tokens": self._answer.reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.answer_tokens,
        }


def _head(name: str, fields: ResponsesFields, chat_request: ChatRequest) -> Json:
    """Returns a response's fixed fields, most of which repeat the request's settings."""
    echoed = {"instructions", "previous_response_id", "store", "max_output_tokens", "parallel_tool_calls", "metadata"}
    return fields.model_dump(include=echoed | {"reasoning"}) | {
        "id": f"resp_{uuid.uuid4().hex}",
        "object": "response",
        "created_at": int(time.time()),
        "model": name,
        "temperature": chat_request.sampling.temperature,
        "top_p": chat_request.sampling.top_p,
        "tools": [
            tool.for_template()["function"] | {"type": "function", "strict": tool.strict}
            for tool in chat_request.conversation.tools
        ],
        "tool_choice": fields.tool_choice.echo(),
        "error": None,
        "incomplete_details": None,
        "usage": None,
    }


def _is_cut_call(item: Json) -> bool:
    """Tells whether this is an unfinished call, which no result will answer and so stays out of the history."""
    return item["type"] in _CALL_FIELDS and item["status"] == "incomplete"


def routes(served: ServedModel) -> APIRouter:
    router, store = APIRouter(), ResponseStore()

    @router.post("/v1/responses")
    async def create(request: Request) -> Response:
        fields = await ResponsesFields.read(request)
        previous = fields.previous_response_id
        history = await asyncio.to_thread(fields.history, store.history(previous) if previous else (), store.item)
        if previous or any(item.is_reference for item in fields.input):  # then the body's size says little
            await cost.admit_history(history)
        chat_request = await asyncio.to_thread(fields.chat_request, history, served.llm.sampling_defaults)

        def store_response(response: Json) -> None:
            if fields.store:
                items = (InputItem.checked(item) for item in response["output"] if not _is_cut_call(item))
                store.add(response, [*history, *(item.message() for item in items)])

        head = await asyncio.to_thread(_head, served.name, fields, chat_request)
        generation, [answer] = await start_chat(served, chat_request, fields.stream)
        reply = ResponsesReply(generation, head, fields, answer, store_response)
        return await reply.respond(request, fields.stream)

    @router.get("/v1/responses/{id_}")
    async def retrieve(id_: str) -> Response:
        return Response(store.response(id_), media_type="application/json")

    @router.delete("/v1/responses/{id_}")
    async def delete(id_: str) -> Response:
        store.remove(id_)
        return JSONResponse({"id": id_, "object": "response", "deleted": True})

    return router
