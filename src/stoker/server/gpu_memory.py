"""Lends the card to something else: in part, by a lower budget at `/gpu-memory`, or whole, by vLLM's `/sleep`."""

import asyncio

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse

from stoker.server.body import Fields
from stoker.server.served_model import ServedModel


class BudgetFields(Fields):
    gpu_memory: int | str


def routes(served: ServedModel) -> APIRouter:
    router = APIRouter()

    @router.get("/gpu-memory")
    async def read_budget() -> Response:
        return JSONResponse(served.llm.gpu_memory())

    @router.post("/gpu-memory")
    async def set_budget(request: Request) -> Response:
        fields = await BudgetFields.read(request)
        return JSONResponse(await asyncio.to_thread(served.llm.set_gpu_memory, fields.gpu_memory))

    @router.get("/is_sleeping")
    async def is_sleeping() -> Response:
        return JSONResponse({"is_sleeping": served.llm.is_sleeping})

    @router.post("/sleep")
    async def sleep() -> Response:
        await asyncio.to_thread(served.llm.sleep)
        return await is_sleeping()

    @router.post("/wake_up")
    async def wake_up() -> Response:
        await asyncio.to_thread(served.llm.wake_up)
        return await is_sleeping()

    return router
