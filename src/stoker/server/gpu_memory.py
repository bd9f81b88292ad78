"""`/gpu-memory`: the GPU's budget, which can be lowered to lend the card to something else."""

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

    return router
