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

import uvicorn
from prometheus_client import disable_created_metrics

from handhold_app.engine.service import Service
from handhold_app.http.application import create_app
from handhold_app.http.connections import GuardedProtocol

log = logging.getLogger(__name__)

KEEP_ALIVE_SECONDS = 75  # Longer than load balancers keep an idle connection, so that they close it first.


class Server(uvicorn.Server):
    """On SIGTERM it goes on listening, answering new work with 503, until the work that it has accepted is done."""

    def __init__(self, service: Service, host: str, port: int) -> None:
        protocol: Any = functools.partial(GuardedProtocol, service.settings.upload_timeout)
        config = uvicorn.Config(
            create_app(service),
            host,
            port,
            http=protocol,
            ws="none",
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


def run(service: Service, host: str, port: int) -> None:
    """Serve until a signal. This takes over the process."""
    model = service.model
    fields = {"model": model.info.name, "version": model.info.version, "backend": model.backend, "device": model.device}
    log.info("loaded", extra={"fields": fields})
    if host not in ("127.0.0.1", "localhost", "::1") and not service.settings.api_key:
        log.warning("Listening beyond loopback without a key: anyone who can reach the port can use the model")
    disable_created_metrics()  # type: ignore[no-untyped-call]
    # uvicorn raises the signal again after a clean shutdown, which would read as a crash.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    server = Server(service, host, port)
    gc.freeze()  # Or each full collection walks every imported module, while requests wait.
    try:
        server.run()
    finally:
        gc.unfreeze()  # Native libraries report what is left uncollected at exit as leaks.
