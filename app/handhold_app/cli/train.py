"""The commands that train: `train`, `label`, `train-detection` and `add-object`."""

from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer import Argument, Option

from handhold.bundle.manifest import Bundle, model_folder
from handhold.modeling.registry import model_spec
from handhold_app.engine.logs import show_steps

Material = Annotated[Path, Option(help="What `handhold build-material` wrote.")]
_HOLD_OUT = "The name of a folder of photographs that nothing learns from, kept for calibration. Repeatable."


def _by_epochs(text: str, least: int | None = None) -> Any:
    return Option(help=text, min=least, rich_help_panel="By epochs: with --config paper, or --data")


def _refuse(options: dict[str, object], reason: str) -> None:
    if given := [f"--{name}" for name, value in options.items() if value]:
        raise typer.BadParameter(reason, param_hint=given)


def train(
    output: Annotated[
        Path, Option("--output", "-o", file_okay=False, help="The run's folder. A run there is resumed.")
    ],
    material: Material = Path("material"),
    config: Annotated[Literal["compact", "paper"], Option(help="The shipped network, or the full one.")] = "compact",
    steps: Annotated[
        int | None, Option(min=1, help="End after this many steps. Default: 25000, or the epochs.")
    ] = None,
    minutes: Annotated[float, Option(min=0.01, help="Or after this long, if that is sooner.")] = float("inf"),
    batch_size: Annotated[int | None, Option(min=4, help="Crops in a step. Default: 128; 24 by epochs.")] = None,
    rate: Annotated[float, Option(min=0, help="A factor on the learning rates.")] = 1.0,
    average: Annotated[float, Option(min=0, max=1, help="Average the weights over this last share of the run.")] = 0,
    start_from: Annotated[Path | None, Option(help="A bundle or run whose weights to start from.")] = None,
    meshes: Annotated[
        Path | None, Option(help="A folder with hand.npz and objects.npz. Default: those of --start-from, or shipped.")
    ] = None,
    variety: Annotated[int, Option(min=8, help="Background textures to paint; each takes 1 MB.")] = 2048,
    seed: Annotated[int, Option(min=0)] = 0,
    device: Annotated[str, Option(help="auto, cpu or cuda.")] = "auto",
    ablation: Annotated[bool, Option(help="Also train a refinement stage without attention, to compare.")] = False,
    hand_only: Annotated[
        bool, Option(help="Tune only the hand's heads and the refinement of --start-from, for --minutes. Suits a CPU.")
    ] = False,
    save_seconds: Annotated[float, Option(min=0, help="How often to save, log and draw a preview.")] = 60.0,
    data: Annotated[list[Path] | None, _by_epochs("HO3D, DexYCB or a folder with labels.jsonl. Repeat to mix.")] = None,
    mano: Annotated[Path | None, _by_epochs("MANO_RIGHT.pkl, for the data sets' mesh labels.")] = None,
    scenes: Annotated[int | None, _by_epochs("Scenes in an epoch. Default: 50000, or none with --data.", 0)] = None,
    epochs: Annotated[int | None, _by_epochs("The rate falls after 40% and 80% of them. Default: 25.", 1)] = None,
    overfit: Annotated[int | None, _by_epochs("Train on only this many frames, without augmentation.", 1)] = None,
    width: Annotated[int | None, _by_epochs("Narrow the paper's encoders from 64, without ImageNet.", 4)] = None,
) -> None:
    """Train on scenes that are rendered as it goes, or on data sets. After a kill, the same command carries on."""
    import torch

    from handhold.training import recipes

    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    common: dict[str, Any] = {"material": material, "output": output, "rate": rate, "start_from": start_from}
    common |= {"variety": variety, "seed": seed, "device": device, "save_seconds": save_seconds}
    common["averaged_share"] = average
    by_epochs: dict[str, Any] = {"mano": mano, "scenes": scenes, "epochs": epochs, "overfit": overfit, "width": width}
    _refuse({"config": model_spec(config).on_backbone}, "Train that with `train-detection --model large`.")
    full_network = model_spec(config).full_network
    if full_network or data:
        _refuse(
            {"minutes": minutes < float("inf"), "meshes": meshes, "ablation": ablation, "hand-only": hand_only},
            "Not for a run by epochs.",
        )
        _refuse({"width": width and (not full_network or start_from)}, "Only for a new paper network.")
        by_epochs["batch_size"] = batch_size
        chosen = {name: value for name, value in by_epochs.items() if value is not None}
        plan = recipes.EpochPlan(config=config, data=tuple(data or ()), steps=steps, **common, **chosen)
        progress = recipes.train_by_epochs(plan)
    else:
        _refuse(by_epochs, "Only with --config paper or --data.")
        _refuse(
            {"hand-only": hand_only and not (start_from and minutes < float("inf"))}, "Give --start-from and --minutes."
        )
        _refuse({"steps": hand_only and steps, "batch-size": hand_only and batch_size}, "Not with --hand-only.")
        length: dict[str, Any] = {"steps": steps or 25_000, "minutes": minutes, "batch_size": batch_size or 128}
        recipe = recipes.fine_tune_hand if hand_only else recipes.train_on_scenes
        progress = recipe(recipes.ScenePlan(meshes=meshes, ablation=ablation, **length, **common))
    typer.echo(f"{progress.steps} steps, {progress.samples} samples in all. Next: handhold export {output} -o BUNDLE")


def label(
    photos: Annotated[list[Path], Argument(exists=True, file_okay=False, help="Folders of photographs, at any depth.")],
    no_hands: Annotated[
        list[Path], Option(exists=True, file_okay=False, help="A folder of photographs that show no hand. Repeatable.")
    ],
    output: Annotated[Path, Option("--output", "-o", file_okay=False, help="Work there is resumed.")],
    material: Material = Path("material"),
    renders: Annotated[int, Option(min=8, help="Scenes to render, for the detector's collages.")] = 10_000,
) -> None:
    """Label the hands in photographs with the large model."""
    from handhold.training.everyday import recipes

    names = [folder.resolve().name for folder in (*photos, *no_hands)]
    if len({*names, "renders"}) <= len(names):
        raise typer.BadParameter("Labels are filed by folder name, so give each folder its own, and not `renders`.")
    show_steps()
    recipes.label(photos, no_hands, material, renders, output)
    typer.echo(f"Look at {output / recipes.SHEETS}. Next: handhold train-detection {output}")


def train_detection(
    labels: Annotated[Path, Argument(exists=True, file_okay=False, help="What `handhold label` wrote.")],
    hold_out: Annotated[list[str], Option(help=_HOLD_OUT)],
    output: Annotated[Path, Option("--output", "-o", file_okay=False, help="The run's folder. It is resumed.")],
    material: Material = Path("material"),
    model: Annotated[Path | None, Option(help="The bundle to start from, or `large`. Default: shipped.")] = None,
    mediapipe: Annotated[
        Path | None, Option(exists=True, dir_okay=False, help="The wheel of mediapipe 0.10.21, to start afresh.")
    ] = None,
    holding: Annotated[list[str] | None, Option(help="A labelled folder in which every hand holds something.")] = None,
    empty: Annotated[list[str] | None, Option(help="One in which no hand does. Both are repeatable.")] = None,
    detector_minutes: Annotated[float, Option(min=0, help="0 keeps a stage as it is.")] = 55,
    verifier_minutes: Annotated[float, Option(min=0)] = 7,
    joint_minutes: Annotated[float, Option(min=0)] = 6,
    hand_minutes: Annotated[float, Option(min=0, help="The compact model's needs a GPU.")] = 0,
    shape_minutes: Annotated[float, Option(min=0)] = 25,
    crops: Annotated[int, Option(min=8, help="For the verifier to learn from; each takes 65 kB on disk.")] = 100_000,
    variety: Annotated[int, Option(min=8, help="Background textures.")] = 2048,
    device: Annotated[str, Option(help="cpu or cuda.")] = "cpu",
) -> None:
    """Train the detector, the hand and held things on labelled photographs, and calibrate on the held-out ones."""
    from handhold.training.everyday import recipes

    show_steps()
    minutes = detector_minutes, verifier_minutes, joint_minutes, hand_minutes, shape_minutes
    plan = recipes.DetectionPlan(
        labels, hold_out, material, mediapipe, holding or (), empty or (), *minutes, crops, variety, device
    )
    typer.echo(recipes.train_detection(plan, Bundle.open(model_folder(model)), output))
    typer.echo(f"Next: handhold serve --model {output / 'bundle'}")


def add_object(
    mesh: Annotated[Path, Argument(exists=True, dir_okay=False, help="A coloured GLB, OBJ or PLY scan.")],
    output: Annotated[
        Path | None, Option("--output", "-o", file_okay=False, help="The new bundle's folder. Default: model-NAME.")
    ] = None,
    name: Annotated[str | None, Option(help="The object's name. Default: the file's.")] = None,
    units: Annotated[Literal["m", "cm", "mm", "in"], Option(help="Of the scan's coordinates.")] = "m",
    model: Annotated[Path | None, Option(help="The bundle to add to. Default: the shipped one.")] = None,
    minutes: Annotated[float | None, Option(min=0.01, help="Of training. Default: 1,500 steps.")] = None,
    backgrounds: Annotated[
        Path | None, Option(exists=True, file_okay=False, help="JPEG photographs of your rooms, without the object.")
    ] = None,
) -> None:
    """Learn one more object from its scan, and write a new bundle with a report. The same command resumes a run."""
    import torch

    from handhold.training.add_object import bundles

    show_steps()
    name = name or "_".join(mesh.stem.split())
    output, device = output or Path(f"model-{name}"), "cuda" if torch.cuda.is_available() else "cpu"
    addition = bundles.Addition(mesh, name, units, minutes, backgrounds=backgrounds, device=device)
    typer.echo(bundles.add_object(addition, Bundle.open(model_folder(model)), output))
    typer.echo(f"Serve it with: handhold serve --model {output}")
