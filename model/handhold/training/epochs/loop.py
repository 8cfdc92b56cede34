"""The loop over epochs. Under `torchrun` every process runs it, and the first one writes."""

import os
import time
from dataclasses import replace

import numpy as np
import torch
from torch import distributed
from tqdm import tqdm

from handhold.bundle.manifest import meshes_folder, shipped_folder
from handhold.datasets.mano_model import ManoModel
from handhold.datasets.photos import write_photos
from handhold.errors import ModelError
from handhold.synthetic.scenes.library import Library
from handhold.training import checkpoint
from handhold.training.checkpoint import CHECKPOINT_FILE, Progress
from handhold.training.epochs.fine_tune import CompactLearner
from handhold.training.epochs.learner import Learner
from handhold.training.epochs.plan import EpochPlan
from handhold.training.epochs.source import Source
from handhold.training.paper.learner import PaperLearner
from handhold.training.runs import Monitor, keep_meshes, load_meshes, save_run, starting_weights


def _earlier_samples(plan: EpochPlan) -> int:
    """Of the weights that the run starts from, which must be of its own configuration."""
    if plan.config == "paper" and not plan.start_from:
        return 0
    return starting_weights(plan.start_from or shipped_folder(), plan.config)[1].samples


def _begin(plan: EpochPlan, writes: bool) -> tuple[Source, Learner, Progress]:
    """Resume the run in the output folder if there is one."""
    paper, meshes = plan.config == "paper", meshes_folder(plan.start_from or shipped_folder())
    progress = Progress(samples=_earlier_samples(plan))
    hand, templates = load_meshes(meshes)
    mano = ManoModel.load(plan.mano) if plan.mano else None
    if mano and paper and not plan.start_from:
        hand = replace(hand, regressor=mano.regressor)
    torch.manual_seed(plan.seed)
    renders = plan.scenes_per_epoch or not paper
    library = Library(plan.material, torch.device(plan.device), plan.variety, plan.seed) if renders else None
    source = Source(plan, mano, templates, library)
    learner: Learner = (
        CompactLearner(plan, hand, templates, library)
        if library and not paper
        else PaperLearner(plan, hand, templates, library)
    )
    if (plan.output / CHECKPOINT_FILE).exists():
        state, progress = checkpoint.load(plan.output / CHECKPOINT_FILE)
        if any(name not in state or state[name].shape != value.shape for name, value in learner.weights().items()):
            raise ModelError(f"{plan.output} holds a run of another network. Repeat its options, or use a new folder.")
        learner.restore(state)
    if writes:
        keep_meshes(plan.output, hand, templates)
        if plan.overfit:
            write_photos(plan.output / "frames", [grasp.frame for grasp in source.draw(0, source.size)[0]])
    return source, learner, progress


def _run(plan: EpochPlan, rank: int, processes: int) -> Progress:
    source, learner, progress = _begin(plan, writes=rank == 0)
    size = plan.batch_size * processes
    scheduled = -(-plan.epochs * source.size // size)
    last = min(scheduled, plan.steps or scheduled)
    monitor, saved, began = Monitor(), progress.seconds, time.monotonic() - progress.seconds
    bar = tqdm(range(progress.steps, last), initial=progress.steps, total=last, mininterval=2, disable=rank > 0)
    for step in bar:
        # Seeding each step makes a resumed run the same as an unbroken one.
        torch.manual_seed(int(np.random.SeedSequence([plan.seed, step, rank]).generate_state(1)[0]))
        samples = source.draw(step * size + rank * plan.batch_size, plan.batch_size)
        learnt = learner.learn(*samples, plan.rate_at(step / scheduled))
        progress = Progress(step + 1, time.monotonic() - began, progress.samples + size)
        if rank == 0:
            monitor.add(learnt)
            if progress.seconds - saved >= plan.save_seconds or progress.steps == last:
                figures = save_run(plan.output, monitor, learner.state(), learner.weights(), progress)
                learner.preview(plan.output / f"preview_{progress.steps:07}.jpg")
                bar.set_postfix(figures, refresh=False)
                saved = progress.seconds
    return progress


def train_by_epochs(plan: EpochPlan) -> Progress:
    if not distributed.is_torchelastic_launched():
        return _run(plan, 0, 1)
    if plan.config != "paper":
        raise ModelError("Only the paper configuration trains under torchrun. Run this one in a single process.")
    if plan.device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    distributed.init_process_group("nccl" if plan.device == "cuda" else "gloo")
    try:
        return _run(plan, distributed.get_rank(), distributed.get_world_size())
    finally:
        distributed.destroy_process_group()
