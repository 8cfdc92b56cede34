"""Train the compact hand stage with its refinement, or the large model's hand, on renders and photographs together."""

from dataclasses import astuple, dataclass
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.functional import batch_norm, mse_loss

from handhold.bundle.hand_model import HandModel
from handhold.modeling.checkpoint import Progress
from handhold.modeling.large.heads import LargeHandHead
from handhold.modeling.layers.mobile import MobileEncoder
from handhold.synthetic.scenes.layout import BARE, PHOTO, REACH
from handhold.synthetic.scenes.library import Library
from handhold.synthetic.scenes.render import Scenes
from handhold.training.compact.batches import (
    LEAST_VISIBLE,
    WRONG_SIDE_SHARE,
    Aims,
    HandBatch,
    draw,
    hand_aims,
    hand_crops,
    object_batch,
)
from handhold.training.compact.losses import CompactLosses, HandLosses
from handhold.training.compact.trainer import make_optimizer, optimizer_prefix, set_training
from handhold.training.everyday.examples import Examples, Photographs
from handhold.training.features import Tokenizer, frozen
from handhold.training.loop import RunFiles, Schedule, Step, Trainer, TrainingLoop
from handhold.training.losses import Terms, length, masked_mean
from handhold.training.optimizer import batch_size, mixed_precision

MIX = (0.62, 0.07, 0.21, 0.02, 0.01, 0.07)  # of the renders, as in `layout`
WIDEST = 1.3  # times the usual field of view
FARTHEST_PAIR = 1.3  # metres; the object's stage has seen nothing farther
HIDDEN_STEP = 3  # every third photograph gets a rendered thing laid over it, as most show a hand in plain view
TWIN_STEP, TWIN_SHIFT, TWIN_TURN = 6, 0.04, 0.06  # every sixth crop is cut twice, so many radii and radians apart
REFINEMENT_FROM, REFINEMENT_RATE = 0.5, 0.6  # the share of the time after which the hand is steady enough; of the rate
CORRECTOR_RATE = 1.6  # of the hand stage's rate, since its encoder and decoder have been trained before


@dataclass(frozen=True)
class Shares:
    """Of a batch's scenes. The first three come in that order, and the rest are any renders."""

    paired: float  # renders of a hand with a known object, which go on to the refinement
    photographed: float
    hand_free: float
    wrong_side: float  # mirrored the wrong way


COMPACT_SHARES, LARGE_SHARES = Shares(0.15, 0.24, 0.12, WRONG_SIDE_SHARE), Shares(0, 0.18, 0.1, 0.25)


class _Batches:
    def __init__(self, library: Library, photographs: Photographs, shares: Shares, size: int) -> None:
        self.library, self._examples = library, Examples(library, photographs, MIX, library.grasps, WIDEST)
        self.paired, photographed, self._hand_free = (round(share * size) for share in astuple(shares)[:3])
        self._wrong_share = shares.wrong_side
        self.photographed, self.size = slice(self.paired, self.paired + photographed), size

    def __call__(self) -> tuple[HandBatch, Scenes]:
        """The crops, with the twins last, and the paired scenes as they were rendered."""
        examples, start, end = self._examples, self.photographed.start, self.photographed.stop
        others = self.size - end - self._hand_free
        pool, photographs = examples.renders(self.paired + others), examples.photographs
        hand, thing = (pool.visible > LEAST_VISIBLE).T
        known = (pool.kind <= REACH) & (pool.shape[:, 0] < len(examples.library.names))
        pairs = hand & thing & known & (pool.translation[:, 0, 2] < FARTHEST_PAIR)
        paired = pool[draw(pairs.float(), self.paired + 1)[1:]]
        shown = hand | ((pool.kind > BARE) & (pool.kind != PHOTO))
        real = [photographs.hands.draw(end - start)[0], photographs.hand_free.draw(self._hand_free)[0]]
        scenes = Scenes.join([paired, *real, pool[draw(shown.float(), others)]])
        hidden = torch.arange(start, end + self._hand_free, HIDDEN_STEP, device=pool.tan.device)
        scenes = examples.varied(scenes, hidden)
        aims = hand_aims(scenes, self.paired, self._wrong_share)
        twins = Aims(*(values[::TWIN_STEP] for values in aims)).jittered(TWIN_SHIFT, TWIN_TURN)
        both = zip(hand_crops(scenes, aims), hand_crops(scenes[::TWIN_STEP], twins), strict=True)
        return HandBatch(*map(torch.cat, both)), paired

    def steadiness(self, joints: Tensor, batch: HandBatch) -> Terms:
        """Twins must give the same `joints` (B, 21, 3), whether or not those are right."""
        in_scene = joints @ batch.view
        first, twin, counted = in_scene[: self.size : TWIN_STEP], in_scene[self.size :], batch.present & batch.right
        ranges = [length(points.mean(1)) for points in (first, twin)]
        gap = length(first - twin * (ranges[0] / ranges[1])[:, None, None]).mean(1)
        return {
            "steady_joints": 50 * masked_mean(gap, counted[self.size :]),
            "steady_range": 3 * masked_mean((ranges[0] / ranges[1]).log().abs(), counted[self.size :]),
            "steady_mm": 1000 * masked_mean(gap, counted[self.size :]),
        }


class _CompactTrainer(Trainer):
    """On photographs, probes must find `published`'s features in the encoder's, or renders would drive them out."""

    def __init__(self, model: CompactLosses, published: MobileEncoder, batches: _Batches) -> None:
        set_training(model)
        for stage in (model.network.locator, model.network.object):
            stage.eval().requires_grad_(False)
        self._losses, self._batches, self._published = model, batches, frozen(published)
        self._probes = nn.ModuleList(nn.Conv2d(width, width, 1) for width in MobileEncoder.WIDTHS[2:]).to(
            published.mean
        )
        self._refinements = [name for name in model.stages() if name in ("refined", "ablation")]
        stages = {name: model.stages()[name] for name in ("hand", *self._refinements)} | {"probes": self._probes}
        faster = {"corrector": CORRECTOR_RATE}
        optimizers = {optimizer_prefix(name): make_optimizer(name, stage, faster) for name, stage in stages.items()}
        super().__init__(nn.ModuleDict({"model": model, "probes": self._probes}), optimizers, batches.size)

    def _refining(self, step: Step) -> list[str]:
        return self._refinements if step.share_done >= REFINEMENT_FROM else []

    def rates(self, step: Step) -> dict[str, float]:
        rates = {"hand": 1.0, "probes": 1.0} | dict.fromkeys(self._refining(step), REFINEMENT_RATE)
        return {optimizer_prefix(name): share * step.rate for name, share in rates.items()}

    def _held_features(self, features: list[Tensor], images: Tensor) -> Tensor:
        with torch.no_grad():
            targets = self._published(images.to(self._published.mean))[0][2:]
        standard = (batch_norm(target.float(), None, None, training=True) for target in targets)
        with mixed_precision(images.device):
            probed = [probe(own) for probe, own in zip(self._probes, features[2:], strict=True)]
        return torch.stack([mse_loss(own.float(), target) for own, target in zip(probed, standard, strict=True)]).mean()

    def losses(self, step: Step) -> Terms:
        model, batches, features = self._losses, self._batches, []
        batch, paired = batches()
        with model.network.hand.encoder.register_forward_hook(lambda _, __, outputs: features.extend(outputs[0])):
            terms, hand = model.hand(batch)
        real = batches.photographed
        terms["held_features"] = self._held_features([maps[real] for maps in features], batch.image[real])
        if refinements := self._refining(step):
            things = object_batch(paired, batches.library)
            _, held = model.object(things)
            for name in refinements:
                terms |= model.grasp(name, batch, things, hand, held, batches.paired)
        return terms | batches.steadiness(model.network.grasp.regressor @ hand.vertices, batch)


class _LargeTrainer(Trainer):
    def __init__(self, head: LargeHandHead, backbone: Tokenizer, losses: HandLosses, batches: _Batches) -> None:
        super().__init__(head.train(), {"optimizer.": make_optimizer("head", head)}, batches.size)
        self._head, self._backbone, self._losses, self._batches = head, backbone, losses, batches

    def losses(self, step: Step) -> Terms:
        batch, _ = self._batches()
        tokens = self._backbone(batch.image)
        with mixed_precision(tokens.device):
            rough, lixels = self._head(tokens, batch.tan)
        terms: Terms = self._losses(self._head, rough, lixels, batch)
        return terms | self._batches.steadiness(self._losses.regressor @ rough.vertices, batch)


def _run(trainer: Trainer, schedule: Schedule, path: Path) -> Progress:
    return TrainingLoop(trainer, schedule, RunFiles(path, path.with_suffix(".jsonl"))).run()


def train_hand_stage(
    model: CompactLosses,
    published: MobileEncoder,
    library: Library,
    photos: Photographs,
    schedule: Schedule,
    path: Path,
) -> Progress:
    """`published` is MediaPipe's encoder. The locator and the object's stage stay as they are."""
    batches = _Batches(library, photos, COMPACT_SHARES, batch_size(library.device, 20, 300))
    return _run(_CompactTrainer(model, published, batches), schedule, path)


def train_large_hand(
    head: LargeHandHead,
    backbone: Tokenizer,
    hand: HandModel,
    library: Library,
    photos: Photographs,
    schedule: Schedule,
    path: Path,
) -> Progress:
    assert head.corrector is not None
    head.corrector.spread[:] = torch.tensor(hand.joint_spread)
    losses = HandLosses(torch.tensor(hand.regressor), torch.tensor(hand.faces).long()).to(library.device)
    batches = _Batches(library, photos, LARGE_SHARES, batch_size(library.device, 12, 216))
    return _run(_LargeTrainer(head, backbone, losses, batches), schedule, path)
