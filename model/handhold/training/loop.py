"""Train the compact network on scenes that are rendered as it goes."""

import json
import time
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor
from tqdm import tqdm

from handhold.bundle.hand_model import HandModel
from handhold.bundle.manifest import HAND_FILE, OBJECTS_FILE, WEIGHTS_FILE
from handhold.bundle.templates import load_templates
from handhold.modeling.compact.network import GEOMETRY, CompactNetwork, set_meshes
from handhold.synthetic.scenes.layout import MIX
from handhold.synthetic.scenes.library import Library
from handhold.training import checkpoint
from handhold.training.batches import Batch, draw_batch
from handhold.training.checkpoint import CHECKPOINT_FILE, Progress
from handhold.training.objective import FIGURES, Objective
from handhold.training.optimizer import scheduled
from handhold.training.pool import ScenePool
from handhold.training.preview import save_preview
from handhold.training.start import load_pretrained, set_training
from handhold.training.step import Step
from handhold.training.tuning import BATCH, Recipe, tune

REUSE = 4  # crops that each encoder takes of a scene, on average


@dataclass(frozen=True)
class Plan:
    """A run ends after `steps` or `minutes`, whichever comes first, and its learning rate falls towards that end."""

    material: Path
    meshes: Path  # a folder with hand.npz and objects.npz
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
    hand, templates = HandModel.load(meshes / HAND_FILE), load_templates(meshes / OBJECTS_FILE)
    network = CompactNetwork(len(library.names))
    objective = Objective(network, torch.tensor(hand.faces).long(), ablation)
    for stage in [network.grasp] + ([] if objective.ablation is None else [objective.ablation]):
        set_meshes(stage, hand, [templates[name] for name in library.names])
    network.object.patch_centres[:] = library.shapes.patch_centres[: len(library.names)]
    return objective.to(library.device, memory_format=torch.channels_last)  # type: ignore[call-overload,no-any-return]


def _start_from(plan: Plan, objective: Objective) -> Progress:
    assert plan.start_from
    saved, earlier = checkpoint.load(plan.start_from / WEIGHTS_FILE)
    objective.load_state_dict({k: v for k, v in saved.items() if not k.endswith(GEOMETRY)}, strict=False)
    return Progress(samples=earlier.samples)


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
        progress = _start_from(plan, objective)
    else:
        progress = Progress()
        load_pretrained(objective.network, plan.material, batch)
        set_training(objective)
    return step, progress


def _report(plan: Plan, step: Step, progress: Progress, terms: list[Tensor], batch: Batch) -> dict[str, float]:
    """Save the run, and log the mean of `terms` with a picture. Returns the figures to show."""
    objective = step.objective
    means = {name: round(value, 4) for name, value in zip(step.names, torch.stack(terms).mean(0).tolist(), strict=True)}
    checkpoint.save(plan.output / CHECKPOINT_FILE, step.state(), progress)
    checkpoint.save(plan.output / WEIGHTS_FILE, checkpoint.halved(objective.state_dict()), progress)
    with (plan.output / "log.jsonl").open("a") as log:
        log.write(json.dumps(vars(progress) | means) + "\n")
    save_preview(objective.network.eval(), batch, plan.output / f"preview_{progress.steps:07}.jpg")
    set_training(objective)
    return {name: round(value, 1) for name, value in means.items() if name.endswith(FIGURES)}


def train(plan: Plan) -> Progress:
    torch.manual_seed(plan.seed)
    plan.output.mkdir(parents=True, exist_ok=True)
    library = Library(plan.material, torch.device(plan.device), plan.variety, plan.seed)
    objective = make_objective(plan.meshes, library, plan.ablation)
    pool = ScenePool(library, 2 * plan.batch_size, 96)
    step, progress = _initial_state(plan, objective, draw_batch(pool.scenes, library, plan.batch_size))
    torch.manual_seed(plan.seed * 1_000_003 + progress.steps + 1)  # a resumed run goes on to new scenes
    terms, saved, began = [], progress.seconds, time.monotonic() - progress.seconds
    with tqdm(total=100, bar_format="{l_bar}{bar}| {elapsed}<{remaining}{postfix}", mininterval=2) as bar:
        while plan.share_done(progress) < 1:
            if progress.steps % (2 * REUSE) == 0:
                pool.renew()
            batch = draw_batch(pool.scenes, library, plan.batch_size)
            step.rate.fill_(plan.rate_at(progress))
            terms.append(step(batch))
            progress = Progress(progress.steps + 1, time.monotonic() - began, progress.samples + plan.batch_size)
            if progress.seconds - saved >= plan.save_seconds or plan.share_done(progress) >= 1:
                bar.set_postfix(_report(plan, step, progress, terms, batch), refresh=False)
                terms, saved = [], progress.seconds
            bar.update(min(100, 100 * plan.share_done(progress)) - bar.n)
    return progress


def tune_hand(plan: Plan) -> Progress:
    """Adapt the hand's heads and the refinement of `plan.start_from` to today's scenes, for `plan.minutes`."""
    torch.manual_seed(plan.seed)
    plan.output.mkdir(parents=True, exist_ok=True)
    library = Library(plan.material, torch.device(plan.device), plan.variety, plan.seed)
    objective = make_objective(plan.meshes, library, plan.ablation)
    before, rate = _start_from(plan, objective), 0.16 * plan.rate
    recipe = Recipe("hand", MIX, 6, frozen=4, rate=rate, refinement_rate=rate, refinement_from=0.55, new_norms=False)
    samples = tune(objective, library, recipe, 60 * plan.minutes)
    progress = Progress(samples // BATCH, 60 * plan.minutes, before.samples + samples)
    checkpoint.save(plan.output / WEIGHTS_FILE, checkpoint.halved(objective.state_dict()), progress)
    return progress
