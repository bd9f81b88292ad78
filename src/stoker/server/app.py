"""The application: which routes exist, and who may call them."""

import secrets

from fastapi import Depends, FastAPI, Request, Response
from fastapi.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from stoker.engine.llm import LLM
from stoker.errors import EngineError
from stoker.server import chat, completions, metrics, models, page
from stoker.server.errors import RequestError, add_error_handlers
from stoker.server.served import Served
from stoker.server.traffic import Traffic

_GUARDED = (chat, completions, models, page)


def create_app(llm: LLM, model_name: str, api_key: str | None = None) -> FastAPI:
    app = FastAPI(openapi_url=None)
    app.add_middleware(_IgnoreTrailingSlash)
    add_error_handlers(app)

    async def check_key(request: Request) -> None:
        if api_key is not None and not secrets.compare_digest(_bearer_token(request), api_key.encode()):
            message = "The API key is missing or wrong. Send it in the header 'Authorization: Bearer KEY'."
            raise RequestError(message, status=401, code="invalid_api_key")

    served = Served(llm, model_name, Traffic(model_name))
    for api in _GUARDED:
        app.include_router(api.routes(served), dependencies=[Depends(check_key)])
    app.include_router(page.files())
    app.include_router(metrics.routes(served))  # open, as in vLLM, so that the same scrape configuration works

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        if llm.error:
            raise EngineError(str(llm.error))
        return JSONResponse({"status": "ok"})

    return app


def _bearer_token(request: Request) -> bytes:
    scheme, _, token = request.headers.get("authorization", "").encode("latin-1").partition(b" ")
    return token.strip() if scheme.lower() == b"bearer" else b""


class _IgnoreTrailingSlash:
    """Starlette would redirect instead, which many clients do not follow for a POST."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._app({**scope, "path": scope["path"].rstrip("/") or "/"}, receive, send)
