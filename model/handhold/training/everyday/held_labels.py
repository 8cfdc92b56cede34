"""Label what each hand holds: the hand stage gives its joints, and a teacher the thing's mask.

The teacher learns masks from renders alone. Whether a hand holds anything, it also learns from the folders of
photographs in which every hand does, or none.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import cv2
import numpy as np
import torch
from numpy.random import Generator
from safetensors.numpy import load_file, save_file
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits
from tqdm import tqdm

from handhold.arrays import Floats, Pixels
from handhold.modeling.compact.config import HAND_MARGIN, HAND_SIZE, SHAPE_MARGIN
from handhold.modeling.compact.network import CompactNetwork
from handhold.modeling.teacher import MASK_CELLS, PATCH, Backbone, HeldTeacherHead
from handhold.pipeline.config import HandConfig
from handhold.pipeline.crops import View
from handhold.synthetic.scenes.layout import BARE, GRASP, REACH
from handhold.synthetic.scenes.shapes import is_for_testing
from handhold.training.everyday.collages import Pool, source_weights
from handhold.training.everyday.hand_crops import Aim, HandCrop
from handhold.training.everyday.labels import ARM, HELD, LabelledPicture, as_images
from handhold.training.features import BATCH, FeatureCache, Samples, with_folded_norms
from handhold.training.loop import Schedule, fit
from handhold.training.losses import Terms, dice_loss, masked_mean, smoothed_binary_entropy
from handhold.training.optimizer import mixed_precision

TEACHER_SIZE = 14 * PATCH  # pixels
MASK_SIZE = TEACHER_SIZE // PATCH * MASK_CELLS
TEACHER_BATCH = 32
TEACHER_MIX = {"grasp": 0.47, "reach": 0.05, "rendered empty": 0.17, "holding": 0.13, "empty": 0.18}
HOLDS = {"grasp": 1.0, "holding": 1.0, "reach": 0.0, "rendered empty": 0.0, "empty": 0.0}  # unknown for "other"
_RENDERED = {GRASP: "grasp", REACH: "reach", BARE: "rendered empty"}


@dataclass(frozen=True)
class HandSource:
    """One labelled hand. Its kind is a key of `HOLDS`, or "other"."""

    path: Path
    number: int  # among its picture's hands
    kind: str

    @property
    def key(self) -> str:
        return f"{self.path.parent.name}-{self.path.stem}-{self.number}"

    def load(self) -> tuple[LabelledPicture, Aim, bool]:
        """Its picture, where to crop, and whether it is labelled as a left hand."""
        picture = LabelledPicture.load(self.path)
        return picture, Aim.at(hand := picture.hands[self.number], picture), hand.right == 0


def list_hands(
    root: Path, paths: Sequence[Path], holding: Collection[str], empty: Collection[str], known: int
) -> list[HandSource]:
    """`holding` and `empty` name folders below `root`. Renders of a shape that `is_for_testing` are left out."""
    hands = []
    for path in paths:
        picture, folders = LabelledPicture.load(path), set(path.relative_to(root).parts)
        kind = "holding" if folders & set(holding) else "empty" if folders & set(empty) else "other"
        if truth := picture.truth:
            kind = (
                ""
                if truth.kind[0] != BARE and is_for_testing(int(truth.shape[0]), known)
                else _RENDERED.get(int(truth.kind[0]), "")
            )
        hands += [HandSource(path, number, kind) for number in range(len(picture.hands)) if kind]
    return hands


class HandPool:
    """Draws hands of the kinds in `mix`, in those shares as far as there are any."""

    def __init__(self, hands: Sequence[HandSource], mix: dict[str, float]) -> None:
        groups = {kind: group for kind in mix if (group := [hand for hand in hands if hand.kind == kind])}
        weights = {kind: source_weights([hand.path for hand in group]) for kind, group in groups.items()}
        self._hands = [hand for group in groups.values() for hand in group]
        self._steps = np.cumsum(np.concatenate([mix[kind] * each / each.sum() for kind, each in weights.items()]))

    def draw(self, rng: Generator) -> HandSource:
        return self._hands[int(np.searchsorted(self._steps, rng.uniform(0, self._steps[-1])))]


@dataclass(frozen=True)
class HeldLabel:
    joints: Floats  # (21, 3) in the picture's camera, by the hand stage, with the errors that serving's have
    left: bool
    held: float  # the chance that it holds anything
    mask: Pixels | None  # (S, S) of a photographed hand's thing, from 0 to 255, in a crop through `view`
    view: View | None


def _teacher_crop(hand: HandSource, rng: Generator | None = None, backgrounds: Pool | None = None) -> HandCrop:
    picture, aim, left = hand.load()
    crop = HandCrop(picture, aim.jittered(rng, 0.08, 0.25) if rng else aim, SHAPE_MARGIN, left, TEACHER_SIZE)
    if rng and backgrounds and hand.kind not in ("reach", "holding") and rng.random() < 0.4:
        crop.show_through(rng, crop.mask(picture.parts >= ARM), backgrounds)
    if rng:
        crop.photograph(rng)
    return crop


def train_held_teacher(
    backbone: Backbone, hands: Sequence[HandSource], backgrounds: Pool, samples: int, minutes: float, folder: Path
) -> HeldTeacherHead:
    """`folder` keeps the frozen features of `samples` crops, and the head's checkpoint."""
    pool = HandPool(hands, TEACHER_MIX)

    def make(rng: Generator, count: int) -> Samples:
        drawn = [pool.draw(rng) for _ in range(count)]
        crops = [_teacher_crop(hand, rng, backgrounds) for hand in drawn]
        masks = [crop.mask(crop.source.parts == HELD).astype(np.float32) for crop in crops]
        shrunk = [cv2.resize(mask, (MASK_SIZE, MASK_SIZE), interpolation=cv2.INTER_AREA) for mask in masks]
        return {
            "tokens": backbone(as_images([crop.pixels for crop in crops])).half(),
            "mask": torch.tensor(np.stack(shrunk)).half(),
            "truth": torch.tensor([[HOLDS[hand.kind], hand.kind == "grasp"] for hand in drawn]),
        }

    def losses(rng: Generator) -> Terms:
        batch = cache.draw(rng, TEACHER_BATCH)
        (held, mask), (holds, masked) = head(batch["tokens"]), batch["truth"].T
        entropy = binary_cross_entropy_with_logits(mask, batch["mask"], reduction="none").mean((1, 2))
        return {
            "mask": masked_mean(8 * entropy + dice_loss(mask.sigmoid(), batch["mask"]), masked > 0),
            "held": 0.5 * smoothed_binary_entropy(held, holds).mean(),
        }

    cache = FeatureCache(folder / "features", make, samples)
    head = HeldTeacherHead(*cache.draw(np.random.default_rng(), 1)["tokens"].shape[1:3])
    rates = dict.fromkeys(head.parameters(), 1.0)
    fit(head, losses, TEACHER_BATCH, rates, Schedule(minutes=minutes), folder / "head.safetensors")
    return head


@torch.no_grad()
def _rough_joints(network: CompactNetwork, hand: HandSource, rng: Generator) -> tuple[Floats, bool]:
    """And whether it is a left hand. Without a labelled side, the hand stage chooses one as in serving."""
    picture, aim, left = hand.load()
    aim, sides = (
        aim.jittered(rng, 0.08 * bool(picture.truth), 0.15),
        [left] if picture.hands[hand.number].posed else [False, True],
    )
    crops = [HandCrop(picture, aim, HAND_MARGIN, side, HAND_SIZE) for side in sides]
    images, tans = as_images([crop.pixels for crop in crops]), torch.tensor([crop.view.tan for crop in crops])
    with mixed_precision(images.device):
        rough = network.hand(images, tans.float())[0]
    scores = HandConfig.side_logit_weight * rough.right - HandConfig.side_error_weight * rough.joint_error.mean(1)
    best = int(scores.argmax())
    return (network.grasp.regressor @ rough.vertices[best].float()).numpy() @ crops[best].view.rotation, sides[best]


@torch.no_grad()
def label_held(
    hands: Sequence[HandSource], network: CompactNetwork, backbone: Backbone, head: HeldTeacherHead, folder: Path
) -> None:
    """Write a file for each of `hands` that `folder` lacks."""
    folder.mkdir(parents=True, exist_ok=True)
    network, rng = with_folded_norms(network), np.random.default_rng(0)
    missing = iter(tqdm([hand for hand in hands if not (folder / hand.key).exists()], "held things", mininterval=10))
    while batch := list(islice(missing, BATCH)):
        crops = {hand: _teacher_crop(hand) for hand in batch if hand.kind in ("holding", "other")}
        taught: dict[HandSource, tuple[Tensor, Tensor]] = {}
        if crops:
            outputs = head(backbone(as_images([crop.pixels for crop in crops.values()])).float())
            taught = dict(zip(crops, zip(*outputs, strict=True), strict=True))
        for hand in batch:
            joints, left = _rough_joints(network, hand, rng)
            arrays = {"joints": joints, "left": np.array([left])}
            if hand in taught:
                (held, mask), view = taught[hand], crops[hand].view
                arrays |= {"held": held[None].sigmoid().numpy(), "mask": (255 * mask.sigmoid()).byte().numpy()}
                arrays |= {"rotation": view.rotation, "tan": np.array([view.tan])}
            save_file(arrays, folder / f"{hand.key}.partial")
            (folder / f"{hand.key}.partial").replace(folder / hand.key)


def read_held(hand: HandSource, folder: Path) -> HeldLabel:
    arrays = load_file(folder / hand.key)
    held = HOLDS[hand.kind] if hand.kind in HOLDS else float(arrays["held"][0])
    view = View(arrays["rotation"], float(arrays["tan"][0])) if "mask" in arrays else None
    return HeldLabel(arrays["joints"], bool(arrays["left"][0]), held, arrays.get("mask"), view)
