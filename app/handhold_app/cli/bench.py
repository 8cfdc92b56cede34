"""`handhold bench`: time handhold beside its peers."""

import signal
from collections.abc import Iterator
from enum import StrEnum
from itertools import cycle, islice
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from handhold.bundle.manifest import Bundle, model_folder, shipped_folder
from handhold.errors import HandholdError


class Part(StrEnum):
    latency = "latency"
    throughput = "throughput"
    offline = "offline"
    features = "features"
    tracking = "tracking"
    endurance = "endurance"
    overload = "overload"
    imported = "imported"
    gpu = "gpu"


class Device(StrEnum):
    cuda = "cuda"
    cpu = "cpu"


class Precision(StrEnum):
    float16 = "float16"
    float32 = "float32"


def bench(
    images: Annotated[list[Path], typer.Argument(exists=True, dir_okay=False, help="Crops to time.")],
    parts: Annotated[
        list[Part] | None, Option("--part", help="Repeat it. Default: latency, throughput and offline.")
    ] = None,
    count: Annotated[int, Option(min=1, help="Repeat the images until there are this many.")] = 200,
    model: Annotated[Path | None, Option(help="`large`, or a bundle's folder. Default: `compact`.")] = None,
    paper: Annotated[bool, Option(help="latency: also the paper's network in eager PyTorch.")] = False,
    mediapipe: Annotated[
        Path | None, Option(exists=True, help="latency, tracking: a Python that has mediapipe 0.10.21.")
    ] = None,
    litserve: Annotated[bool, Option(help="throughput: also LitServe, from the bench extra.")] = False,
    video: Annotated[
        Path | None, Option(exists=True, dir_okay=False, help="For tracking and endurance; offline: also this one.")
    ] = None,
    material: Annotated[Path | None, Option(exists=True, help="offline: also render and train from this.")] = None,
    frames: Annotated[int, Option(min=1, help="endurance: how many to stream. The default is 30 minutes.")] = 54_000,
    requests: Annotated[int, Option(min=1, help="overload: how many to send, all of the first image.")] = 20_000,
    clients: Annotated[int, Option(min=1, help="overload: how many send them.")] = 200,
    device: Annotated[Device, Option(help="gpu: cpu runs the same code without a card.")] = Device.cuda,
    precisions: Annotated[list[Precision] | None, Option("--precision", help="gpu: repeat it. Default: both.")] = None,
) -> None:
    """Time each interface in turn with the peers. Run it on an idle Linux machine."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Or a killed run would leave its servers behind.
    bundle, paths = Bundle.open(model_folder(model)), list(islice(cycle(images), max(count, len(images))))

    def run(part: Part) -> Iterator[str]:
        match part:
            case Part.latency:
                from handhold_app.bench.latency import latency

                return latency(bundle, paths, paper, mediapipe)
            case Part.throughput:
                from handhold_app.bench.throughput import throughput

                return throughput(bundle, paths, litserve)
            case Part.offline:
                from handhold_app.bench.offline import offline

                return offline(bundle, paths, video, material)
            case Part.features:
                from handhold_app.bench.features import features

                return features(bundle, paths)
            case Part.tracking | Part.endurance:
                from handhold_app.bench.tracking import endurance, tracking

                if video is None:
                    raise HandholdError(f"--part {part} needs --video.")
                return tracking(bundle, video, mediapipe) if part is Part.tracking else endurance(bundle, video, frames)
            case Part.overload:
                from handhold_app.bench.overload import overload

                return overload(bundle, images[0], requests, clients)
            case Part.imported:
                from handhold_app.bench.pytorch import imported

                return imported(bundle, paths)
            case Part.gpu:
                from handhold_app.bench.gpu import gpu

                bundles = [Bundle.open(shipped_folder()), *([bundle] if model else [])]
                return gpu(bundles, images, device.value, [precision.value for precision in precisions or Precision])

    for part in parts or (Part.latency, Part.throughput, Part.offline):
        for piece in run(part):
            typer.echo(piece if part is Part.gpu else piece + "\n")  # that part comes a row at a time
