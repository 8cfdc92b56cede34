"""uvicorn's quick HTTP protocol, mended where a connection could hold resources or lose its body."""

import asyncio
from typing import Any

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

MAX_HEAD_BYTES = 2**16


class GuardedProtocol(HttpToolsProtocol):
    """The original waits for ever for a request's headers, takes any amount of them, and reads a refused body without
    end. It also drops the body of a request that offers to upgrade to HTTP/2, as Java's client does by default.
    """

    def __init__(self, patience: float, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._patience = patience
        self._closer: asyncio.TimerHandle | None = None
        self._head_bytes: int | None = None  # None unless a request's head is being read.

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._close_after(self._patience)

    def connection_lost(self, exc: Exception | None) -> None:
        self._close_after(None)
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        if self._head_bytes is not None:
            self._head_bytes += len(data)
        while data:
            try:
                self.parser.feed_data(data)
                data = b""
            except httptools.HttpParserUpgrade as upgrade:
                data = self._head_without_upgrade() + data[upgrade.args[0] :]
                self.parser = httptools.HttpRequestParser(self)
            except httptools.HttpParserError:
                return self.send_400_response("This is not a valid HTTP/1.1 request.")
        if (self._head_bytes or 0) > MAX_HEAD_BYTES:
            self.send_400_response("The request's headers are too long.")

    def _head_without_upgrade(self) -> bytes:
        start = b"%b %b HTTP/%b" % (self.parser.get_method(), self.url, self.parser.get_http_version().encode())
        headers = [b"%b: %b" % header for header in self.headers if header[0] != b"upgrade"]
        return b"\r\n".join([start, *headers, b"", b""])

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._head_bytes = 0
        self._close_after(self._patience)

    def on_headers_complete(self) -> None:
        if self.parser.get_method() == b"CONNECT":  # The parser would ask for an upgrade again and again.
            raise ValueError("not a proxy")
        if not self.parser.should_upgrade():
            self._head_bytes = None
            self._close_after(None)  # From here the application keeps the time.
            super().on_headers_complete()

    def on_response_complete(self) -> None:
        if self.cycle.response_complete:  # Otherwise a pipelined request is next.
            # Closing at once on a sender who is not done would reset the connection, and lose the answer.
            self._close_after(self._patience if self.cycle.more_body else self.timeout_keep_alive)
        super().on_response_complete()

    def on_message_complete(self) -> None:
        if self.parser.should_upgrade():
            return
        super().on_message_complete()
        if self.cycle.response_complete:
            self._close_after(self.timeout_keep_alive)

    def _close_after(self, seconds: float | None) -> None:
        if self._closer:
            self._closer.cancel()
        self._closer = None if seconds is None else self.loop.call_later(seconds, self.transport.abort)
