"""Train the two networks that give hand maps, on collages: the compact model's detector and the large one's."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import cv2
import numpy as np
import torch
from scipy.special import expit
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits
from torch.utils.data import DataLoader, IterableDataset

from handhold.arrays import Floats
from handhold.geometry.vectors import lengths
from handhold.modeling.checkpoint import Progress
from handhold.modeling.compact.config import DETECTOR_SIZE, DETECTOR_STRIDE, HAND_MAP_CHANNELS, TYPICAL_RADIUS
from handhold.modeling.compact.detector import HandDetector
from handhold.modeling.large.config import CELLS, INPUT_SIZE, MAP_STRIDE, MASK_CELLS
from handhold.modeling.large.heads import LargeDetector
from handhold.pipeline.config import DetectionConfig
from handhold.pipeline.detection import gather, read_votes
from handhold.training.everyday.collages import CLOSE_UP, Collages
from handhold.training.everyday.labels import (
    ARM,
    CORNER,
    DOUBTFUL,
    FIRST_HAND,
    HELD,
    NO_JOINTS,
    HandLabel,
    LabelledPicture,
    as_images,
)
from handhold.training.everyday.photo_scenes import Mistakes
from handhold.training.features import Tokenizer
from handhold.training.loop import Schedule, fit
from handhold.training.optimizer import batch_size

FULL_WEIGHT_CELLS = 12  # a hand on more cells shares this weight among them, so small hands count as much as large
LEAST_COVERED = 0.1  # of a cell; a hand that covers less of it gets no vote there
MOST_DOUBTFUL = 0.2  # of a cell; with more, its score is not taught
SPREAD = 0.6  # radii from a hand's centre over which the score falls: the cells near it vote best
SPARED_CORES = 4  # that make no collages
MINED, MOST_MINED = 0.22, 5  # the detector's least chance for a mistake to learn from; mistakes in a picture
COARSEST_STRIDE = 32  # pixels; the detector's input must be a multiple of it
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


def _masks(picture: LabelledPicture) -> Floats:
    """The large detector's three masks, and then where they are known."""
    masks = (picture.parts == ARM, picture.parts == HELD, picture.parts >= FIRST_HAND, picture.parts != DOUBTFUL)
    return np.stack([coverage(mask, (CELLS * MASK_CELLS,) * 2) for mask in masks], dtype=np.float16)


class _Batches(IterableDataset[list[Floats]]):
    """Pixels (B, S, S, 3) of collages of one of `sides`, their `map_targets`, and their `_masks`."""

    def __init__(self, collages: Collages, sides: Sequence[int], stride: int, device: torch.device) -> None:
        self._collages, self._sides, self._stride = collages, sides, stride
        self.size, self._device = batch_size(device, 24, 96), device

    def __iter__(self) -> Iterator[list[Floats]]:
        rng = np.random.default_rng(torch.initial_seed())  # each worker has its own
        while True:
            side = int(rng.choice(self._sides))
            pictures = [self._collages.scene(rng, side) for _ in range(self.size)]
            rows = [(picture.pixels, map_targets(picture, self._stride), _masks(picture)) for picture in pictures]
            yield [np.stack(column) for column in zip(*rows, strict=True)]

    def on_device(self) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """With images (B, 3, S, S) from 0 to 1. Beside a GPU, most of the cores make them."""
        workers = max(1, cv2.getNumberOfCPUs() - SPARED_CORES) if self._device.type == "cuda" else 0
        # As arrays they come through a pipe. Tensors would need more shared memory than a container has.
        for arrays in DataLoader(self, None, num_workers=workers, collate_fn=list, worker_init_fn=_use_one_thread):
            pixels, maps, masks = (torch.from_numpy(array).to(self._device) for array in arrays)
            yield pixels.permute(0, 3, 1, 2) / 255, maps, masks.float()


def _use_one_thread(_: int) -> None:
    cv2.setNumThreads(0)


def train_large_detector(
    head: LargeDetector, backbone: Tokenizer, collages: Collages, minutes: float, path: Path
) -> Progress:
    source = _Batches(collages, [INPUT_SIZE], MAP_STRIDE, next(head.parameters()).device)
    batches = source.on_device()

    def losses(_: np.random.Generator) -> dict[str, Tensor]:
        images, targets, true_masks = next(batches)
        maps, masks = head(backbone(images))
        mask_loss = binary_cross_entropy_with_logits(masks, true_masks[:, :3], true_masks[:, 3:])
        return map_losses(maps, targets) | {"masks": 12 * mask_loss}

    return fit(head, losses, source.size, dict.fromkeys(head.parameters(), 1.0), Schedule(minutes=minutes), path)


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
    source = _Batches(collages, DETECTOR_SIZES, DETECTOR_STRIDE, next(detector.parameters()).device)
    batches = source.on_device()

    def losses(_: np.random.Generator) -> dict[str, Tensor]:
        images, targets, _masks = next(batches)
        return map_losses(detector(images), targets)

    detector.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    return fit(detector, losses, source.size, _detector_rates(detector), Schedule(minutes=minutes), path)


def mistakes_of(detector: HandDetector) -> Mistakes:
    """What it takes for hands, at the two scales at which a picture is served. Some of it may be hands."""
    device = next(detector.parameters()).device

    @torch.no_grad()
    def mistakes(picture: LabelledPicture) -> list[tuple[float, HandLabel]]:
        if picture.hands and picture.hands[0].circle.radius > CLOSE_UP * picture.size.max():
            return []
        votes = []
        for scale in np.array([1, 1 / DetectionConfig.tile_side]) * DETECTOR_SIZE / picture.size.max():
            maps = detector(as_images([picture.scaled_pixels(scale, COARSEST_STRIDE)]).to(device))[0].cpu().numpy()
            votes.append(read_votes(maps, DETECTOR_STRIDE, MINED, CORNER, 1 / scale))
        found = gather(np.vstack(votes), MOST_MINED + len(picture.hands))
        return [(float(expit(c.score)), HandLabel(c.circle, c.direction, NO_JOINTS, np.nan)) for c in found]

    return mistakes
