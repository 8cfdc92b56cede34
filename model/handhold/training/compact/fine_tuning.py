"""Fine-tune the hand stage's heads and the refinement after it, at a cost that a CPU can bear."""

from functools import cached_property

import torch
from torch import Tensor, nn

from handhold.modeling.layers.mobile import MobileEncoder
from handhold.synthetic.scenes.layout import lay_out
from handhold.synthetic.scenes.library import Library
from handhold.synthetic.scenes.render import render
from handhold.training.compact.batches import ScenePool, draw_rows, hand_batch, object_batch
from handhold.training.compact.losses import CompactLosses
from handhold.training.compact.trainer import make_optimizer, optimizer_prefix
from handhold.training.features import with_folded_norms
from handhold.training.loop import Step, Trainer
from handhold.training.losses import Terms

BATCH, PAIRED = 32, 8  # crops in a step, and those of them that go on to the refinement
FRESH, POOLED = 6, 1536  # scenes that are rendered in each step, and that the pool holds
RATE = 0.16  # of a full run's learning rate
REFINEMENT_FROM = 0.55  # the share of the time after which the hand stage is steady enough to learn from
CACHED_CROPS = 4  # so few stay in a CPU's cache through a frozen stage


class _Frozen(nn.Module):
    def __init__(self, stage: nn.Module) -> None:
        super().__init__()
        self.stage = with_folded_norms(stage)

    def forward(self, features: Tensor) -> Tensor:
        return torch.cat([self.stage(part) for part in features.split(CACHED_CROPS)])


def _let_learn(stage: nn.Module) -> None:
    stage.requires_grad_(True)
    for module in stage.modules():
        if isinstance(module, nn.Conv2d) and module.kernel_size == (5, 5):
            module.requires_grad_(False)  # on a CPU, their gradients would take a third of a step


class HandFineTuner(Trainer):
    """The encoder's four stages stay frozen, and every norm keeps its statistics."""

    model: CompactLosses

    def __init__(self, model: CompactLosses, library: Library, rate: float = 1.0) -> None:
        """`rate` is a factor on `RATE`. The schedule's own rate must stay 1."""
        stages = model.eval().requires_grad_(False).stages()
        self._rate = rate * RATE
        self._encoder: MobileEncoder = model.network.hand.encoder
        self._refinements = [name for name in stages if name in ("refined", "ablation")]
        learning = ("hand", *self._refinements)
        for name in learning:
            _let_learn(stages[name])
        self._encoder.stages.requires_grad_(False)
        optimizers = {optimizer_prefix(name): make_optimizer(name, stages[name]) for name in learning}
        super().__init__(model, optimizers, BATCH)
        self._library = library
        self._pool = ScenePool(lambda: render(library, lay_out(library, FRESH)), POOLED // FRESH)

    @cached_property
    def _quick_stages(self) -> nn.ModuleList:
        """The encoder's, folded. They are copied at the first step, so after any resuming."""
        return nn.ModuleList(map(_Frozen, self._encoder.stages))

    def _refining(self, step: Step) -> list[str]:
        return self._refinements if step.share_done >= REFINEMENT_FROM else []

    def rates(self, step: Step) -> dict[str, float]:
        falling = (1 - step.share_done) / (1 - REFINEMENT_FROM)
        rates = {"hand": step.rate, **dict.fromkeys(self._refining(step), falling)}
        return {optimizer_prefix(name): self._rate * rate for name, rate in rates.items()}

    def losses(self, step: Step) -> Terms:
        self._pool.renew()
        stages, self._encoder.stages = self._encoder.stages, self._quick_stages
        try:
            return self._terms(self._refining(step))
        finally:
            self._encoder.stages = stages

    def _terms(self, refinements: list[str]) -> Terms:
        """The object stage runs only on the crops that the refinements need."""
        scenes, library = self._pool.scenes, self._library
        hand_rows, object_rows = draw_rows(scenes, len(library.names), BATCH, PAIRED)
        hands = hand_batch(scenes[hand_rows], PAIRED)
        terms, hand = self.model.hand(hands)
        if refinements:
            things = object_batch(scenes[object_rows[:PAIRED]], library)
            _, held = self.model.object(things)
            for name in refinements:
                terms |= self.model.grasp(name, hands, things, hand, held, PAIRED)
        return terms
