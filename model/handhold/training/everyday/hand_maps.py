"""What hand maps should say of a labelled picture, and the loss that the teacher and the detector share."""

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from handhold.arrays import Floats, Pixels
from handhold.geometry.vectors import lengths
from handhold.modeling.compact.config import HAND_MAP_CHANNELS, TYPICAL_RADIUS
from handhold.training.everyday.labels import DOUBTFUL, FIRST_HAND, LabelledPicture

FULL_WEIGHT_CELLS = 12  # a hand on more cells shares this weight among them, so small hands count as much as large
SPREAD = 0.6  # radii from a hand's centre over which the score falls: the cells near it vote best


def as_images(pixels: list[Pixels]) -> Tensor:
    """RGB (B, 3, H, W) from 0 to 1, channels last."""
    return torch.from_numpy(np.stack(pixels)).permute(0, 3, 1, 2) / 255


def coverage(mask: np.typing.NDArray[np.bool_], cells: tuple[int, int]) -> Floats:
    """The share of each of `cells` (across, down) that `mask` covers."""
    return np.asarray(cv2.resize(mask.astype(np.float32), cells, interpolation=cv2.INTER_AREA), np.float32)


def map_targets(picture: LabelledPicture, stride: int) -> Floats:
    """(8, H, W): hand maps with a chance for the logit, then each cell's weights for its score and for its vote."""
    across, down = (picture.size // stride).astype(int).tolist()
    places = np.stack(np.meshgrid(np.arange(across), np.arange(down)), 2) * stride + (stride - 1) / 2
    targets, most = np.zeros((down, across, HAND_MAP_CHANNELS + 2), np.float32), np.full((down, across), 0.1)
    targets[..., -2] = coverage(picture.parts == DOUBTFUL, (across, down)) < 0.2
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
