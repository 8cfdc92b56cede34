"""The one training loop: resuming, the schedule, weight averaging, the log and the check for divergence.

A model brings its batches and losses as a `Trainer`. For a small module, `fit` makes the trainer from one function.
"""

import json
import math
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, distributed, nn
from tqdm import tqdm

from handhold.bundle.manifest import WEIGHTS_FILE
from handhold.errors import ModelError
from handhold.modeling import checkpoint
from handhold.modeling.checkpoint import CHECKPOINT_FILE, Progress
from handhold.training.losses import METRICS, Terms, backward
from handhold.training.optimizer import Muon, Optimizer, mixed_precision

LOG_FILE = "log.jsonl"
AVERAGE = "average."  # how the names of the averaged weights begin in a checkpoint
DECAYING_SHARE, LAST_RATE = 0.7, 0.01  # `linear_decay` falls over this share of a run, to this share of the rate
JUDGED_STEPS, SANE_SHARE = 20, 0.5  # so many of the latest steps must be sane: one degenerate scene must not end a run
BLOW_UP = 10.0  # times an error's first value
LOST_MM = 100.0  # an error that has blown up is also larger than this


def linear_decay(share_done: float) -> float:
    return min(1, LAST_RATE + (1 - share_done) / DECAYING_SHARE)


def step_decay(share_done: float) -> float:
    """The paper's: divided by 10 after 10 and after 20 of 25 epochs."""
    return 1 if share_done < 10 / 25 else 0.1 if share_done < 20 / 25 else 0.01


@dataclass(frozen=True)
class Schedule:
    """A run ends after `steps` or `minutes`, whichever comes first, and its learning rate falls towards that end."""

    steps: float = math.inf
    minutes: float = math.inf
    rate: float = 1.0  # a factor on the optimizers' own learning rates
    warm_up_steps: float = 60
    decay: Callable[[float], float] = linear_decay
    stop_after: float = math.inf  # steps; ends the run early, and leaves its rates alone
    averaged_share: float = 0.0  # the result is the mean of the weights over this last share of the run
    save_seconds: float = 60.0

    def share_done(self, progress: Progress) -> float:
        return min(1, max(progress.steps / self.steps, progress.seconds / 60 / self.minutes))

    def finished(self, progress: Progress) -> bool:
        return self.share_done(progress) == 1 or progress.steps >= self.stop_after

    def rate_at(self, progress: Progress) -> float:
        return self.rate * min((progress.steps + 1) / self.warm_up_steps, self.decay(self.share_done(progress)))


@dataclass(frozen=True)
class RunFiles:
    checkpoint: Path
    log: Path
    weights: Path | None = None  # for `export` and `--start-from`

    @staticmethod
    def in_folder(folder: Path) -> "RunFiles":
        return RunFiles(folder / CHECKPOINT_FILE, folder / LOG_FILE, folder / WEIGHTS_FILE)


@dataclass(frozen=True)
class Step:
    """What the loop tells a trainer of the step that it is to take."""

    number: int  # from 0
    share_done: float
    rate: float
    rng: np.random.Generator  # seeded for this step and this process, as PyTorch's own generator is


class Trainer:
    """One model's batches and losses. Each key of `optimizers` begins the names of its tensors in a checkpoint."""

    def __init__(self, model: nn.Module, optimizers: Mapping[str, Optimizer], batch_size: int) -> None:
        self.model, self.optimizers, self.batch_size = model, optimizers, batch_size

    def losses(self, step: Step) -> Terms:
        """Draw a batch, and run the model on it. A trainer gives this, or else its own `learn`."""
        raise NotImplementedError

    def rates(self, step: Step) -> dict[str, float]:
        """For each optimizer that takes part in this step, the factor on its learning rate."""
        return dict.fromkeys(self.optimizers, step.rate)

    def learn(self, step: Step) -> Terms:
        self.model.zero_grad()
        terms = self.losses(step)
        backward(terms)
        for name, rate in self.rates(step).items():
            self.optimizers[name].rate.fill_(rate)
            self.optimizers[name].step()
        return terms

    def state(self) -> dict[str, Tensor]:
        """The live tensors of the model and the optimizers: writing into them restores a run."""
        state = dict(self.model.state_dict())
        for prefix, optimizer in self.optimizers.items():
            state |= {prefix + name: value for name, value in optimizer.state().items()}
        return state

    def stored(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        """`weights` in the precision of a weights file."""
        return checkpoint.halved(weights)

    def preview(self, path: Path) -> None:
        """Save a picture of what the model makes of the last batch, if there is one to draw."""


class WeightAverage:
    """The running mean of a model's floating-point tensors (Izmailov et al. 2018)."""

    def __init__(self) -> None:
        self.count = 0
        self.means: dict[str, Tensor] = {}

    def add(self, weights: Mapping[str, Tensor]) -> None:
        self.count += 1
        if self.count == 1:
            self.means = {name: value.clone() for name, value in weights.items() if value.is_floating_point()}
        for name, mean in self.means.items():
            mean.lerp_(weights[name], 1 / self.count)

    def state(self) -> dict[str, Tensor]:
        named = {AVERAGE + name: mean for name, mean in self.means.items()}
        return named | {AVERAGE: torch.tensor(self.count)} if self.count else {}

    def restore(self, saved: Mapping[str, Tensor], weights: Mapping[str, Tensor]) -> None:
        self.count = int(saved.get(AVERAGE, 0))
        self.means = {name: saved[AVERAGE + name].to(weights[name]) for name in weights if AVERAGE + name in saved}


class Monitor:
    """Collects each step's losses and figures, and tells when a run has diverged. Only `check` waits for a GPU."""

    def __init__(self) -> None:
        self._values: dict[str, list[Tensor]] = defaultdict(list)
        self._first: dict[str, float] = {}

    def add(self, terms: Terms) -> None:
        for name, value in terms.items():
            self._values[name].append(value.detach())

    def check(self, weights: Mapping[str, Tensor], step: int) -> dict[str, float]:
        """The mean of each term's finite values since the last call. Raises `ModelError` if the run has diverged."""
        series = {name: torch.stack(values).float().cpu() for name, values in self._values.items()}
        self._values.clear()
        signs = [f"{name} is {values[-1]:.4g}" for name, values in series.items() if self._blown_up(name, values)]
        signs += [f"{name} is not finite" for name, value in weights.items() if not value.isfinite().all()]
        if signs:
            raise ModelError(
                f"Training diverged by step {step}: {signs[0]}. Nothing of that was saved. "
                "Run it again with a lower rate, which resumes from the last save if there is one."
            )
        return {name: round(values[values.isfinite()].mean().item(), 4) for name, values in series.items()}

    def _blown_up(self, name: str, values: Tensor) -> bool:
        if name.endswith("_mm") and len(measured := values[values > 0]):  # 0 when a batch has nothing to measure
            self._first.setdefault(name, measured[0].item())
        limit = max(BLOW_UP * self._first.get(name, math.inf), LOST_MM)
        return bool((values[-JUDGED_STEPS:].abs() < limit).float().mean() < SANE_SHARE)


class TrainingLoop:
    """Making one resumes the run in `files`, if there is one. Under `torchrun`, only the first process writes.

    `samples` are those that the starting weights have seen.
    """

    def __init__(self, trainer: Trainer, schedule: Schedule, files: RunFiles, seed: int = 0, samples: int = 0) -> None:
        self._trainer, self._schedule, self._files, self._seed = trainer, schedule, files, seed
        self._average, self._monitor = WeightAverage(), Monitor()
        self._progress = self._resume() if files.checkpoint.exists() else Progress(samples=samples)

    def _resume(self) -> Progress:
        (saved, progress), state = checkpoint.load(self._files.checkpoint), self._trainer.state()
        shapes = {name: value.shape for name, value in saved.items() if not name.startswith(AVERAGE)}
        if shapes != {name: value.shape for name, value in state.items()}:
            raise ModelError(
                f"{self._files.checkpoint} holds a run of another network. Repeat its options, or use a new folder."
            )
        for name, tensor in state.items():
            tensor.copy_(saved[name])
        self._average.restore(saved, state)
        return progress

    def _step(self, rank: int) -> Step:
        """Each step has its own seed, so a resumed run draws what an unbroken one would, and never an old batch."""
        progress, rng = self._progress, np.random.default_rng([self._seed, self._progress.steps, rank])
        torch.manual_seed(int(rng.integers(2**63)))
        return Step(progress.steps, self._schedule.share_done(progress), self._schedule.rate_at(progress), rng)

    def _weights(self) -> dict[str, Tensor]:
        return dict(self._trainer.model.state_dict()) | self._average.means

    def _save(self) -> dict[str, float]:
        """Replace the run's files, unless it has diverged. Returns the metrics to show."""
        files, progress = self._files, self._progress
        state = self._trainer.state() | self._average.state()
        weights = self._trainer.stored(self._weights()) if files.weights else {}
        means = self._monitor.check(state | weights, progress.steps)
        files.checkpoint.parent.mkdir(parents=True, exist_ok=True)
        if files.weights:  # first: once the checkpoint says that the run is over, nothing is written again
            checkpoint.save(files.weights, weights, progress)
        checkpoint.save(files.checkpoint, state, progress)
        with files.log.open("a") as log:
            log.write(json.dumps(vars(progress) | means) + "\n")
        self._trainer.preview(files.checkpoint.with_name(f"preview_{progress.steps:07}.jpg"))
        return {name: round(value, 1) for name, value in means.items() if name.endswith(METRICS)}

    def run(self) -> Progress:
        """Train to the schedule's end, and leave the result in the model. Raises `ModelError` if it diverges."""
        trainer, schedule, (rank, processes) = self._trainer, self._schedule, rank_and_processes()
        saved_at, began = self._progress.seconds, time.monotonic() - self._progress.seconds
        layout, done = "{l_bar}{bar}| {elapsed}<{remaining}{postfix}", schedule.share_done(self._progress)
        with tqdm(total=1, initial=done, bar_format=layout, mininterval=2, disable=rank > 0) as bar:
            while not schedule.finished(self._progress):
                terms = trainer.learn(self._step(rank))
                samples = self._progress.samples + processes * trainer.batch_size
                self._progress = progress = Progress(self._progress.steps + 1, time.monotonic() - began, samples)
                if rank > 0:
                    continue
                self._monitor.add(terms)
                if schedule.share_done(progress) > 1 - schedule.averaged_share:
                    self._average.add(trainer.model.state_dict())
                else:
                    self._average = WeightAverage()  # a run that was made longer averages over its new end
                if progress.seconds - saved_at >= schedule.save_seconds or schedule.finished(progress):
                    bar.set_postfix(self._save(), refresh=False)
                    saved_at = progress.seconds
                bar.update(schedule.share_done(progress) - bar.n)
        trainer.model.eval().load_state_dict(self._weights())
        return self._progress


def rank_and_processes() -> tuple[int, int]:
    """This process's number under `torchrun`, and how many there are."""
    return (distributed.get_rank(), distributed.get_world_size()) if distributed.is_initialized() else (0, 1)


Losses = Callable[[np.random.Generator], Terms]  # draws a batch, and runs the module on it


class _FunctionTrainer(Trainer):
    def __init__(self, module: nn.Module, losses: Losses, batch_size: int, rates: dict[nn.Parameter, float]) -> None:
        super().__init__(module.train(), {"optimizer.": Muon(rates)}, batch_size)
        self._losses, self._device = losses, next(iter(rates)).device
        for parameter in module.parameters():
            parameter.requires_grad_(parameter in rates)

    def losses(self, step: Step) -> Terms:
        with mixed_precision(self._device):
            return self._losses(step.rng)


def fit(
    module: nn.Module, losses: Losses, batch_size: int, rates: dict[nn.Parameter, float], schedule: Schedule, path: Path
) -> Progress:
    """Train the parameters in `rates`, each at its share of the learning rate, and leave `module` ready for inference.

    The run is saved as `path`, with a log beside it. The same call resumes it, and only loads a finished one.
    """
    files = RunFiles(path, path.with_suffix(".jsonl"))
    return TrainingLoop(_FunctionTrainer(module, losses, batch_size, rates), schedule, files).run()
