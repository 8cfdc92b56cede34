"""Train the compact hand stage with its refinement, or the large model's hand, on renders and photographs together."""

from dataclasses import astuple, dataclass
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.functional import batch_norm, mse_loss

from handhold.bundle.hand_model import HandModel
from handhold.modeling.checkpoint import Progress
from handhold.modeling.compact.config import WRONG_SIDE_SHARE
from handhold.modeling.large.heads import LargeHandHead
from handhold.modeling.layers.mobile import MobileEncoder
from handhold.synthetic.scenes.layout import BARE, PHOTO, REACH
from handhold.synthetic.scenes.library import Library
from handhold.synthetic.scenes.render import Scenes
from handhold.training.compact.batches import (
    LEAST_VISIBLE,
    Aims,
    HandBatch,
    ObjectBatch,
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
from handhold.training.losses import Terms, backward, length, masked_mean
from handhold.training.optimizer import batch_size, mixed_precision
from handhold.training.recording import RecordedTrainer

MIX = (0.62, 0.07, 0.21, 0.02, 0.01, 0.07)  # of the renders, as in `layout`
WIDEST = 1.15  # times the usual field of view
FARTHEST_PAIR = 1.3  # metres; the object's stage has seen nothing farther
HIDDEN_STEP = 3  # every third photograph gets a rendered thing laid over it, as most show a hand in plain view
TWIN_STEP, TWIN_SHIFT, TWIN_TURN = 6, 0.04, 0.06  # every sixth crop is cut twice, so many radii and radians apart
REFINEMENT_FROM, REFINEMENT_RATE = 0.6, 0.8  # the share of the time after which the hand is steady enough; of the rate
ENCODER_RATE = 0.15  # of the hand stage's rate; more would cost what MediaPipe's encoder knows of real hands
_Crops = tuple[HandBatch, ObjectBatch | tuple[()]]  # the objects only while the refinement learns


@dataclass(frozen=True)
class Shares:
    """Of a batch's scenes. The first three come in that order, and the rest are any renders."""

    paired: float  # renders of a hand with a known object, which go on to the refinement
    photographed: float
    hand_free: float
    wrong_side: float  # mirrored the wrong way


COMPACT_SHARES, LARGE_SHARES = Shares(0.15, 0.22, 0.1, WRONG_SIDE_SHARE), Shares(0, 0.12, 0.06, WRONG_SIDE_SHARE)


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


class _HandTrainer(RecordedTrainer[_Crops]):
    def terms(self, crops: _Crops, optimizers: list[str]) -> Terms:
        raise NotImplementedError

    def learn_from(self, batch: _Crops, optimizers: list[str]) -> Terms:
        backward(terms := self.terms(batch, optimizers))
        for name in optimizers:
            self.optimizers[name].step()
        return terms


class _CompactTrainer(_HandTrainer):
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
        shares = {"encoder": ENCODER_RATE}
        optimizers = {optimizer_prefix(name): make_optimizer(name, stage, shares) for name, stage in stages.items()}
        super().__init__(nn.ModuleDict({"model": model, "probes": self._probes}), optimizers, batches.size)

    def rates(self, step: Step) -> dict[str, float]:
        refining = self._refinements if step.share_done >= REFINEMENT_FROM else []
        rates = {"hand": 1.0, "probes": 1.0} | dict.fromkeys(refining, REFINEMENT_RATE)
        return {optimizer_prefix(name): share * step.rate for name, share in rates.items()}

    def draw(self, step: Step) -> _Crops:
        hands, paired = self._batches()
        return hands, object_batch(paired, self._batches.library) if step.share_done >= REFINEMENT_FROM else ()

    def _held_features(self, features: list[Tensor], images: Tensor) -> Tensor:
        with torch.no_grad():
            targets = self._published(images.to(self._published.mean))[0][2:]
        standard = (batch_norm(target.float(), None, None, training=True) for target in targets)
        with mixed_precision(images.device):
            probed = [probe(own) for probe, own in zip(self._probes, features[2:], strict=True)]
        return torch.stack([mse_loss(own.float(), target) for own, target in zip(probed, standard, strict=True)]).mean()

    def terms(self, crops: _Crops, optimizers: list[str]) -> Terms:
        model, batches, features, (batch, things) = self._losses, self._batches, [], crops
        with model.network.hand.encoder.register_forward_hook(lambda _, __, outputs: features.extend(outputs[0])):
            terms, hand = model.hand(batch)
        real = batches.photographed
        terms["held_features"] = self._held_features([maps[real] for maps in features], batch.image[real])
        if things:
            _, held = model.object(things)
            for name in self._refinements:
                terms |= model.grasp(name, batch, things, hand, held, batches.paired)
        return terms | batches.steadiness(model.network.grasp.regressor @ hand.vertices, batch)


class _LargeTrainer(_HandTrainer):
    def __init__(self, head: LargeHandHead, backbone: Tokenizer, losses: HandLosses, batches: _Batches) -> None:
        super().__init__(head.train(), {"optimizer.": make_optimizer("head", head)}, batches.size)
        self._head, self._backbone, self._losses, self._batches = head, backbone, losses, batches

    def draw(self, step: Step) -> _Crops:
        return self._batches()[0], ()

    def terms(self, crops: _Crops, optimizers: list[str]) -> Terms:
        batch, _ = crops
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
    batches = _Batches(library, photos, COMPACT_SHARES, batch_size(library.device, 20, 222))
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
    batches = _Batches(library, photos, LARGE_SHARES, batch_size(library.device, 12, 168))
    return _run(_LargeTrainer(head, backbone, losses, batches), schedule, path)
