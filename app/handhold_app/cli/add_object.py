"""`handhold add-object`: teach the model the user's own object."""

from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Argument, Option

from handhold.bundle.manifest import Bundle, shipped_folder
from handhold_app.engine.logs import show_steps


def add_object(
    mesh: Annotated[Path, Argument(exists=True, dir_okay=False, help="A coloured GLB, OBJ or PLY scan.")],
    output: Annotated[
        Path | None, Option("--output", "-o", file_okay=False, help="The new bundle's folder. Default: model-NAME.")
    ] = None,
    name: Annotated[str | None, Option(help="The object's name. Default: the file's.")] = None,
    units: Annotated[Literal["m", "cm", "mm", "in"], Option(help="Of the scan's coordinates.")] = "m",
    model: Annotated[Path | None, Option(help="The bundle to add to. Default: the shipped one.")] = None,
    minutes: Annotated[float, Option(min=0.01, help="Of training. The rest takes about two more.")] = 15,
    backgrounds: Annotated[
        Path | None, Option(exists=True, file_okay=False, help="JPEG photographs of your rooms, without the object.")
    ] = None,
) -> None:
    """Make a template, grasps and scenes from a scan, fine-tune, and write a new bundle with a report."""
    import torch

    from handhold.training.add_object import bundles

    show_steps()
    name = name or "_".join(mesh.stem.split())
    output, device = output or Path(f"model-{name}"), "cuda" if torch.cuda.is_available() else "cpu"
    addition = bundles.Addition(mesh, name, units, minutes, backgrounds=backgrounds, device=device)
    typer.echo(bundles.add_object(addition, Bundle.open(model or shipped_folder()), output))
    typer.echo(f"Serve it with: handhold serve --model {output}")
