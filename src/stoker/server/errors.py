"""Turns exceptions into the error responses of OpenAI's and Anthropic's APIs."""

from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from stoker.chat.cancellation import PreparationCancelledError
from stoker.errors import ContextLengthError, EngineError, StokerError
from stoker.server.activity.record import CLIENT_LEFT, current_record
from stoker.server.paths import usual_path

INTERNAL_ERROR = "Stoker failed on this request. The server's log has the details."
_KEPT_CHARACTERS = 500
_HEADERS = {429: {"Retry-After": "5"}, 500: {"Connection": "close"}}  # uvicorn hangs up after an exception
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}


class RequestError(StokerError):
    """A mistake that the server finds itself, before the engine sees the request."""

    def __init__(self, message: str, *, status: int = 400, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.code = code


def describe(error: Exception) -> tuple[int, dict[str, Any]]:
    """Returns the HTTP status for an error, and its body in OpenAI's shape."""
    message, param, code = _shortened(str(error)), None, None
    match error:
        case RequestError():
            status, param, code = error.status, error.param and _shortened(error.param), error.code
        case ContextLengthError():
            status, code = 400, "context_length_exceeded"
        case StokerError():
            status = 400
        case EngineError():
            status = 503
        case _:
            status, message = 500, INTERNAL_ERROR
    kind = "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
    return status, {"error": {"message": message, "type": kind, "param": param, "code": code}}


def _shortened(text: str) -> str:
    """Cuts the middle out of a long message, which may quote a client's value of any length."""
    return text if len(text) <= 2 * _KEPT_CHARACTERS else f"{text[:_KEPT_CHARACTERS]} [...] {text[-_KEPT_CHARACTERS:]}"


def describe_for_anthropic(error: Exception) -> tuple[int, dict[str, Any]]:
    status, body = describe(error)
    message = body["error"]["message"]
    if isinstance(error, ContextLengthError):  # Claude Code compacts its history only at these very words
        message = f"prompt is too long: {error.tokens} tokens > {error.limit - 1} maximum"
    kind = _ANTHROPIC_TYPES.get(status, "invalid_request_error" if status < 500 else "api_error")
    return status, {"type": "error", "error": {"type": kind, "message": message}}


def add_error_handlers(app: FastAPI) -> None:
    # Starlette logs, after the handler has answered, only what matches nothing narrower than `Exception`: our bugs.
    for kind in (StokerError, EngineError, Exception):
        app.add_exception_handler(kind, _failed)
    app.exception_handler(HTTPException)(_no_route)
    app.add_exception_handler(ClientDisconnect, _client_left)
    app.add_exception_handler(PreparationCancelledError, _client_left)


def error_response(path: str, error: Exception) -> JSONResponse:
    """Returns the error in the shape of the API to which `path` belongs, and notes it for the request's log line."""
    status, body = (describe_for_anthropic if usual_path(path).startswith("/v1/messages") else describe)(error)
    current_record.get().fail(status, body["error"]["message"])
    return JSONResponse(body, status, _HEADERS.get(status))


async def _failed(request: Request, error: Exception) -> Response:
    return error_response(request.scope["path"], error)


async def _no_route(request: Request, error: HTTPException) -> Response:
    path = request.scope["path"]
    response = error_response(path, RequestError(f"{error.detail}: {request.method} {path}", status=error.status_code))
    response.headers.update(error.headers or {})
    return response


async def _client_left(request: Request, error: Exception) -> Response:
    return Response(status_code=CLIENT_LEFT)
