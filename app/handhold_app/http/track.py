"""`WS /track`: an image in each binary message, and a JSON answer for each one that is run."""

import asyncio
import base64
import logging
import secrets
import time
from contextlib import suppress

import orjson
from starlette.websockets import WebSocket, WebSocketDisconnect, WebSocketDisconnected

from handhold import formats
from handhold.errors import InputError, RequestError, ServerError
from handhold.options import ANSWER_OPTIONS, OPTIONS, Rate, name_options, parse_query
from handhold_app.engine.service import Service
from handhold_app.engine.stream import Frame, Stream
from handhold_app.http.access import bearer, check_key, check_origin
from handhold_app.http.middleware import error_response, status_of

log = logging.getLogger("handhold_app.streams")

ROUTE = "/track"
# A browser can set no header on a WebSocket. It offers these two subprotocols, the second with the key in base64url.
SUBPROTOCOL, KEY_PREFIX = "handhold", "key."
FPS = Rate(0.001, 1000)
LASTING = ("draining", "unhealthy")  # errors after which no later frame would fare better
POLICY_VIOLATION, TRY_AGAIN_LATER = 1008, 1013  # closing codes


async def track(websocket: WebSocket, service: Service) -> None:
    """A caller without access is refused the handshake. Any other refusal is a message, which a browser can read."""
    settings, subprotocols = service.settings, websocket.scope.get("subprotocols", ())
    try:
        check_origin(websocket.headers, settings.cors_origins)
        if settings.api_key:
            check_key(settings.api_key, bearer(websocket.headers) or _key_among(subprotocols))
    except ServerError as error:
        service.metrics.requests.labels(ROUTE, status_of(error)).inc()
        return await websocket.send_denial_response(error_response(websocket.scope, error))
    with suppress(WebSocketDisconnect, WebSocketDisconnected, TimeoutError):
        await websocket.accept(SUBPROTOCOL if SUBPROTOCOL in subprotocols else None)
        try:
            await _Connection(websocket, service).run()
        except RequestError as error:
            service.metrics.requests.labels(ROUTE, status_of(error)).inc()
            async with asyncio.timeout(settings.upload_timeout):
                await websocket.send_text(orjson.dumps({"error": error.to_dict()}).decode())
                is_passing = status_of(error) in (429, 503)
                await websocket.close(TRY_AGAIN_LATER if is_passing else POLICY_VIOLATION, error.code)


def _key_among(subprotocols: list[str]) -> bytes:
    encoded = next((name.removeprefix(KEY_PREFIX) for name in subprotocols if name.startswith(KEY_PREFIX)), "")
    try:
        return base64.urlsafe_b64decode(encoded + "==")
    except ValueError:
        return b""


class _Connection:
    def __init__(self, websocket: WebSocket, service: Service) -> None:
        self._websocket, self._service, self._id = websocket, service, secrets.token_hex(8)
        given = name_options(websocket.query_params.multi_items(), (*OPTIONS, *ANSWER_OPTIONS, "fps"))
        fps = FPS.parse("fps", given.pop("fps")) if "fps" in given else None
        options, answer = parse_query(given.items(), tuple(service.model.objects))
        if answer.format not in (None, "json"):
            raise InputError("invalid_option", "A stream is answered in JSON. Leave out `format`.", "format")
        self._stream, self._mesh, self._answered = Stream(service, options, fps), answer.mesh, 0

    async def run(self) -> None:
        """Until the client leaves, or a `RequestError` ends the stream."""
        service = self._service
        service.check_ready()
        if service.streams.full:
            raise ServerError("too_many_streams", f"All {service.streams.limit} streams are in use. Try again later.")
        with service.streams.hold():
            tasks = [asyncio.create_task(work) for work in (self._receive(), self._answer())]
            try:
                finished, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
                await asyncio.gather(*finished)
            finally:
                for task in tasks:
                    task.cancel()
                log.info("stream", extra={"fields": {"request_id": self._id, "frames": self._answered}})

    async def _receive(self) -> None:
        while (message := await self._websocket.receive())["type"] == "websocket.receive":
            self._stream.offer(message.get("bytes") or b"")  # Text is answered as an empty image.

    async def _answer(self) -> None:
        patience = self._service.settings.stream_timeout
        while True:
            try:
                async with asyncio.timeout(patience):
                    frame = await self._stream.next_frame()
            except TimeoutError:
                raise ServerError("upload_timeout", f"No frame came for {patience:g} s. Connect again.") from None
            answer = await self._answer_to(frame)
            try:
                async with asyncio.timeout(patience):
                    await self._websocket.send_text(f'{{"frame":{frame.number},{answer[1:].decode()}')
            except TimeoutError:
                return  # The client has stopped reading.
            self._answered += 1

    async def _answer_to(self, frame: Frame) -> bytes:
        """A JSON object: the prediction, or what was wrong with this frame."""
        metrics, start = self._service.metrics, time.perf_counter()
        try:
            if not frame.image:
                raise InputError("empty_image", "Send each image as one binary message, not as text.", "image")
            prediction = await self._stream.track(frame)
            with metrics.stages["encode"].time():
                answer = formats.to_json(prediction, self._mesh)
        except RequestError as refusal:
            error = refusal
        except Exception:
            log.exception("frame failed", extra={"fields": {"request_id": self._id}})
            text = f"The server failed. Its log has the cause under request id {self._id}; report that."
            error = ServerError("internal_error", text)
        else:
            metrics.requests.labels(ROUTE, 200).inc()
            metrics.request_seconds.labels(ROUTE).observe(time.perf_counter() - start)
            return answer
        if error.code in metrics.drops:
            metrics.drops[error.code].inc()
        if error.code in LASTING:
            raise error
        metrics.requests.labels(ROUTE, status_of(error)).inc()
        return orjson.dumps({"error": error.to_dict()})
