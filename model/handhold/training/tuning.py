"""Fine-tune one encoder's stage and the refinement after it, at a cost that a CPU can bear."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn
from tqdm import tqdm

from handhold.modeling.layers.mobile import ConvNorm, MobileEncoder
from handhold.synthetic.scenes.library import Library
from handhold.training import checkpoint
from handhold.training.batches import draw_rows, hand_batch, object_batch
from handhold.training.objective import FIGURES, Objective, Terms
from handhold.training.optimizer import scheduled
from handhold.training.pool import ScenePool
from handhold.training.runs import JUDGED_STEPS, Monitor
from handhold.training.start import make_optimizer

BATCH, PAIRED, KEPT = 32, 8, 1536  # crops in a step, those of them that go on to the refinement; scenes in the pool


@dataclass(frozen=True)
class Recipe:
    stage: Literal["hand", "object"]
    mix: tuple[float, ...]  # of the scenes, as `lay_out` takes it
    fresh: int  # scenes rendered in each step
    frozen: int  # how many of the encoder's four stages keep what they know of real pixels
    rate: float
    refinement_rate: float
    refinement_from: float  # the share of the time after which the stage is steady enough to learn from
    new_norms: bool  # whether the batch norms after the encoder measure their inputs again


class _Frozen(nn.Module):
    """A stage that does not learn: norms folded, and run on so few crops at once that they stay in the cache."""

    def __init__(self, stage: nn.Module) -> None:
        super().__init__()
        self.stage = deepcopy(stage)
        for unit in [module for module in self.stage.modules() if isinstance(module, ConvNorm)]:
            unit.conv = nn.utils.fuse_conv_bn_eval(unit.conv, unit.norm)
            unit.add_module("norm", nn.Identity())
        self.requires_grad_(False)

    def forward(self, features: Tensor) -> Tensor:
        return torch.cat([self.stage(part) for part in features.split(4)])


@contextmanager
def _frozen_start(encoder: MobileEncoder, count: int) -> Iterator[None]:
    stages = encoder.stages
    encoder.stages = nn.ModuleList([*map(_Frozen, stages[:count]), *stages[count:]])
    yield
    encoder.stages = stages


def _let_learn(stage: nn.Module, new_norms: bool) -> None:
    stage.train(new_norms).requires_grad_(True)
    for module in stage.modules():
        if isinstance(module, MobileEncoder):
            module.eval()
        elif isinstance(module, nn.Conv2d) and module.kernel_size == (5, 5):
            module.requires_grad_(False)  # on a CPU, their gradients would take a third of a step


def _terms(objective: Objective, pool: ScenePool, stage: str, refinements: list[str]) -> Terms:
    """The other encoder runs only on the crops that the refinements need."""
    scenes, library, terms = pool.scenes, pool.library, {}
    hand_rows, object_rows = draw_rows(scenes, len(library.names), BATCH, PAIRED)
    if stage == "hand" or refinements:
        hands = hand_batch(scenes[hand_rows if stage == "hand" else hand_rows[:PAIRED]], PAIRED)
        terms["hand"], hand = objective.hand(hands)
    if stage == "object" or refinements:
        things = object_batch(scenes[object_rows if stage == "object" else object_rows[:PAIRED]], library)
        terms["object"], held = objective.object(things)
    for name in refinements:
        terms[stage] |= objective.grasp(name, hands, things, hand, held, PAIRED)
    return terms[stage]


def tune(objective: Objective, library: Library, recipe: Recipe, seconds: float) -> int:
    """Train in place, and return how many crops the stage saw. Raises `ModelError` if it diverges."""
    stages = objective.eval().requires_grad_(False).stages()
    refinements = [name for name in stages if name in ("refined", "ablation")]
    rates = {name: torch.zeros((), device=library.device) for name in (recipe.stage, *refinements)}
    for name in rates:
        _let_learn(stages[name], recipe.new_norms)
    pool, steps, done = ScenePool(library, recipe.fresh, KEPT // recipe.fresh, recipe.mix), 0, 0.0
    encoder, began = getattr(objective.network, recipe.stage).encoder, time.monotonic()
    bar = tqdm(total=100, desc="training", bar_format="{l_bar}{bar}| {elapsed}<{remaining}{postfix}", mininterval=2)
    with _frozen_start(encoder, recipe.frozen), bar:
        optimizers = {name: make_optimizer(name, stages[name], rate) for name, rate in rates.items()}
        monitor = Monitor()
        while done < 1:
            pool.renew()
            learning, steps = refinements * (done >= recipe.refinement_from), steps + 1
            objective.zero_grad()
            terms = _terms(objective, pool, recipe.stage, learning)
            torch.autograd.backward([value for name, value in terms.items() if not name.endswith(FIGURES)])
            rates[recipe.stage].fill_(recipe.rate * scheduled(steps / 60, done))
            for name in learning:
                rates[name].fill_(recipe.refinement_rate * (1 - done) / (1 - recipe.refinement_from))
            for name in (recipe.stage, *learning):
                optimizers[name].step()
            monitor.add(terms)
            done = min(1, (time.monotonic() - began) / seconds)
            if steps % JUDGED_STEPS == 0 or done == 1:
                means = monitor.check(checkpoint.halved(objective.state_dict()), steps)
                bar.set_postfix({name: mean for name, mean in means.items() if name.endswith(FIGURES)}, refresh=False)
            bar.update(100 * done - bar.n)
    objective.eval()
    return steps * BATCH
