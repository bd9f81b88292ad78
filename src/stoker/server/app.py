"""The application: which routes exist, and who may call them."""

import secrets

from fastapi import Depends, FastAPI, Request, Response
from fastapi.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from stoker.engine.llm import LLM
from stoker.errors import EngineError
from stoker.server import chat, completions, models
from stoker.server.errors import RequestError, add_error_handlers

_APIS = (chat, completions, models)


def create_app(llm: LLM, model_name: str, api_key: str | None = None) -> FastAPI:
    app = FastAPI(openapi_url=None)
    app.add_middleware(_IgnoreTrailingSlash)
    add_error_handlers(app)

    async def check_key(request: Request) -> None:
        if api_key is not None and not secrets.compare_digest(_bearer_token(request), api_key.encode()):
            message = "The API key is missing or wrong. Send it in the header 'Authorization: Bearer KEY'."
            raise RequestError(message, status=401, code="invalid_api_key")

    for api in _APIS:
        app.include_router(api.routes(llm, model_name), dependencies=[Depends(check_key)])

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
