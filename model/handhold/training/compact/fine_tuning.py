"""Fine-tune one encoder's stage and the refinement after it, at a cost that a CPU can bear."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import torch
from torch import Tensor, nn

from handhold.modeling.layers.mobile import MobileEncoder
from handhold.synthetic.scenes.library import Library
from handhold.training.compact.batches import ScenePool, draw_rows, hand_batch, object_batch
from handhold.training.compact.losses import CompactLosses
from handhold.training.compact.trainer import make_optimizer, optimizer_prefix
from handhold.training.features import with_folded_norms
from handhold.training.loop import Step, Trainer
from handhold.training.losses import Terms

BATCH, PAIRED, POOLED = 32, 8, 1536  # crops in a step, those of them that go on to the refinement; scenes in the pool
CACHED_CROPS = 4  # so few stay in a CPU's cache through a frozen stage


@dataclass(frozen=True)
class FineTuning:
    stage: Literal["hand", "object"]
    mix: tuple[float, ...]  # of the scenes, as `lay_out` takes it
    fresh: int  # scenes rendered in each step
    frozen: int  # how many of the encoder's four stages keep what they know of real pixels
    rate: float
    refinement_rate: float
    refinement_from: float  # the share of the time after which the stage is steady enough to learn from
    new_norms: bool  # whether the batch norms after the encoder measure their inputs again


class _Frozen(nn.Module):
    def __init__(self, stage: nn.Module) -> None:
        super().__init__()
        self.stage = with_folded_norms(stage)

    def forward(self, features: Tensor) -> Tensor:
        return torch.cat([self.stage(part) for part in features.split(CACHED_CROPS)])


def _let_learn(stage: nn.Module, new_norms: bool) -> None:
    stage.train(new_norms).requires_grad_(True)
    for module in stage.modules():
        if isinstance(module, MobileEncoder):
            module.eval()
        elif isinstance(module, nn.Conv2d) and module.kernel_size == (5, 5):
            module.requires_grad_(False)  # on a CPU, their gradients would take a third of a step


class FineTuner(Trainer):
    model: CompactLosses

    def __init__(self, model: CompactLosses, library: Library, tuning: FineTuning, rate: float = 1.0) -> None:
        """`rate` is a factor on both of `tuning`'s. The schedule's own rate must stay 1."""
        stages = model.eval().requires_grad_(False).stages()
        self._tuning, self._rate, self._encoder = tuning, rate, getattr(model.network, tuning.stage).encoder
        self._refinements = [name for name in stages if name in ("refined", "ablation")]
        learning = (tuning.stage, *self._refinements)
        for name in learning:
            _let_learn(stages[name], tuning.new_norms)
        self._encoder.stages[: tuning.frozen].requires_grad_(False)
        super().__init__(
            model, {optimizer_prefix(name): make_optimizer(name, stages[name]) for name in learning}, BATCH
        )
        self._pool = ScenePool(library, tuning.fresh, POOLED // tuning.fresh, tuning.mix)

    @cached_property
    def _quick_stages(self) -> nn.ModuleList:
        """The encoder's, with the frozen ones folded. They are copied at the first step, so after any resuming."""
        stages, frozen = self._encoder.stages, self._tuning.frozen
        return nn.ModuleList([*map(_Frozen, stages[:frozen]), *stages[frozen:]])

    def _refining(self, step: Step) -> list[str]:
        return self._refinements if step.share_done >= self._tuning.refinement_from else []

    def rates(self, step: Step) -> dict[str, float]:
        tuning = self._tuning
        falling = tuning.refinement_rate * (1 - step.share_done) / (1 - tuning.refinement_from)
        rates = {tuning.stage: tuning.rate * step.rate, **dict.fromkeys(self._refining(step), falling)}
        return {optimizer_prefix(name): self._rate * rate for name, rate in rates.items()}

    def losses(self, step: Step) -> Terms:
        self._pool.renew()
        stages, self._encoder.stages = self._encoder.stages, self._quick_stages
        try:
            return _terms(self.model, self._pool, self._tuning.stage, self._refining(step))
        finally:
            self._encoder.stages = stages


def _terms(model: CompactLosses, pool: ScenePool, stage: str, refinements: list[str]) -> Terms:
    """The other encoder runs only on the crops that the refinements need."""
    scenes, library, terms = pool.scenes, pool.library, {}
    hand_rows, object_rows = draw_rows(scenes, len(library.names), BATCH, PAIRED)
    if stage == "hand" or refinements:
        hands = hand_batch(scenes[hand_rows if stage == "hand" else hand_rows[:PAIRED]], PAIRED)
        terms["hand"], hand = model.hand(hands)
    if stage == "object" or refinements:
        things = object_batch(scenes[object_rows if stage == "object" else object_rows[:PAIRED]], library)
        terms["object"], held = model.object(things)
    for name in refinements:
        terms[stage] |= model.grasp(name, hands, things, hand, held, PAIRED)
    return terms[stage]
