"""Train the two networks that give hand maps, on collages: the teacher's head, and the served detector."""

from pathlib import Path

import cv2
import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from handhold.arrays import Floats
from handhold.geometry.vectors import lengths
from handhold.modeling.checkpoint import Progress
from handhold.modeling.compact.config import DETECTOR_SIZE, DETECTOR_STRIDE, HAND_MAP_CHANNELS, TYPICAL_RADIUS
from handhold.modeling.compact.detector import HandDetector
from handhold.modeling.teacher import MAP_STRIDE, MASK_CELLS, PATCH, Backbone, TeacherHead
from handhold.training.everyday.collages import Collages
from handhold.training.everyday.labels import ARM, DOUBTFUL, FIRST_HAND, HELD, LabelledPicture, as_images
from handhold.training.features import FeatureCache
from handhold.training.loop import Schedule, fit

FULL_WEIGHT_CELLS = 12  # a hand on more cells shares this weight among them, so small hands count as much as large
LEAST_COVERED = 0.1  # of a cell; a hand that covers less of it gets no vote there
MOST_DOUBTFUL = 0.2  # of a cell; with more, its score is not taught
SPREAD = 0.6  # radii from a hand's centre over which the score falls: the cells near it vote best
TEACHER_SIZE = 16 * PATCH
BATCH = 24
DETECTOR_SIZES = (160, 160, DETECTOR_SIZE)  # of the collages: smaller ones show as many hands for less work
FROZEN_STAGES = 2  # they hold most of the work, and what the trunk knows of real pixels
TRUNK_RATE, HEAD_RATE = 0.08, 0.7  # shares of the learning rate; a higher one makes the trunk forget real people


def coverage(mask: np.typing.NDArray[np.bool_], cells: tuple[int, int]) -> Floats:
    """The share of each of `cells` (across, down) that `mask` covers."""
    return np.asarray(cv2.resize(mask.astype(np.float32), cells, interpolation=cv2.INTER_AREA), np.float32)


def map_targets(picture: LabelledPicture, stride: int) -> Floats:
    """(8, H, W): hand maps with a chance for the logit, then each cell's weights for its score and for its vote."""
    across, down = (picture.size // stride).astype(int).tolist()
    places = np.stack(np.meshgrid(np.arange(across), np.arange(down)), 2) * stride + (stride - 1) / 2
    targets, most = np.zeros((down, across, HAND_MAP_CHANNELS + 2), np.float32), np.full((down, across), LEAST_COVERED)
    targets[..., -2] = coverage(picture.parts == DOUBTFUL, (across, down)) < MOST_DOUBTFUL
    for number, hand in enumerate(picture.hands):
        covered = coverage(picture.parts == FIRST_HAND + number, (across, down))
        if (own := covered > most).any():
            most, offsets = np.maximum(most, covered), (hand.circle.centre - places[own]) / hand.circle.radius
            score = np.minimum(1, 1.5 * covered[own]) * np.exp(-0.5 * (lengths(offsets) / SPREAD) ** 2) + 1e-6
            score /= score.max()
            weight = min(1, FULL_WEIGHT_CELLS / own.sum())
            rest = [np.log(hand.circle.radius / TYPICAL_RADIUS), *hand.direction, weight**0.5]
            votes = (score + 0.3) / (score + 0.3).sum()
            targets[own] = np.column_stack([score, offsets, np.tile(rest, (len(score), 1)), votes])
    return targets.transpose(2, 0, 1)


def map_losses(maps: Tensor, targets: Tensor) -> dict[str, Tensor]:
    """Of hand maps (B, 6, H, W). The score takes the quality focal loss (Li et al. 2020)."""
    score_weight, vote_weight = targets[:, -2], targets[:, -1]
    entropy = binary_cross_entropy_with_logits(maps[:, 0], targets[:, 0], reduction="none")
    focal = entropy * (maps[:, 0].sigmoid() - targets[:, 0]).square()
    errors = ((maps[:, 1:] - targets[:, 1:-2]).abs() * vote_weight[:, None]).sum((0, 2, 3)) / (vote_weight.sum() + 1)
    return {
        "score": (focal * score_weight).sum() / len(maps),
        "centre": errors[:2].sum(),
        "radius": errors[2],
        "direction": 0.6 * errors[3:].sum(),
    }


def _masks(picture: LabelledPicture) -> Tensor:
    """The teacher's three masks, and then where they are known."""
    cells = (TEACHER_SIZE // PATCH * MASK_CELLS,) * 2
    masks = (picture.parts == ARM, picture.parts == HELD, picture.parts >= FIRST_HAND, picture.parts != DOUBTFUL)
    return torch.tensor(np.stack([coverage(mask, cells) for mask in masks]))


def train_teacher(backbone: Backbone, collages: Collages, samples: int, minutes: float, path: Path) -> TeacherHead:
    """The head is saved as `path`. The features of `samples` collages lie beside it, and earlier runs' are reused."""

    def make(rng: np.random.Generator, count: int) -> dict[str, Tensor]:
        pictures = [collages.scene(rng, TEACHER_SIZE) for _ in range(count)]
        return {
            "tokens": backbone(as_images([picture.pixels for picture in pictures])).half(),
            "maps": torch.tensor(np.stack([map_targets(picture, MAP_STRIDE) for picture in pictures])),
            "masks": torch.stack([_masks(picture) for picture in pictures]).half(),
        }

    def losses(rng: np.random.Generator) -> dict[str, Tensor]:
        batch = cache.draw(rng, BATCH)
        maps, masks = head(batch["tokens"])
        mask_loss = binary_cross_entropy_with_logits(masks, batch["masks"][:, :3], batch["masks"][:, 3:])
        return map_losses(maps, batch["maps"]) | {"masks": 12 * mask_loss}

    cache = FeatureCache(path.with_name("features"), make, samples)
    head = TeacherHead(cache.draw(np.random.default_rng(), 1)["tokens"].shape[1])
    fit(head, losses, BATCH, dict.fromkeys(head.parameters(), 1.0), Schedule(minutes=minutes), path)
    return head


def _detector_rates(detector: HandDetector) -> dict[nn.Parameter, float]:
    """The trunk's depthwise kernels stay: their gradients would double a step's time on a CPU.

    Its norms were folded into its weights, so each layer has its own scale, and learns in proportion to it.
    """
    rates = {weights: HEAD_RATE for name, weights in detector.named_parameters() if not name.startswith("trunk.")}
    for part in (*detector.trunk.stages[FROZEN_STAGES:], detector.trunk.middle, detector.trunk.fine):
        for layer in part.modules():
            if isinstance(layer, nn.Conv2d) and layer.groups == 1:
                scale = float(layer.weight.detach().flatten(1).norm(dim=1).mean())
                rates |= {weights: TRUNK_RATE * (scale if weights.ndim > 1 else 1) for weights in layer.parameters()}
    return rates


def train_detector(detector: HandDetector, collages: Collages, minutes: float, path: Path) -> Progress:
    device = next(detector.parameters()).device

    def losses(rng: np.random.Generator) -> dict[str, Tensor]:
        size = int(rng.choice(DETECTOR_SIZES))
        pictures = [collages.scene(rng, size) for _ in range(BATCH)]
        targets = torch.tensor(np.stack([map_targets(picture, DETECTOR_STRIDE) for picture in pictures]))
        return map_losses(detector(as_images([picture.pixels for picture in pictures]).to(device)), targets.to(device))

    detector.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    return fit(detector, losses, BATCH, _detector_rates(detector), Schedule(minutes=minutes), path)
