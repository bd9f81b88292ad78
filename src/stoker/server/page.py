"""The page at `/`: its files, and the figures that it polls."""

import time
from pathlib import Path

from fastapi import APIRouter, HTTPException, Response
from fastapi.responses import FileResponse
from pydantic_core import to_json

from stoker.server.served_model import ServedModel

_FOLDER = Path(__file__).with_name("static")
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",  # an upgrade must not leave old scripts reading new figures
}


def files() -> APIRouter:
    """Serves the page's files without the API key: they say nothing of the model, and the page asks for the key."""
    router = APIRouter()
    paths = {path.relative_to(_FOLDER).as_posix(): path for path in _FOLDER.rglob("*") if path.is_file()}

    @router.get("/page/{name:path}")
    async def file(name: str) -> Response:
        if name not in paths:
            raise HTTPException(404)
        return FileResponse(paths[name], headers=_HEADERS)

    @router.get("/")
    async def index() -> Response:
        return await file("index.html")

    return router


def routes(served: ServedModel) -> APIRouter:
    router = APIRouter()
    llm, metrics = served.llm, served.metrics

    @router.get("/page/figures", include_in_schema=False)
    def figures() -> Response:  # not async, so that it runs on a worker thread
        body = {
            "model": served.name,
            "error": llm.error and str(llm.error),
            "routing": served.routing(),
            "status": llm.status(),
            "requests": served.recent.figures(),
            "clock_s": time.perf_counter(),
            "tokens": metrics.tokens,
            "last_first_token_s": metrics.last_first_token_s,
            "last_tok_s": metrics.last_tok_s,
        }
        return Response(to_json(body), media_type="application/json", headers={"Cache-Control": "no-store"})

    return router
