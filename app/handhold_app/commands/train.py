"""`handhold train`: train a network, or resume."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from handhold.bundle import shipped_folder


def train(
    output: Annotated[
        Path, Option("--output", "-o", file_okay=False, help="The run's folder. A run there is resumed.")
    ],
    material: Annotated[Path, Option(help="What `handhold build-material` wrote.")] = Path("material"),
    steps: Annotated[int, Option(min=1, help="The run ends after this many steps.")] = 25_000,
    minutes: Annotated[float, Option(min=0.01, help="Or after this long, if that is sooner.")] = float("inf"),
    batch_size: Annotated[int, Option(min=4, help="Crops for each encoder in a step.")] = 128,
    rate: Annotated[float, Option(min=0, help="A factor on the learning rates.")] = 1.0,
    start_from: Annotated[Path | None, Option(help="A bundle or run whose weights to start from.")] = None,
    meshes: Annotated[Path | None, Option(help="A folder with hand.npz and objects.npz. Default: shipped.")] = None,
    variety: Annotated[int, Option(min=8, help="Background textures to paint; each takes 1 MB.")] = 2048,
    seed: Annotated[int, Option(min=0)] = 0,
    device: Annotated[str, Option(help="auto, cpu or cuda.")] = "auto",
    ablation: Annotated[bool, Option(help="Also train a refinement stage without attention, to compare.")] = False,
    save_seconds: Annotated[float, Option(min=0, help="How often to save, log and draw a preview.")] = 60.0,
) -> None:
    """Train on scenes that are rendered as it goes. After a kill, the same command carries on."""
    import torch

    from handhold.training.loop import Plan
    from handhold.training.loop import train as run

    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    plan = Plan(
        material=material,
        meshes=meshes or shipped_folder(),
        output=output,
        steps=steps,
        minutes=minutes,
        batch_size=batch_size,
        rate=rate,
        variety=variety,
        seed=seed,
        device=device,
        start_from=start_from,
        ablation=ablation,
        save_seconds=save_seconds,
    )
    progress = run(plan)
    typer.echo(f"{progress.steps} steps, {progress.samples} samples in all. Next: handhold export {output} -o BUNDLE")
