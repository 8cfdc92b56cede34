"""`handhold bench`: time the service beside its peers."""

from itertools import cycle, islice
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from handhold.bundle import shipped_folder


def bench(
    images: Annotated[list[Path], typer.Argument(exists=True, dir_okay=False, help="Crops to time.")],
    count: Annotated[int, Option(min=1, help="Repeat the images until there are this many.")] = 200,
    model: Annotated[Path | None, Option(help="A bundle. Default: the shipped one.")] = None,
    paper: Annotated[bool, Option(help="Also time the paper's network in eager PyTorch.")] = False,
    mediapipe: Annotated[Path | None, Option(exists=True, help="A Python that has mediapipe 0.10.21.")] = None,
) -> None:
    """Time HTTP and Python on the CPU, in turn with the peers. Run it on an idle Linux machine."""
    from handhold_app.bench.run import bench as run

    for piece in run(model or shipped_folder(), list(islice(cycle(images), max(count, len(images)))), paper, mediapipe):
        typer.echo(piece + "\n")
