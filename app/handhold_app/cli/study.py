"""`handhold study`: the ablations of the accuracy page."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from handhold.bundle.manifest import Bundle, shipped_folder


def study(
    grasps: Annotated[Path, Option(exists=True, help="An npz of recorded `joints`, `side` and `object`.")],
    photos: Annotated[Path, Option(exists=True, help="Its subfolders hold photographs and a labels.jsonl.")],
    material: Annotated[Path, Option(help="What `handhold build-material` wrote.")] = Path("material"),
    model: Annotated[Path | None, Option(help="A compact bundle. Default: the shipped one.")] = None,
    each: Annotated[int, Option(min=1, help="Renders of each object.")] = 24,
    curves: Annotated[Path, Option(help="Where to draw error against confidence.")] = Path("confidence.png"),
    cameras: Annotated[
        bool, Option("--cameras", help="Measure a simulated wide lens and depth sensor instead.")
    ] = False,
) -> None:
    """Measure what each stage adds, and the effect of framing and options, on held-out renders and photographs."""
    from handhold.evaluation.ablations.report import run_ablations, run_camera_study

    inputs = Bundle.open(model or shipped_folder()), material, grasps, photos, each
    for piece in run_camera_study(*inputs) if cameras else run_ablations(*inputs, curves):
        typer.echo(piece + "\n")
