"""Gives each HTTP request a record, logs it at its end, and keeps the latest for the page."""

import itertools
from collections import deque
from collections.abc import Iterable

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from stoker.chat.conversation import Json
from stoker.server.activity.record import RequestRecord, current_record

LISTED_REQUESTS = 20  # the page shows this many open requests, and as many that have ended
# Keys of ASGI's scope, behind --replicas:
REPLICA = "stoker.replica"  # the number of the replica that has the request
BROADCAST = "stoker.broadcast"  # every replica has the request, so the front logs it


class RecentRequests:
    """The POST requests that are open, and the latest that have ended."""

    def __init__(self) -> None:
        self.numbers = itertools.count(1)
        self.open: dict[str, RequestRecord] = {}
        self.ended: deque[RequestRecord] = deque(maxlen=LISTED_REQUESTS)

    def figures(self) -> list[Json]:
        """Returns the page's rows, newest first. Of many open requests it lists the oldest, which run next."""
        records = {*list(self.open.values())[:LISTED_REQUESTS], *list(self.ended)}  # `list` copies in one step
        return newest_first(record.figures() for record in records)


def newest_first(rows: Iterable[Json]) -> list[Json]:
    return sorted(rows, key=lambda row: -row["arrived_at"])


class RequestLog:
    """The ASGI middleware. The code that handles a request adds to its record through `current_record`."""

    def __init__(self, app: ASGIApp, recent: RecentRequests | None = None) -> None:
        self._app, self._recent = app, recent

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        record = RequestRecord(scope["method"], scope["path"])
        record.is_logged = BROADCAST not in scope
        current_record.set(record)
        if recent := self._recent if scope["method"] == "POST" and record.is_logged else None:
            replica = f"{scope[REPLICA]}." if REPLICA in scope else ""
            record.label = f"#{replica}{next(recent.numbers)}"
            recent.open[record.label] = record

        async def send_and_note(message: Message) -> None:
            record.status = message.get("status", record.status)
            await send(message)

        try:
            await self._app(scope, receive, send_and_note)
        except Exception as error:  # Starlette answers it outside all middleware, and uvicorn logs its traceback
            record.status = record.status or 500
            record.fail(500, type(error).__name__)
            raise
        finally:
            record.end()
            if recent:
                recent.ended.append(record)
                del recent.open[record.label]
