"""Closes the connections of clients that have stopped reading. That cancels their requests, as any disconnect does."""

import asyncio
import socket

import uvicorn

UNREAD_SECONDS = 300
# Linux doubles this. Left alone it would grow to megabytes, which is many thousands of tokens that nobody reads.
_SEND_BUFFER_BYTES = 128 * 1024
_TICKS_PER_SECOND = 10  # how often uvicorn calls `on_tick`


class UnreadClosingServer(uvicorn.Server):
    """Closes a connection whose unsent data has not shrunk for `UNREAD_SECONDS`.

    It counts uvicorn's ticks instead of reading a clock, so time in which the process is stopped does not count.
    """

    def __init__(self, config: uvicorn.Config) -> None:
        super().__init__(config)
        self._unsent: dict[asyncio.Transport, tuple[int, int]] = {}  # unsent bytes, and seconds since they last shrank

    def run(self, sockets: list[socket.socket] | None = None) -> None:
        for listener in sockets or ():  # connections inherit it
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER_BYTES)
        super().run(sockets)

    async def on_tick(self, counter: int) -> bool:
        if counter % _TICKS_PER_SECOND == 0:
            self.count_second()
        return await super().on_tick(counter)

    def count_second(self) -> None:
        before, self._unsent = self._unsent, {}
        for transport in [connection.transport for connection in self.server_state.connections]:
            if size := transport.get_write_buffer_size():
                earlier_size, seconds = before.get(transport, (0, 0))
                seconds = seconds + 1 if size >= earlier_size else 0
                self._unsent[transport] = size, seconds
                if seconds >= UNREAD_SECONDS:
                    transport.abort()  # `close` would wait until the rest had been sent
