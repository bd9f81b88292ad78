"""OpenAI Models. The server has one model, which answers to any name."""

import time

from fastapi import APIRouter, Response
from fastapi.responses import JSONResponse

from stoker.server.served_model import ServedModel


def routes(served: ServedModel) -> APIRouter:
    router = APIRouter()
    card = {
        "id": served.name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "stoker",
        "max_model_len": served.llm.max_model_len,
        "input_modalities": ["text", "image"] if served.chat_format.images else ["text"],
    }

    @router.get("/v1/models")
    async def list_models() -> Response:
        return JSONResponse({"object": "list", "data": [card]})

    @router.get("/v1/models/{name:path}")
    async def retrieve(name: str) -> Response:
        return JSONResponse(card)

    return router
