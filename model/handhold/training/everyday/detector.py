"""Train the hand detector on collages, starting from MediaPipe's palm detector."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from handhold.modeling.compact.config import DETECTOR_SIZE, DETECTOR_STRIDE
from handhold.modeling.compact.detector import HandDetector
from handhold.training.checkpoint import Progress
from handhold.training.everyday.collages import Collages
from handhold.training.everyday.hand_maps import as_images, map_losses, map_targets
from handhold.training.loop import Schedule, fit

BATCH = 24
SIZES = (160, 160, DETECTOR_SIZE)  # of the collages: smaller ones show as many hands for less work
FROZEN_STAGES = 2  # they hold most of the work, and what the trunk knows of real pixels
TRUNK_RATE, HEAD_RATE = 0.08, 0.7  # shares of the learning rate; a higher one makes the trunk forget real people


def _rates(detector: HandDetector) -> dict[nn.Parameter, float]:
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
        size = int(rng.choice(SIZES))
        pictures = [collages.scene(rng, size) for _ in range(BATCH)]
        targets = torch.tensor(np.stack([map_targets(picture, DETECTOR_STRIDE) for picture in pictures]))
        return map_losses(detector(as_images([picture.pixels for picture in pictures]).to(device)), targets.to(device))

    detector.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    return fit(detector, losses, BATCH, _rates(detector), Schedule(minutes=minutes), path)
