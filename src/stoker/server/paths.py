"""The other spellings of the server's paths."""

import re

from starlette.types import ASGIApp, Receive, Scope, Send

_WITHOUT_VERSION = re.compile(r"/(chat/completions|completions|messages|responses|models)(/|$)")


def usual_path(path: str) -> str:
    """Returns the path under which a route is declared. Like llama-server, the server takes them without `/v1` too."""
    path = path.rstrip("/") or "/"
    return "/health" if path == "/v1/health" else f"/v1{path}" if _WITHOUT_VERSION.match(path) else path


def route_of(scope: Scope) -> str:
    """Returns a request's usual path, without the prefix under which Ray Serve may have mounted the server."""
    return usual_path(scope["path"].removeprefix(scope.get("root_path", "")))


class UsualPaths:
    """Rewrites each request's path. Starlette would redirect, which many clients do not follow for a POST."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._app({**scope, "path": scope.get("root_path", "") + route_of(scope)}, receive, send)
