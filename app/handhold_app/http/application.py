"""Assembles the ASGI application."""

from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

from fastapi import Depends, FastAPI
from fastapi.openapi.docs import get_swagger_ui_html
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import FileResponse, HTMLResponse
from starlette.staticfiles import StaticFiles

from handhold.errors import InputError
from handhold_app.engine.errors import ServiceError
from handhold_app.engine.service import Service
from handhold_app.http.auth import key_check
from handhold_app.http.middleware import RequestRecorder
from handhold_app.http.openapi import BEARER
from handhold_app.http.responses import on_refusal, on_routing_error
from handhold_app.http.routes import model_routes, probe_routes

WEB = Path(__file__).parents[1] / "web"


class _Application(FastAPI):
    def openapi(self) -> dict[str, Any]:
        schema = super().openapi()
        schema["components"]["securitySchemes"] = BEARER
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
        exception_handlers={InputError: on_refusal, ServiceError: on_refusal, HTTPException: on_routing_error},
    )
    settings = service.settings
    guards = [Depends(key_check(settings.api_key))] if settings.api_key else []
    app.include_router(model_routes(service), dependencies=guards)
    app.include_router(probe_routes(service))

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
