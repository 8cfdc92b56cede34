"""What every request gets, whatever its route: an id, a log line, a count, and the same body for any error."""

import logging
import re
import secrets
import time
from collections.abc import Mapping

import orjson
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from handhold.errors import RequestError, ServerError
from handhold_app.engine.metrics import Metrics

log = logging.getLogger("handhold_app.requests")

STATUSES = {
    "unauthorized": 401,
    "not_found": 404,
    "method_not_allowed": 405,
    "upload_timeout": 408,
    "too_many_bytes": 413,
    "too_many_pixels": 413,
    "unsupported_image": 415,
    "empty_image": 422,
    "damaged_image": 422,
    "invalid_form": 422,
    "invalid_option": 422,
    "unknown_option": 422,
    "repeated_option": 422,
    "unknown_object": 422,
    "queue_full": 429,
    "abandoned": 499,  # Seen in logs and metrics only: the client has gone.
    "internal_error": 500,
    "warming_up": 503,
    "draining": 503,
    "unhealthy": 503,
    "deadline_exceeded": 504,
}
_STREAM_STATUSES = {"foreign_origin": 403, "too_many_streams": 429}  # only `/track` has these
_ERROR_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    408: {"Connection": "close"},
    429: {"Retry-After": "1"},
    503: {"Retry-After": "1"},
}
_REQUEST_ID = re.compile(r"[A-Za-z0-9_.:-]{1,64}")
_PROBES = ("/health", "/ready", "/metrics")


class RequestRecorder:
    """Gives each request an id, a log line and a count, and turns a crash into a 500 with the usual body."""

    def __init__(self, app: ASGIApp, metrics: Metrics, headers: Mapping[str, str]) -> None:
        self._app = app
        self._metrics = metrics
        self._headers = Headers({"x-content-type-options": "nosniff", **headers}).raw
        for status in {200, *STATUSES.values()}:  # Series start at zero, or `rate` would miss the first event of each.
            metrics.requests.labels("/predict", status)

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
            await error_response(scope, ServerError("internal_error", text))(scope, receive, send_with_id)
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


async def on_refusal(request: Request, error: RequestError) -> Response:
    return error_response(request.scope, error)


async def on_disconnect(request: Request, _: ClientDisconnect) -> Response:
    return error_response(
        request.scope, ServerError("abandoned", "The client closed the connection before the answer.")
    )


async def on_routing_error(request: Request, error: HTTPException) -> Response:
    if error.status_code == 405:
        refusal = ServerError("method_not_allowed", "This route does not take that method. See the Allow header.")
    else:
        refusal = ServerError("not_found", "There is nothing at this path. GET /docs lists the routes.")
    response = error_response(request.scope, refusal)
    response.headers.update(error.headers or {})
    return response


def status_of(error: RequestError) -> int:
    return (STATUSES | _STREAM_STATUSES).get(error.code, 422)


def error_response(scope: Scope, error: RequestError) -> Response:
    """The answer to `error`. Its code is left in `scope` for the log and the metrics."""
    scope["handhold.error"] = error.code
    status = status_of(error)
    return Response(orjson.dumps({"error": error.to_dict()}), status, _ERROR_HEADERS.get(status), "application/json")
