"""The same application as replicas on a Ray cluster: `serve run handhold_app.ray_serve:build replicas=2`."""

import asyncio
import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Literal

from fastapi import FastAPI
from pydantic import BaseModel, ConfigDict, Field
from ray import serve

from handhold import Predictor
from handhold_app.engine.service import Model, Service
from handhold_app.engine.settings import Settings, split_origins
from handhold_app.http.application import create_app


class Arguments(BaseModel):
    """Those that `handhold serve` has too mean the same here. Paths must exist on every node."""

    model_config = ConfigDict(extra="forbid")

    replicas: int = Field(2, ge=1)
    cpus: float = Field(1, ge=0)  # reserved for each replica
    gpus: float = Field(0, ge=0, le=1)  # each replica's share of one card
    model: Path | None = None
    backend: Literal["auto", "onnx", "torch"] = "auto"
    precision: Literal["float32", "float16", "int8"] = "float32"
    mano: Path | None = None
    max_batch: int = Settings.max_batch
    max_queue: int = Settings.max_queue
    timeout: float = Settings.timeout
    upload_timeout: float = Settings.upload_timeout
    decoders: int = Settings.decoders
    cors_origins: str = ""


class Replica:
    def __init__(self, load: Callable[[], Model], settings: Settings) -> None:
        self._service = Service(load(), settings)

    def __serve_build_asgi_app__(self) -> FastAPI:
        return create_app(self._service, {"x-replica": serve.get_replica_context().replica_id.unique_id})

    async def check_health(self) -> None:
        """Ray sends a replica no requests before this first returns, and replaces it when this raises."""
        while self._service.warming_up:
            await asyncio.sleep(0.05)
        self._service.check_health()


def build(arguments: Arguments) -> serve.Application:
    settings = Settings(
        **arguments.model_dump(include={"max_batch", "max_queue", "timeout", "upload_timeout", "decoders"}),
        api_key=os.environ.get("HANDHOLD_API_KEY") or None,  # Not an argument: Ray's dashboard shows those.
        cors_origins=split_origins(arguments.cors_origins),
    )
    device: Literal["cpu", "cuda"] = "cuda" if arguments.gpus else "cpu"
    load = functools.partial(Predictor, arguments.model, arguments.backend, device, arguments.mano, arguments.precision)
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
    application: serve.Application = deployment.bind(load, settings)
    return application
