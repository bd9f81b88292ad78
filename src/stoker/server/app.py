"""Builds the FastAPI application: its routes, its middleware, and which routes need the API key."""

from fastapi import Depends, FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from stoker.errors import EngineError
from stoker.llm import LLM, chat_format
from stoker.server import gpu_memory, metrics, page, schema
from stoker.server.access import Access
from stoker.server.apis import chat, completions, messages, models, responses, tokenize
from stoker.server.errors import add_error_handlers
from stoker.server.limits.admission import Admission
from stoker.server.request_metrics import RequestMetrics
from stoker.server.served_model import ServedModel

_STOPPING = "The server is stopping, and takes no new requests."
_ROUTES_WITH_KEY = (chat, completions, messages, responses, tokenize, models, gpu_memory, metrics, page, schema)


def create_app(llm: LLM, model_name: str, access: Access, dialect: str) -> FastAPI:
    app = FastAPI(openapi_url=None, dependencies=[Depends(access.check_source)])
    app.state.is_stopping = False
    app.add_middleware(_IgnoreTrailingSlash)
    app.add_middleware(Admission)
    if access.origins:
        app.add_middleware(CORSMiddleware, allow_origins=[*access.origins], allow_methods=["*"], allow_headers=["*"])
    add_error_handlers(app)

    served = ServedModel(llm, model_name, RequestMetrics(model_name), chat_format(llm, dialect))
    served.chat_format.tokenizer.grammars.warm_up()
    for api in _ROUTES_WITH_KEY:
        app.include_router(api.routes(served), dependencies=[Depends(access.check_key), Depends(_refuse_if_stopping)])
    app.include_router(page.files(), include_in_schema=False)

    @app.get("/health")
    @app.head("/health", include_in_schema=False)
    async def health() -> Response:
        if app.state.is_stopping or llm.error:
            raise EngineError(str(llm.error or _STOPPING))
        return JSONResponse({"status": "ok"})

    return app


async def _refuse_if_stopping(request: Request) -> None:
    """Refuses new work while the server drains. Metrics and stored responses can be read until the end."""
    if request.app.state.is_stopping and request.method == "POST":
        raise EngineError(_STOPPING)


class _IgnoreTrailingSlash:
    """Strips a path's trailing slash. Starlette would redirect, which many clients do not follow for a POST."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._app({**scope, "path": scope["path"].rstrip("/") or "/"}, receive, send)
