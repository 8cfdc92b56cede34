"""`handhold serve`"""

from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from handhold_app.engine.logs import configure_logging
from handhold_app.engine.settings import Settings, split_origins


def _option(name: str, text: str) -> Any:
    return typer.Option(envvar=f"HANDHOLD_{name}", help=text)


def serve(
    host: Annotated[str, _option("HOST", "The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(envvar="HANDHOLD_PORT", min=0, max=65535, help="0 picks a free one.")] = 8000,
    model: Annotated[Path | None, _option("MODEL", "A bundle's folder, instead of the shipped one.")] = None,
    backend: Annotated[Literal["auto", "onnx", "torch"], _option("BACKEND", "What runs the network.")] = "auto",
    device: Annotated[Literal["auto", "cpu", "cuda"], _option("DEVICE", "cuda refuses to start without it.")] = "auto",
    precision: Annotated[
        Literal["float32", "float16", "int8"], _option("PRECISION", "int8 is quicker on a CPU, float16 on a GPU.")
    ] = "float32",
    mano: Annotated[Path | None, _option("MANO", "MANO_RIGHT.pkl, or a mesh in its topology, for its faces.")] = None,
    max_batch: Annotated[int, _option("MAX_BATCH", "The most requests that run together.")] = Settings.max_batch,
    max_queue: Annotated[int, _option("MAX_QUEUE", "Requests in flight; more get 429.")] = Settings.max_queue,
    timeout: Annotated[float, _option("TIMEOUT", "Seconds from upload to answer; then 504.")] = Settings.timeout,
    upload_timeout: Annotated[
        float, _option("UPLOAD_TIMEOUT", "Seconds that a sender may stall; then 408.")
    ] = Settings.upload_timeout,
    decoders: Annotated[int, _option("DECODERS", "Threads that decode images.")] = Settings.decoders,
    api_key: Annotated[str | None, _option("API_KEY", "Require this bearer key. Prefer the variable.")] = None,
    cors_origins: Annotated[str, _option("CORS_ORIGINS", "Origins whose pages may call, with commas.")] = "",
    log_level: Annotated[
        Literal["debug", "info", "warning", "error"], _option("LOG_LEVEL", "info logs each request.")
    ] = "info",
) -> None:
    """Answer POST /predict over HTTP."""
    settings = Settings(
        max_batch=max_batch,
        max_queue=max_queue,
        timeout=timeout,
        upload_timeout=upload_timeout,
        decoders=decoders,
        api_key=api_key,
        cors_origins=split_origins(cors_origins),
    )
    configure_logging(log_level)

    from handhold import Predictor
    from handhold_app.engine.service import Service
    from handhold_app.http.server import run

    run(
        Service(Predictor(model=model, backend=backend, device=device, mano=mano, precision=precision), settings),
        host,
        port,
    )
