"""Train a module for a number of minutes. After a kill, the same call carries on from the last save."""

import json
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from tqdm import tqdm

from handhold.training import checkpoint
from handhold.training.checkpoint import Progress
from handhold.training.optimizer import Optimizer, has_bfloat16, scheduled
from handhold.training.runs import Monitor

WARM_UP_STEPS = 60
SAVE_SECONDS = 60.0
Losses = Callable[[np.random.Generator], dict[str, Tensor]]  # draws a batch, and gives the terms that are summed


def fit(
    module: nn.Module, losses: Losses, batch_size: int, rates: dict[nn.Parameter, float], minutes: float, path: Path
) -> Progress:
    """`rates` are the learnt parameters' shares of the learning rate. The run is saved as `path`, with a log beside it.

    A finished run is only loaded. The module is left ready for inference.
    """
    device = next(iter(rates)).device
    optimizer = Optimizer(rates, set(), torch.zeros((), device=device))
    for parameter in module.parameters():
        parameter.requires_grad_(parameter in rates)

    def step(rng: np.random.Generator) -> dict[str, Tensor]:
        module.train().zero_grad()
        with torch.autocast(device.type, torch.bfloat16, has_bfloat16(device)):
            terms = losses(rng)
        torch.autograd.backward(list(terms.values()))
        optimizer.step()
        return terms

    def state() -> dict[str, Tensor]:
        return module.state_dict() | {f"optimizer.{name}": value for name, value in optimizer.state().items()}

    progress = Progress()
    if path.exists():
        saved, progress = checkpoint.load(path)
        if progress.seconds >= 60 * minutes:
            module.eval().load_state_dict({name: saved[name] for name in module.state_dict()})
            return progress
        step(np.random.default_rng())  # makes the optimizer's state
        for name, tensor in state().items():
            tensor.copy_(saved[name])
    path.parent.mkdir(parents=True, exist_ok=True)
    rng, monitor = np.random.default_rng(progress.steps), Monitor()
    saved_at, began = progress.seconds, time.monotonic() - progress.seconds
    with tqdm(desc=path.stem, total=round(60 * minutes), initial=round(saved_at), unit="s", mininterval=10) as bar:
        while (done := progress.seconds / 60 / minutes) < 1:
            optimizer.rate.fill_(scheduled((progress.steps + 1) / WARM_UP_STEPS, done))
            monitor.add(step(rng))
            progress = Progress(progress.steps + 1, time.monotonic() - began, progress.samples + batch_size)
            if progress.seconds >= min(saved_at + SAVE_SECONDS, 60 * minutes):
                means = monitor.check(state(), progress.steps)
                checkpoint.save(path, state(), progress)
                with path.with_suffix(".jsonl").open("a") as log:
                    log.write(json.dumps(vars(progress) | means) + "\n")
                saved_at = progress.seconds
            bar.update(min(bar.total, round(progress.seconds)) - bar.n)
    module.eval()
    return progress
