"""Closes connections that hold a socket without sending a request."""

import asyncio
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol


class ImpatientProtocol(HttpToolsProtocol):
    """uvicorn waits for ever for a request's headers, and for the rest of a body that it has already refused."""

    def __init__(self, patience: float, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._patience = patience
        self._closer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._close_after(self._patience)

    def connection_lost(self, exc: Exception | None) -> None:
        self._close_after(None)
        super().connection_lost(exc)

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._close_after(self._patience)

    def on_headers_complete(self) -> None:
        self._close_after(None)  # From here the application keeps the time.
        super().on_headers_complete()

    def on_response_complete(self) -> None:
        if self.cycle.response_complete:  # Otherwise a pipelined request is next.
            # Closing at once on a sender who is not done would reset the connection, and lose the answer.
            self._close_after(self._patience if self.cycle.more_body else self.timeout_keep_alive)
        super().on_response_complete()

    def on_message_complete(self) -> None:
        super().on_message_complete()
        if self.cycle.response_complete:
            self._close_after(self.timeout_keep_alive)

    def _close_after(self, seconds: float | None) -> None:
        if self._closer:
            self._closer.cancel()
        self._closer = None if seconds is None else self.loop.call_later(seconds, self.transport.abort)
