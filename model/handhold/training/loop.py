"""Train the compact network on scenes that are rendered as it goes."""

import time
from dataclasses import dataclass
from pathlib import Path

import torch
from tqdm import tqdm

from handhold.bundle.manifest import WEIGHTS_FILE, meshes_folder, shipped_folder
from handhold.modeling.compact.network import CompactNetwork, set_meshes
from handhold.synthetic.scenes.layout import MIX
from handhold.synthetic.scenes.library import Library
from handhold.training import checkpoint
from handhold.training.batches import Batch, draw_batch
from handhold.training.checkpoint import CHECKPOINT_FILE, Progress
from handhold.training.objective import Objective
from handhold.training.optimizer import scheduled
from handhold.training.pool import ScenePool
from handhold.training.preview import save_preview
from handhold.training.runs import (
    Monitor,
    check_meshes,
    keep_meshes,
    load_meshes,
    save_run,
    start_from,
    starting_weights,
)
from handhold.training.start import load_pretrained, set_training
from handhold.training.step import Step
from handhold.training.tuning import BATCH, Recipe, tune

REUSE = 4  # crops that each encoder takes of a scene, on average


@dataclass(frozen=True)
class Plan:
    """A run ends after `steps` or `minutes`, whichever comes first, and its learning rate falls towards that end."""

    material: Path
    meshes: Path | None  # a folder with hand.npz and objects.npz; by default those of the weights that it goes on from
    output: Path
    steps: int
    minutes: float = float("inf")
    batch_size: int = 128
    rate: float = 1.0
    variety: int = 2048
    seed: int = 0
    device: str = "cpu"
    start_from: Path | None = None
    ablation: bool = False
    save_seconds: float = 60.0

    def share_done(self, progress: Progress) -> float:
        return max(progress.steps / self.steps, progress.seconds / 60 / self.minutes)

    def rate_at(self, progress: Progress) -> float:
        warm_up = (progress.steps + 1) / min(150, self.steps / 10 + 1)
        return self.rate * scheduled(warm_up, self.share_done(progress))


def make_objective(meshes: Path, library: Library, ablation: bool) -> Objective:
    hand, templates = load_meshes(meshes, library.names)
    network = CompactNetwork(len(library.names))
    objective = Objective(network, torch.tensor(hand.faces).long(), ablation)
    for stage in [network.grasp] + ([] if objective.ablation is None else [objective.ablation]):
        set_meshes(stage, hand, list(templates.values()))
    network.object.patch_centres[:] = library.shapes.patch_centres[: len(library.names)]
    return objective.to(library.device, memory_format=torch.channels_last)  # type: ignore[call-overload,no-any-return]


def _begin(plan: Plan) -> tuple[Library, Objective]:
    """The scenes, and an untrained network with the run's meshes, which the run's folder keeps."""
    resumed = (plan.output / CHECKPOINT_FILE).exists()
    if plan.start_from and not resumed:
        starting_weights(plan.start_from, "compact")  # refuse another network before its meshes are taken
    torch.manual_seed(plan.seed)
    library = Library(plan.material, torch.device(plan.device), plan.variety, plan.seed)
    origin = plan.output if resumed else plan.start_from or shipped_folder()
    hand, templates = load_meshes(plan.meshes or meshes_folder(origin), library.names)
    if resumed:
        check_meshes(plan.output, checkpoint.load(plan.output / CHECKPOINT_FILE)[0], hand, list(templates.values()))
    keep_meshes(plan.output, hand, templates)
    return library, make_objective(plan.output, library, plan.ablation)


def _initial_state(plan: Plan, objective: Objective, batch: Batch) -> tuple[Step, Progress]:
    """Resume the run in the output folder, or else start from other weights, or else from pretrained encoders."""
    set_training(objective)
    step = Step(objective)
    if (plan.output / CHECKPOINT_FILE).exists():
        saved, progress = checkpoint.load(plan.output / CHECKPOINT_FILE)
        step(batch)  # makes the optimizer's state
        for name, tensor in step.state().items():
            tensor.copy_(saved[name])
    elif plan.start_from:
        progress = start_from(plan.start_from, objective)
    else:
        progress = Progress()
        load_pretrained(objective.network, plan.material, batch)
        set_training(objective)
    return step, progress


def _report(plan: Plan, step: Step, progress: Progress, monitor: Monitor, batch: Batch) -> dict[str, float]:
    """Save the run with a picture. Returns the figures to show."""
    objective = step.objective
    figures = save_run(plan.output, monitor, step.state(), checkpoint.halved(objective.state_dict()), progress)
    save_preview(objective.network.eval(), batch, plan.output / f"preview_{progress.steps:07}.jpg")
    set_training(objective)
    return figures


def train(plan: Plan) -> Progress:
    library, objective = _begin(plan)
    pool = ScenePool(library, 2 * plan.batch_size, 96)
    step, progress = _initial_state(plan, objective, draw_batch(pool.scenes, library, plan.batch_size))
    torch.manual_seed(plan.seed * 1_000_003 + progress.steps + 1)  # a resumed run goes on to new scenes
    monitor, saved, began = Monitor(), progress.seconds, time.monotonic() - progress.seconds
    with tqdm(total=100, bar_format="{l_bar}{bar}| {elapsed}<{remaining}{postfix}", mininterval=2) as bar:
        while plan.share_done(progress) < 1:
            if progress.steps % (2 * REUSE) == 0:
                pool.renew()
            batch = draw_batch(pool.scenes, library, plan.batch_size)
            step.rate.fill_(plan.rate_at(progress))
            values = step(batch)
            monitor.add(dict(zip(step.names, values, strict=True)))
            progress = Progress(progress.steps + 1, time.monotonic() - began, progress.samples + plan.batch_size)
            if progress.seconds - saved >= plan.save_seconds or plan.share_done(progress) >= 1:
                bar.set_postfix(_report(plan, step, progress, monitor, batch), refresh=False)
                saved = progress.seconds
            bar.update(min(100, 100 * plan.share_done(progress)) - bar.n)
    return progress


def tune_hand(plan: Plan) -> Progress:
    """Adapt the hand's heads and the refinement of `plan.start_from` to today's scenes, for `plan.minutes`."""
    assert plan.start_from
    library, objective = _begin(plan)
    before, rate = start_from(plan.start_from, objective), 0.16 * plan.rate
    recipe = Recipe("hand", MIX, 6, frozen=4, rate=rate, refinement_rate=rate, refinement_from=0.55, new_norms=False)
    samples = tune(objective, library, recipe, 60 * plan.minutes)
    progress = Progress(samples // BATCH, 60 * plan.minutes, before.samples + samples)
    checkpoint.save(plan.output / WEIGHTS_FILE, checkpoint.halved(objective.state_dict()), progress)
    return progress
