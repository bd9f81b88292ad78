"""What a client is told when its request fails."""

from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from stoker.errors import ContextLengthError, EngineError, StokerError


class RequestError(StokerError):
    """A mistake that the server finds itself, before the engine sees the request."""

    def __init__(self, message: str, *, status: int = 400, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.code = code


def describe(error: Exception) -> tuple[int, dict[str, Any]]:
    """The status, and the body in OpenAI's shape."""
    message, param, code = str(error), None, None
    match error:
        case RequestError():
            status, param, code = error.status, error.param, error.code
        case ContextLengthError():
            status, code = 400, "context_length_exceeded"
        case StokerError():
            status = 400
        case EngineError():
            status = 503
        case _:
            status, message = 500, "Stoker failed on this request. The server's log has the details."
    kind = "invalid_request_error" if status < 500 else "server_error"
    return status, {"error": {"message": message, "type": kind, "param": param, "code": code}}


def add_error_handlers(app: FastAPI) -> None:
    # Starlette logs, after the handler has answered, only what matches nothing narrower than `Exception`: our bugs.
    for kind in (StokerError, EngineError, Exception):
        app.add_exception_handler(kind, _failed)
    app.exception_handler(HTTPException)(_no_route)
    app.add_exception_handler(ClientDisconnect, _client_left)


async def _failed(request: Request, error: Exception) -> Response:
    status, body = describe(error)
    return JSONResponse(body, status)


async def _no_route(request: Request, error: HTTPException) -> Response:
    _, body = describe(RequestError(f"{error.detail}: {request.method} {request.scope['path']}"))
    return JSONResponse(body, error.status_code, error.headers)


async def _client_left(request: Request, error: Exception) -> Response:
    return Response(status_code=499)  # nobody reads it
