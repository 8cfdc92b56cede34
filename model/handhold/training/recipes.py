"""What `handhold train` runs: each recipe chooses the weights, the batches and the schedule, and starts the loop."""

import math
import os
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import distributed

from handhold.bundle.hand_model import HandModel
from handhold.bundle.manifest import WEIGHTS_FILE, meshes_folder, shipped_folder
from handhold.bundle.templates import Template
from handhold.datasets.photos import write_photos
from handhold.errors import ModelError
from handhold.mano import ManoModel
from handhold.modeling.checkpoint import CHECKPOINT_FILE, Progress
from handhold.modeling.compact.network import CompactNetwork, check_meshes, has_corrector, load_network
from handhold.modeling.paper.config import FULL_WIDTH
from handhold.modeling.paper.network import load_paper_network
from handhold.modeling.registry import COMPACT, model_spec
from handhold.synthetic.scenes.library import Library
from handhold.training.compact.batches import FrameBatches, SceneBatches
from handhold.training.compact.fine_tuning import HandFineTuner
from handhold.training.compact.losses import CompactLosses, with_losses
from handhold.training.compact.trainer import CompactTrainer, load_pretrained
from handhold.training.frames import Meshes, Source
from handhold.training.loop import RunFiles, Schedule, Trainer, TrainingLoop, rank_and_processes, step_decay
from handhold.training.paper.losses import PaperLosses
from handhold.training.paper.trainer import PaperTrainer, new_network
from handhold.training.runs import keep_meshes, load_meshes, start_from, starting_weights

LONGEST_WARM_UP, WARM_UP_SHARE = 150, 0.1  # steps; of a shorter run's steps
SCENES_ALONE = 50_000  # in an epoch, when there is no data set
DATA_RATE = 0.1  # for the compact network on data sets, of the rate that trains it from the start


@dataclass(frozen=True, kw_only=True)
class Plan:
    output: Path
    material: Path = Path("material")
    start_from: Path | None = None  # a bundle or a run
    rate: float = 1.0  # times the recipe's own learning rate
    averaged_share: float = 0.0
    variety: int = 2048
    seed: int = 0
    device: str = "cpu"
    save_seconds: float = 60.0

    @property
    def resumes(self) -> bool:
        return (self.output / CHECKPOINT_FILE).exists()

    def library(self) -> Library:
        return Library(self.material, torch.device(self.device), self.variety, self.seed)


@dataclass(frozen=True, kw_only=True)
class ScenePlan(Plan):
    meshes: Path | None = None  # holds hand.npz and objects.npz; by default those of the weights that it goes on from
    steps: int = 25_000
    minutes: float = math.inf
    batch_size: int = 128
    ablation: bool = False


@dataclass(frozen=True, kw_only=True)
class EpochPlan(Plan):
    config: str  # a name in the registry
    data: tuple[Path, ...] = ()
    mano: Path | None = None
    scenes: int | None = None  # fresh ones in each epoch; by default only when there is no `data`
    epochs: int = 25
    steps: int | None = None  # stops the run early, and leaves its schedule alone
    batch_size: int = 24  # of each process
    overfit: int = 0  # train on only this many frames, without augmentation
    width: int = FULL_WIDTH


def _run(
    plan: Plan, trainer: Trainer, schedule: Schedule, samples: int, hand: HandModel, templates: dict[str, Template]
) -> Progress:
    schedule = replace(schedule, averaged_share=plan.averaged_share, save_seconds=plan.save_seconds)
    loop = TrainingLoop(trainer, schedule, RunFiles.in_folder(plan.output), plan.seed, samples)
    if rank_and_processes()[0] == 0:
        keep_meshes(plan.output, hand, templates)  # only now: a run that cannot be resumed keeps its own
    return loop.run()


def _compact_model(plan: ScenePlan) -> tuple[CompactLosses, int, Library, HandModel, dict[str, Template]]:
    """The network with the weights of `plan.start_from`, the samples that those have seen, the scenes and meshes."""
    corrected = True
    if plan.start_from and not plan.resumes:  # this refuses another network before its meshes are taken
        corrected = has_corrector(starting_weights(plan.start_from, COMPACT.name)[0])
    torch.manual_seed(plan.seed)
    library = plan.library()
    origin = plan.output if plan.resumes else plan.start_from or shipped_folder()
    hand, templates = load_meshes(plan.meshes or meshes_folder(origin), library.names)
    if plan.resumes:
        state, _ = starting_weights(plan.output, COMPACT.name, CHECKPOINT_FILE)
        check_meshes(plan.output, state, hand, list(templates.values()))
        corrected = has_corrector(state)
    network = CompactNetwork(len(templates), corrected)
    model = with_losses(network, hand, list(templates.values()), library, plan.ablation)
    samples = start_from(plan.start_from, model).samples if plan.start_from and not plan.resumes else 0
    return model, samples, library, hand, templates


def train_on_scenes(plan: ScenePlan) -> Progress:
    """Train the compact network on scenes that are rendered as it goes."""
    model, samples, library, hand, templates = _compact_model(plan)
    batches = SceneBatches(library, plan.batch_size)
    if not plan.start_from and not plan.resumes:
        load_pretrained(model.network, plan.material, batches(1))
    schedule = Schedule(plan.steps, plan.minutes, plan.rate, min(LONGEST_WARM_UP, WARM_UP_SHARE * plan.steps + 1))
    return _run(plan, CompactTrainer(model, batches, plan.batch_size), schedule, samples, hand, templates)


def fine_tune_hand(plan: ScenePlan) -> Progress:
    """Adapt the hand's heads and the refinement of `plan.start_from` to today's scenes, for `plan.minutes`."""
    model, samples, library, hand, templates = _compact_model(plan)
    trainer = HandFineTuner(model, library, plan.rate)
    return _run(plan, trainer, Schedule(minutes=plan.minutes), samples, hand, templates)


def _paper_trainer(
    plan: EpochPlan, source: Source, library: Library | None, hand: HandModel, templates: list[Template]
) -> Trainer:
    start = plan.start_from
    network = load_paper_network(start / WEIGHTS_FILE) if start else new_network(hand, templates, plan.width)
    model = PaperLosses(network, Meshes(hand, templates)).to(plan.device)
    return PaperTrainer(model, source, library, plan.batch_size, augment=not plan.overfit)


def _compact_trainer(
    plan: EpochPlan, source: Source, library: Library, hand: HandModel, templates: list[Template]
) -> Trainer:
    if library.names != list(source.templates):
        raise ModelError(f"The objects in {plan.material} are not the model's. Build the material again.")
    start = (plan.start_from or shipped_folder()) / WEIGHTS_FILE
    if plan.resumes:  # its network may be an earlier release's
        starting_weights(plan.output, COMPACT.name, CHECKPOINT_FILE)
    network = load_network(plan.output / CHECKPOINT_FILE if plan.resumes else start)
    model = CompactLosses(network, torch.tensor(hand.faces).long(), ablation=False).to(library.device)
    meshes = Meshes(hand, templates).to(library.device)
    batches = FrameBatches(source, library, meshes, network.object.patch_centres, plan.batch_size)
    return CompactTrainer(model, batches, plan.batch_size)


def _by_epochs(plan: EpochPlan) -> Progress:
    paper, origin = model_spec(plan.config).full_network, plan.start_from or shipped_folder()
    rank, processes = rank_and_processes()
    new = paper and not plan.start_from
    samples = 0 if new else starting_weights(origin, plan.config)[1].samples
    hand, templates = load_meshes(meshes_folder(origin))
    mano = ManoModel.load(plan.mano) if plan.mano else None
    if mano and new:
        hand = replace(hand, regressor=mano.regressor)
    torch.manual_seed(plan.seed)
    scenes = (0 if plan.data else SCENES_ALONE) if plan.scenes is None else plan.scenes
    library = plan.library() if scenes or not paper else None
    source = Source(plan.data, scenes, mano, templates, plan.seed)
    if plan.overfit:
        source.keep_only(plan.overfit, library)
        if rank == 0 and not plan.resumes:
            write_photos(plan.output / "frames", [grasp.frame for grasp in source.draw(0, source.size)[0]])
    if library and not paper:
        trainer, rate = _compact_trainer(plan, source, library, hand, list(templates.values())), DATA_RATE * plan.rate
    else:
        trainer, rate = _paper_trainer(plan, source, library, hand, list(templates.values())), plan.rate
    steps = math.ceil(plan.epochs * source.size / (plan.batch_size * processes))
    schedule = Schedule(steps, rate=rate, warm_up_steps=1, decay=step_decay, stop_after=plan.steps or math.inf)
    return _run(plan, trainer, schedule, samples, hand, templates)


def train_by_epochs(plan: EpochPlan) -> Progress:
    """Train the paper's network, or fine-tune the compact one, on data sets and fresh scenes."""
    if not distributed.is_torchelastic_launched():
        return _by_epochs(plan)
    if not model_spec(plan.config).full_network:
        raise ModelError("Only the paper configuration trains under torchrun. Run this one in a single process.")
    if plan.device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    distributed.init_process_group("nccl" if plan.device == "cuda" else "gloo")
    try:
        return _by_epochs(plan)
    finally:
        distributed.destroy_process_group()
