"""Gives each request an id, a log line and a count, and turns a crash into the contract's 500."""

import logging
import re
import secrets
import time
from collections.abc import Mapping

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from handhold_app.engine.errors import ServiceError
from handhold_app.engine.metrics import Metrics
from handhold_app.http.responses import error_response

log = logging.getLogger("handhold_app.requests")

_REQUEST_ID = re.compile(r"[A-Za-z0-9_.:-]{1,64}")
_PROBES = ("/health", "/ready", "/metrics")


class RequestRecorder:
    def __init__(self, app: ASGIApp, metrics: Metrics, headers: Mapping[str, str]) -> None:
        self._app = app
        self._metrics = metrics
        self._headers = Headers({"x-content-type-options": "nosniff", **headers}).raw

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        start = time.perf_counter()
        offered = Headers(scope=scope).get("x-request-id", "")
        request_id = offered if _REQUEST_ID.fullmatch(offered) else secrets.token_hex(8)
        status = 0

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] = [
                    *message.get("headers", ()),
                    *self._headers,
                    (b"x-request-id", request_id.encode()),
                ]
            await send(message)

        try:
            await self._app(scope, receive, send_with_id)
        except Exception:
            log.exception("request failed", extra={"fields": {"request_id": request_id}})
            if status:
                raise
            text = f"The server failed. Its log has the cause under request id {request_id}; report that."
            await error_response(scope, ServiceError("internal_error", text))(scope, receive, send_with_id)
        self._record(scope, request_id, status, time.perf_counter() - start)

    def _record(self, scope: Scope, request_id: str, status: int, seconds: float) -> None:
        route = getattr(scope.get("route"), "path", "other")  # The pattern: the path itself is the user's text.
        code = scope.get("handhold.error")
        self._metrics.requests.labels(route, status).inc()
        if status < 400:
            self._metrics.request_seconds.labels(route).observe(seconds)
        elif route == "/predict" and code in self._metrics.drops:
            self._metrics.drops[code].inc()
        fields = {
            "request_id": request_id,
            "method": scope["method"],
            "route": route,
            "status": status,
            "code": code,
            "ms": round(seconds * 1000, 2),
        }
        level = logging.DEBUG if route in _PROBES and status < 400 else logging.INFO
        log.log(level, "request", extra={"fields": fields})
