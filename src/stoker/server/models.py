"""OpenAI Models. There is one, and it answers to any name."""

import time

from fastapi import APIRouter, Response
from fastapi.responses import JSONResponse

from stoker.engine.llm import LLM


def routes(llm: LLM, model_name: str) -> APIRouter:
    router = APIRouter()
    card = {
        "id": model_name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "stoker",
        "max_model_len": llm.max_model_len,
    }

    @router.get("/v1/models")
    async def list_models() -> Response:
        return JSONResponse({"object": "list", "data": [card]})

    @router.get("/v1/models/{name:path}")
    async def retrieve(name: str) -> Response:
        return JSONResponse(card)

    return router
