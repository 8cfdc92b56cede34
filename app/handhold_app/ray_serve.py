"""The same application as replicas on a Ray cluster: `serve run handhold_app.ray_serve:build replicas=2`."""

import asyncio

from fastapi import FastAPI
from pydantic import BaseModel, ConfigDict, Field
from ray import serve

from handhold.errors import HandholdError
from handhold_app.engine.service import Service
from handhold_app.engine.settings import Settings, read_settings
from handhold_app.http.routes import create_app

# Ray listens, logs and starts processes by its own settings, `gpus` decides the device, and its dashboard shows keys.
NOT_ARGUMENTS = {"host", "port", "log_level", "workers", "device", "api_key"}


class Arguments(BaseModel):
    """Any further argument is one of `Settings`, for each replica. Paths must exist on every node."""

    model_config = ConfigDict(extra="allow")

    replicas: int = Field(default=2, ge=1)
    cpus: float = Field(default=1, ge=0)  # reserved for each replica
    gpus: float = Field(default=0, ge=0, le=1)  # each replica's share of one card

    def settings(self) -> Settings:
        given = self.model_extra or {}
        if refused := sorted(NOT_ARGUMENTS & given.keys()):
            raise HandholdError(f"Under Ray, these cannot be arguments: {', '.join(refused)}.")
        # The defaults are spelt out, so that the key alone comes from the environment.
        defaults = {name: field.default for name, field in Settings.model_fields.items() if name != "api_key"}
        return read_settings(**defaults | given | {"device": "cuda" if self.gpus else "cpu"})


class Replica:
    def __init__(self, settings: Settings) -> None:
        self._service = Service(settings.load_predictor(), settings)

    def __serve_build_asgi_app__(self) -> FastAPI:
        return create_app(self._service, {"x-replica": serve.get_replica_context().replica_id.unique_id})

    async def check_health(self) -> None:
        """Ray sends a replica no requests before this first returns, and replaces it when this raises."""
        while self._service.warming_up:
            await asyncio.sleep(0.05)
        self._service.check_health()


def build(arguments: Arguments) -> serve.Application:
    settings = arguments.settings()
    deployment = serve.deployment(
        serve.ingress()(Replica),
        name="handhold",
        num_replicas=arguments.replicas,
        ray_actor_options={"num_cpus": arguments.cpus, "num_gpus": arguments.gpus},
        # Well above the queue, so that overload meets the contract's 429 rather than a wait in Ray's proxy.
        max_ongoing_requests=16 * settings.max_queue,
        graceful_shutdown_timeout_s=settings.upload_timeout + settings.timeout,
        health_check_period_s=2,
    )
    application: serve.Application = deployment.bind(settings)
    return application
