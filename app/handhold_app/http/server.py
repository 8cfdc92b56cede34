"""Runs the application on uvicorn, in one process: several would each count their own metrics."""

import asyncio
import contextlib
import functools
import gc
import logging
import signal
import socket
import sys
from typing import Any

import httptools
import uvicorn
from prometheus_client import disable_created_metrics
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from handhold.images import MAX_BYTES
from handhold_app.engine.service import Service
from handhold_app.http import track
from handhold_app.http.routes import create_app

log = logging.getLogger("handhold_app.server")

KEEP_ALIVE_SECONDS = 75  # Longer than load balancers keep an idle connection, so that they close it first.
MAX_HEAD_BYTES = 2**16  # of a request line and its headers; more than proxies let through


class Server(uvicorn.Server):
    """On SIGTERM it goes on listening, answering new work with 503, until the work that it has accepted is done."""

    def __init__(self, service: Service) -> None:
        protocol: Any = functools.partial(GuardedProtocol, service.settings.upload_timeout)
        config = uvicorn.Config(
            create_app(service),
            service.settings.host,
            service.settings.port,
            http=protocol,
            ws="websockets-sansio",
            ws_max_size=MAX_BYTES,
            ws_per_message_deflate=False,  # Compressing an answer takes longer than sending it.
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=5,
        )
        super().__init__(config)
        self._service = service

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        service = self._service
        service.draining = True
        log.info("draining", extra={"fields": {"requests": service.open_requests.used}})
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(service.settings.upload_timeout + service.settings.timeout):
                while service.open_requests.used and not self.force_exit:
                    await asyncio.sleep(0.02)
        await super().shutdown(sockets)


def run(service: Service) -> None:
    """Serve until a signal. This takes over the process."""
    model = service.model
    fields = {"model": model.info.name, "version": model.info.version, "backend": model.backend, "device": model.device}
    log.info("loaded", extra={"fields": fields})
    if service.settings.host not in ("127.0.0.1", "localhost", "::1") and not service.settings.api_key:
        log.warning("Listening beyond loopback without a key: anyone who can reach the port can use the model")
    disable_created_metrics()  # type: ignore[no-untyped-call]
    # uvicorn raises the signal again after a clean shutdown, which would read as a crash.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    server = Server(service)
    gc.freeze()  # Or each full collection walks every imported module, while requests wait.
    try:
        server.run()
    finally:
        gc.unfreeze()  # Native libraries report what is left uncollected at exit as leaks.


class GuardedProtocol(HttpToolsProtocol):
    """uvicorn's quick HTTP protocol, mended where a connection could hold resources or lose its body.

    The original waits for ever for a request's headers, takes any amount of them, and reads a refused body without end.
    It also drops the body of a request that offers to upgrade to HTTP/2, as Java's client does by default.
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
                if self._should_upgrade():  # to a WebSocket, which keeps its own time
                    self._close_after(None)
                    return self.handle_websocket_upgrade()
                data = self._head_without_upgrade() + data[upgrade.args[0] :]
                self.parser = httptools.HttpRequestParser(self)
            except httptools.HttpParserError:
                return self.send_400_response("This is not a valid HTTP/1.1 request.")
        if (self._head_bytes or 0) > MAX_HEAD_BYTES:
            self.send_400_response("The request's headers are too long.")

    def _should_upgrade(self) -> bool:
        """On any other route, the offer of a WebSocket is ignored like that of HTTP/2."""
        return self.url.partition(b"?")[0] == track.ROUTE.encode() and super()._should_upgrade()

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
        if not self.parser.should_upgrade() or self._should_upgrade():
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
