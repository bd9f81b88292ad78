"""`/tokenize` and `/detokenize` as vLLM has them, and `/apply-template` as llama-server has it."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Annotated, ClassVar

from fastapi import APIRouter, Request, Response
from pydantic_core import to_json

from stoker.chat.control import without_nonces
from stoker.chat.conversation import Conversation
from stoker.chat.size import check_limit
from stoker.errors import ContextLengthError
from stoker.server.apis.chat_fields import ChatFields, ConversationFields
from stoker.server.body import Fields, Items, at_most, parsed, read_body
from stoker.server.errors import RequestError
from stoker.server.large_json import encode_in_parts, encoded_batches
from stoker.server.served_model import ServedModel

# Text is counted even if it is beyond the context, which is why clients ask. The limit is in bytes, about a million
# tokens of prose, since bytes bound the number of tokens and are known before any is made.
MAX_COUNTED_BYTES = 5 * 2**20
MAX_DECODED_TOKENS = 2**20


class TextFields(Fields):
    prompt: str
    add_special_tokens: bool = True
    return_token_strs: bool = False


class ChatTextFields(ConversationFields):
    add_generation_prompt: bool = True
    add_special_tokens: bool = False
    return_token_strs: bool = False


class TemplateFields(ChatFields):
    """A chat request, whose prompt may also end without the opening of an answer."""

    needs_answer_opening: ClassVar = False


class TokensFields(Fields):
    tokens: Annotated[Items[int], at_most(MAX_DECODED_TOKENS)]


def chat_tokens(served: ServedModel, conversation: Conversation, opens_answer: bool = True) -> list[int]:
    """Returns the tokens of a conversation's prompt, whether or not that fits the context."""
    marks = served.chat_format.image_marks(MAX_COUNTED_BYTES)
    prompt = served.chat_format.render(conversation, opens_answer=opens_answer, marks=marks)
    return _counted(prompt, "messages", marks.encode)


def _counted(text: str, field: str, encode: Callable[[str], list[int]]) -> list[int]:
    size = len(without_nonces(text).encode(errors="replace"))
    check_limit(f"The number of bytes in {field}", size, MAX_COUNTED_BYTES)
    with suppress(ContextLengthError):  # a normalizer has expanded the text. This message would name a wrong context
        return encode(text)
    raise RequestError(f"The number of tokens in {field} is over the limit of {MAX_COUNTED_BYTES:,}.", param=field)


def routes(served: ServedModel) -> APIRouter:
    router, tokenizer = APIRouter(), served.chat_format.tokenizer

    def encode(body: bytes) -> bytes:
        data = parsed(body)
        fields = (ChatTextFields if isinstance(data, dict) and data.get("messages") else TextFields).checked(data)
        if isinstance(fields, TextFields):
            ids = _counted(
                fields.prompt, "prompt", partial(tokenizer.encode, context=MAX_COUNTED_BYTES, add_special_tokens=False)
            )
        else:
            ids = chat_tokens(served, fields.conversation(), opens_answer=fields.add_generation_prompt)
        ids = tokenizer.with_special_tokens(ids) if fields.add_special_tokens else ids
        token_strs = encoded_batches(map(tokenizer.backend.id_to_token, ids)) if fields.return_token_strs else None
        reply = {"count": len(ids), "max_model_len": served.llm.max_model_len}
        return encode_in_parts(reply | {"tokens": encoded_batches(ids), "token_strs": token_strs})

    @router.post("/tokenize")
    async def tokenize(request: Request) -> Response:
        return Response(await asyncio.to_thread(encode, await read_body(request)), media_type="application/json")

    def render(fields: TemplateFields) -> bytes:
        conversation = fields.chat_request(served.llm.sampling_defaults).conversation
        opens_answer = fields.add_generation_prompt or conversation.continues
        marks = served.chat_format.image_marks(MAX_COUNTED_BYTES)
        prompt = served.chat_format.render(conversation, opens_answer=opens_answer, marks=marks)
        return to_json({"prompt": without_nonces(marks.written(prompt)[0])})

    @router.post("/apply-template")
    async def apply_template(request: Request) -> Response:
        reply = await asyncio.to_thread(render, await TemplateFields.read(request))
        return Response(reply, media_type="application/json")

    @router.post("/detokenize")
    async def detokenize(request: Request) -> Response:
        tokens = (await TokensFields.read(request)).tokens
        reply = await asyncio.to_thread(lambda: to_json({"prompt": served.llm.detokenize(tokens)}))
        return Response(reply, media_type="application/json")

    return router
