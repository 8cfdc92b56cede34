"""`handhold study`: the ablations of the accuracy page."""

from itertools import chain
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from handhold.bundle.manifest import Bundle, model_folder


def study(
    grasps: Annotated[Path, Option(exists=True, help="An npz of recorded `joints`, `side` and `object`.")],
    photos: Annotated[
        Path | None, Option(exists=True, help="Its subfolders hold photographs and a labels.jsonl.")
    ] = None,
    material: Annotated[Path, Option(help="What `handhold build-material` wrote.")] = Path("material"),
    model: Annotated[Path | None, Option(help="A compact bundle. Default: the shipped one.")] = None,
    each: Annotated[int, Option(min=1, help="Renders of each object.")] = 24,
    curves: Annotated[Path, Option(help="Where to draw error against confidence.")] = Path("confidence.png"),
    cameras: Annotated[
        bool, Option("--cameras", help="Measure a simulated wide lens and depth sensor instead.")
    ] = False,
    robustness: Annotated[
        bool,
        Option("--robustness", help="Measure robustness on renders, and small hands, instead."),
    ] = False,
) -> None:
    """Measure what each stage adds, and the effect of framing, on held-out renders and photographs."""
    from handhold.evaluation.ablations.report import run_ablations, run_camera_study, run_robustness_study

    bundle = Bundle.open(model_folder(model))
    pieces = chain(
        run_camera_study(bundle, material, grasps, photos, each) if cameras else [],
        run_robustness_study(bundle, material, grasps, each) if robustness else [],
        [] if cameras or robustness else run_ablations(bundle, material, grasps, photos, each, curves),
    )
    for piece in pieces:
        typer.echo(piece + "\n")
