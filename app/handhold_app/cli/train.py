"""`handhold train`: train a network, or resume."""

from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer import Option


def _by_epochs(text: str, least: int | None = None) -> Any:
    return Option(help=text, min=least, rich_help_panel="By epochs: with --config paper, or --data")


def _refuse(options: dict[str, object], reason: str) -> None:
    if given := [f"--{name}" for name, value in options.items() if value]:
        raise typer.BadParameter(reason, param_hint=given)


def train(
    output: Annotated[
        Path, Option("--output", "-o", file_okay=False, help="The run's folder. A run there is resumed.")
    ],
    material: Annotated[Path, Option(help="What `handhold build-material` wrote.")] = Path("material"),
    config: Annotated[Literal["compact", "paper"], Option(help="The shipped network, or the full one.")] = "compact",
    steps: Annotated[
        int | None, Option(min=1, help="End after this many steps. Default: 25000, or the epochs.")
    ] = None,
    minutes: Annotated[float, Option(min=0.01, help="Or after this long, if that is sooner.")] = float("inf"),
    batch_size: Annotated[int | None, Option(min=4, help="Crops in a step. Default: 128; 24 by epochs.")] = None,
    rate: Annotated[float, Option(min=0, help="A factor on the learning rates.")] = 1.0,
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

    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    common: dict[str, Any] = {"material": material, "output": output, "rate": rate, "start_from": start_from}
    common |= {"variety": variety, "seed": seed, "device": device, "save_seconds": save_seconds}
    by_epochs: dict[str, Any] = {"mano": mano, "scenes": scenes, "epochs": epochs, "overfit": overfit, "width": width}
    if config == "paper" or data:
        from handhold.training.epochs.loop import train_by_epochs
        from handhold.training.epochs.plan import EpochPlan

        _refuse(
            {"minutes": minutes < float("inf"), "meshes": meshes, "ablation": ablation, "hand-only": hand_only},
            "Not for a run by epochs.",
        )
        _refuse({"width": width and (config != "paper" or start_from)}, "Only for a new paper network.")
        by_epochs["batch_size"] = batch_size
        chosen = {name: value for name, value in by_epochs.items() if value is not None}
        progress = train_by_epochs(EpochPlan(config, data=tuple(data or ()), steps=steps, **common, **chosen))
    else:
        from handhold.training.loop import Plan, tune_hand
        from handhold.training.loop import train as run

        _refuse(by_epochs, "Only with --config paper or --data.")
        _refuse(
            {"hand-only": hand_only and not (start_from and minutes < float("inf"))}, "Give --start-from and --minutes."
        )
        _refuse({"steps": hand_only and steps, "batch-size": hand_only and batch_size}, "Not with --hand-only.")
        length: dict[str, Any] = {"steps": steps or 25_000, "minutes": minutes, "batch_size": batch_size or 128}
        plan = Plan(meshes=meshes, ablation=ablation, **length, **common)
        progress = tune_hand(plan) if hand_only else run(plan)
    typer.echo(f"{progress.steps} steps, {progress.samples} samples in all. Next: handhold export {output} -o BUNDLE")
