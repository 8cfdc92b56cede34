"""The routes of the contract. Handlers read requests themselves; `schemas` describes them for OpenAPI."""

import asyncio
from collections.abc import Coroutine
from contextlib import ExitStack
from dataclasses import asdict
from typing import Any

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from handhold import formats
from handhold.bundle.templates import Template
from handhold.errors import InputError
from handhold.options import OPTION_NAMES, match_object, name_options, parse_options
from handhold_app.engine.errors import ServiceError, abandoned
from handhold_app.engine.service import Service
from handhold_app.http import openapi
from handhold_app.http.presentation import PRESENTATION_OPTIONS, choose_format, parse_presentation
from handhold_app.http.responses import json_bytes, json_response, negotiated_response
from handhold_app.http.uploads import read_upload


def model_routes(service: Service) -> APIRouter:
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
                image, form = await read_upload(request, service.settings.upload_timeout, service.buffered_bytes, held)
            given = name_options(request.query_params.multi_items() + form, OPTION_NAMES + PRESENTATION_OPTIONS)
            options = parse_options({name: given[name] for name in OPTION_NAMES if name in given}, names)
            presentation = parse_presentation(given, request.headers.get("accept", ""))
            body = await _unless_abandoned(request, service.predict(image, options, presentation))
        return negotiated_response(body, presentation.format, "prediction")

    @router.get("/objects", **openapi.list_objects())
    async def list_objects(request: Request) -> Response:
        """The objects that the model knows."""
        name_options(request.query_params.multi_items(), ())
        return json_response({"objects": [_describe(template) for template in templates.values()]})

    @router.get("/objects/{name}", **openapi.get_object())
    async def get_object(request: Request, name: str) -> Response:
        """One object's template, in its model frame. The name may lack its number."""
        try:
            template = templates[match_object(name, names)]
        except InputError as error:
            raise ServiceError("not_found", str(error), "name") from None
        given = name_options(request.query_params.multi_items(), ("format",))
        chosen = choose_format(given.get("format"), request.headers.get("accept", ""), ("json", "glb"))
        if chosen == "glb":
            body = formats.template_glb(template)
        else:
            body = json_bytes(_describe(template) | {"vertices": template.vertices, "faces": template.faces})
        return negotiated_response(body, chosen, template.name)

    return router


def probe_routes(service: Service) -> APIRouter:
    """The routes for orchestrators and Prometheus. None waits for the model or for a thread."""
    router = APIRouter()

    @router.get("/health", **openapi.health())
    async def health() -> Response:
        """Whether the server is alive. Restart it if this keeps failing."""
        service.check_health()
        return json_response({"status": "ok"})

    @router.get("/ready", **openapi.ready())
    async def ready() -> Response:
        """Whether requests are admitted, and the model, backend, device and precision that are really in use."""
        service.check_ready()
        model = service.model
        runtime = {"backend": model.backend, "device": model.device, "precision": model.precision}
        return json_response({"status": "ready", "model": asdict(model.info)} | runtime)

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
            raise abandoned() from None
        raise
    finally:
        left.cancel()
