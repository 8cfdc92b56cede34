"""The application and its routes. Handlers read requests themselves; `openapi` only describes them."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Mapping, Sequence
from contextlib import ExitStack, asynccontextmanager
from dataclasses import asdict, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any
from urllib.parse import quote

import orjson
from fastapi import APIRouter, Depends, FastAPI, Request, Response, WebSocket
from fastapi.openapi.docs import get_swagger_ui_html
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.responses import FileResponse, HTMLResponse
from starlette.staticfiles import StaticFiles

from handhold import formats
from handhold.bundle.templates import Template
from handhold.errors import InputError, RequestError, ServerError
from handhold.options import AnswerFormat, Choice, match_object, name_options, parse_query
from handhold_app.engine.service import Service
from handhold_app.http import openapi, track
from handhold_app.http.access import bearer, check_key
from handhold_app.http.middleware import RequestRecorder, on_disconnect, on_refusal, on_routing_error
from handhold_app.http.openapi import MEDIA_TYPES, PREDICTION_FORMATS, TEMPLATE_FORMATS
from handhold_app.http.uploads import read_upload

WEB = Path(__file__).parents[1] / "web"


class _Application(FastAPI):
    def openapi(self) -> dict[str, Any]:
        schema = super().openapi()
        schema["components"]["securitySchemes"] = openapi.BEARER
        return schema


def create_app(service: Service, headers: Mapping[str, str] | None = None) -> FastAPI:
    """The application, whose lifespan starts and stops `service`. `headers` are added to every answer."""

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        service.start()
        yield
        service.stop()

    app = _Application(
        title="handhold",
        summary="Hand mesh, object pose and contact from one RGB photograph",
        version=version("handhold"),
        lifespan=lifespan,
        docs_url=None,
        redoc_url=None,
        exception_handlers={RequestError: on_refusal, ClientDisconnect: on_disconnect, HTTPException: on_routing_error},
    )
    settings = service.settings
    guards = [Depends(_key_check(settings.api_key))] if settings.api_key else []
    app.include_router(_model_routes(service), dependencies=guards)
    app.include_router(_probe_routes(service))

    @app.websocket(track.ROUTE)
    async def stream(websocket: WebSocket) -> None:
        await track.track(websocket, service)

    @app.get("/", include_in_schema=False)
    async def page() -> FileResponse:
        return FileResponse(WEB / "index.html")

    @app.get("/docs", include_in_schema=False)
    async def docs() -> HTMLResponse:
        """Swagger UI from this server's own copy. Addresses are relative, so it works behind a path prefix."""
        return get_swagger_ui_html(
            title="handhold API",
            openapi_url="openapi.json",
            swagger_js_url="static/vendor/swagger-ui/swagger-ui-bundle.js",
            swagger_css_url="static/vendor/swagger-ui/swagger-ui.css",
            swagger_favicon_url="data:,",
        )

    app.mount("/static", StaticFiles(directory=WEB))

    app.add_middleware(RequestRecorder, metrics=service.metrics, headers=headers or {})
    if settings.cors_origins:  # Added last, so that it is outermost and a 500 gets its headers too.
        app.add_middleware(
            CORSMiddleware,
            allow_origins=settings.cors_origins,
            allow_methods=("GET", "POST"),
            allow_headers=("Authorization", "Content-Type", "X-Request-ID"),
            expose_headers=("Retry-After", "X-Request-ID"),
        )
    return app


def _model_routes(service: Service) -> APIRouter:
    """The routes that a key protects."""
    router = APIRouter()
    templates = service.model.objects
    names = tuple(templates)

    @router.post("/predict", **openapi.predict(names))
    async def predict(request: Request) -> Response:
        """Find each hand, the object that it holds or reaches for, and their contact."""
        service.check_ready()
        service.check_room()  # Asked again at admission; asking now spares a hopeless upload.
        with service.open_requests.hold(), ExitStack() as held:
            with service.metrics.stages["upload"].time():
                upload = await read_upload(request, service.settings.upload_timeout, service.buffered_bytes, held)
            options, answer = parse_query(request.query_params.multi_items() + upload.options, names)
            chosen = answer.format or _negotiate(request, PREDICTION_FORMATS)
            work = service.predict(upload.image, options, replace(answer, format=chosen), upload.depth)
            body = await _unless_abandoned(request, work)
        return _file_response(body, chosen, "prediction")

    @router.get("/hand", **openapi.get_hand())
    async def get_hand(request: Request) -> Response:
        """The rig as a skinned GLB. Posed by a hand's `pose`, `shape` and wrist, it gives that hand's `vertices`."""
        given = name_options(request.query_params.multi_items(), ("side",))
        word = openapi.RIG_SIDE.kind.parse("side", given.get("side", openapi.RIG_SIDE.default))
        body = formats.rig_glb("left" if word == "left" else "right", service.model.hand_faces)
        return _file_response(body, "glb", f"{word}_hand")

    @router.get("/objects", **openapi.list_objects())
    async def list_objects(request: Request) -> Response:
        """The objects that the model knows."""
        name_options(request.query_params.multi_items(), ())
        return _json_response({"objects": [_describe(template) for template in templates.values()]})

    @router.get("/objects/{name}", **openapi.get_object())
    async def get_object(request: Request, name: str) -> Response:
        """One object's template, in its model frame. The name may lack its number."""
        try:
            template = templates[match_object(name, names)]
        except InputError as error:
            raise ServerError("not_found", str(error), "name") from None
        given = name_options(request.query_params.multi_items(), ("format",))
        named = Choice(TEMPLATE_FORMATS).parse("format", given["format"]) if given else None
        chosen = named or _negotiate(request, TEMPLATE_FORMATS)
        if chosen == "glb":
            body = formats.template_glb(template)
        else:
            body = _json_bytes(_describe(template) | {"vertices": template.vertices, "faces": template.faces})
        return _file_response(body, chosen, template.name)

    return router


def _probe_routes(service: Service) -> APIRouter:
    """The routes for orchestrators and Prometheus. None waits for the model or for a thread."""
    router = APIRouter()

    @router.get("/health", **openapi.health())
    async def health() -> Response:
        """Whether the server is alive. Restart it if this keeps failing."""
        service.check_health()
        return _json_response({"status": "ok"})

    @router.get("/ready", **openapi.ready())
    async def ready() -> Response:
        """Whether requests are admitted, and the model, backend, device and precision that are really in use."""
        service.check_ready()
        model = service.model
        runtime = {"backend": model.backend, "device": model.device, "precision": model.precision}
        return _json_response({"status": "ready", "model": asdict(model.info)} | runtime)

    @router.get("/metrics", **openapi.metrics())
    async def metrics() -> Response:
        """Metrics in Prometheus's text format."""
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    return router


def _describe(template: Template) -> dict[str, object]:
    return {"name": template.name, "size": template.size, "symmetries": template.symmetries}


async def _unless_abandoned(request: Request, work: Coroutine[Any, Any, bytes]) -> bytes:
    """Await `work`, but cancel it if the client leaves, which the framework does not do."""
    task = asyncio.create_task(work)
    left = asyncio.ensure_future(request.receive())  # After the body, the only message is the disconnect.
    left.add_done_callback(lambda _: task.cancel())
    try:
        return await task
    except asyncio.CancelledError:
        if left.done():
            raise ClientDisconnect from None
        raise
    finally:
        left.cancel()


def _key_check(key: str) -> Callable[[Request], Awaitable[None]]:
    """A FastAPI dependency that refuses requests without `key`, before their bodies are read."""

    async def check(request: Request) -> None:
        check_key(key, bearer(request.headers))

    return check


def _negotiate(request: Request, offered: Sequence[AnswerFormat]) -> AnswerFormat:
    """The format that `Accept` rates highest. In a tie, the one that it names most exactly, then the first offered."""
    ratings = _accept_ratings(request.headers.get("accept", ""))

    def rank(name: AnswerFormat) -> tuple[float, int]:
        media_type = MEDIA_TYPES[name]
        for vagueness, pattern in enumerate((media_type, media_type.partition("/")[0] + "/*", "*/*")):
            if pattern in ratings:
                return ratings[pattern], -vagueness if ratings[pattern] else 0
        return 0, 0

    return max(offered, key=rank)


def _accept_ratings(accept: str) -> dict[str, float]:
    ratings = {}
    for item in accept.lower().replace(" ", "").split(","):
        pattern, *parameters = item.split(";")
        try:
            ratings[pattern] = next((float(text[2:]) for text in parameters if text.startswith("q=")), 1.0)
        except ValueError:
            continue
    return ratings


def _file_response(body: bytes, format: str, name: str) -> Response:
    """An answer in the format that the request chose. `name` is the file's, without a suffix, if it is saved."""
    headers = {"Vary": "Accept"}
    if format == "glb":  # Browsers cannot show it, and Swagger UI reads it as text unless it is an attachment.
        headers["Content-Disposition"] = f"attachment; filename*=UTF-8''{quote(name, safe='')}.glb"
    return Response(body, media_type=MEDIA_TYPES[format], headers=headers)


def _json_bytes(content: object) -> bytes:
    return orjson.dumps(content, option=orjson.OPT_SERIALIZE_NUMPY)


def _json_response(content: object) -> Response:
    return Response(_json_bytes(content), media_type="application/json")
