"""`handhold label` and `handhold train-detection`: teach the model to find hands in your own kind of photographs."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from handhold.bundle.manifest import Bundle, shipped_folder
from handhold_app.engine.logs import show_steps

Material = Annotated[Path, Option(help="What `handhold build-material` wrote.")]
_HOLD_OUT = "The name of a folder of photographs that nothing learns from, kept for calibration. Repeatable."


def label(
    photos: Annotated[list[Path], Argument(exists=True, file_okay=False, help="Folders of photographs, at any depth.")],
    no_hands: Annotated[
        list[Path], Option(exists=True, file_okay=False, help="A folder of photographs that show no hand. Repeatable.")
    ],
    output: Annotated[Path, Option("--output", "-o", file_okay=False, help="Work there is resumed.")],
    material: Material = Path("material"),
    hold_out: Annotated[list[str] | None, Option(help=_HOLD_OUT)] = None,
    backbone: Annotated[str, Option(help="A DINOv2 model's name or folder.")] = "facebook/dinov2-small",
    renders: Annotated[int, Option(min=8, help="Scenes to render.")] = 8000,
    collages: Annotated[int, Option(min=8, help="For the teacher to learn from; each takes 0.7 MB on disk.")] = 5120,
    minutes: Annotated[float, Option(min=0.001, help="Of each of the teacher's two rounds.")] = 3,
) -> None:
    """Train the teacher, and label the hands in photographs with it and with MediaPipe."""
    from handhold.training.everyday import steps

    names = [folder.resolve().name for folder in (*photos, *no_hands)]
    if len({*names, "renders"}) <= len(names):
        raise typer.BadParameter("Labels are filed by folder name, so give each folder its own, and not `renders`.")
    show_steps()
    plan = steps.Labelling(photos, no_hands, hold_out or (), material, backbone, renders, collages, minutes)
    steps.label(plan, output)
    typer.echo(f"Look at {output / steps.SHEETS}. Next: handhold train-detection {output}")


def train_detection(
    labels: Annotated[Path, Argument(exists=True, file_okay=False, help="What `handhold label` wrote.")],
    hold_out: Annotated[list[str], Option(help=_HOLD_OUT)],
    output: Annotated[Path, Option("--output", "-o", file_okay=False, help="The run's folder. It is resumed.")],
    material: Material = Path("material"),
    model: Annotated[Path | None, Option(help="The bundle to start from. Default: shipped.")] = None,
    mediapipe: Annotated[
        Path | None, Option(exists=True, dir_okay=False, help="The wheel of mediapipe 0.10.21, to start afresh.")
    ] = None,
    detector_minutes: Annotated[float, Option(min=0.001)] = 55,
    verifier_minutes: Annotated[float, Option(min=0.001)] = 7,
    crops: Annotated[int, Option(min=8, help="For the verifier to learn from; each takes 65 kB on disk.")] = 100_000,
    device: Annotated[str, Option(help="cpu or cuda.")] = "cpu",
) -> None:
    """Train the hand detector and the verifier on labelled photographs, and calibrate them on the held-out ones."""
    from handhold.training.everyday import steps

    show_steps()
    plan = steps.DetectionPlan(labels, hold_out, material, mediapipe, detector_minutes, verifier_minutes, crops, device)
    typer.echo(steps.train_detection(plan, Bundle.open(model or shipped_folder()), output))
    typer.echo(f"Next: handhold serve --model {output / 'bundle'}")
