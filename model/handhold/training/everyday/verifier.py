"""Train the verifier's head on crops of hands, and of what the detector mistakes for hands."""

import zlib
from pathlib import Path

import cv2
import numpy as np
import torch
from numpy.random import Generator
from safetensors.torch import load_file
from torch import Tensor
from tqdm import tqdm

from handhold.modeling import checkpoint
from handhold.modeling.checkpoint import Progress
from handhold.modeling.compact.config import VERIFIER_MARGIN, VERIFIER_SIZE
from handhold.modeling.compact.detector import HandDetector
from handhold.modeling.compact.verifier import HandVerifier
from handhold.pipeline.crops import Circle
from handhold.training.augmentation import degraded, log_uniform, recoloured
from handhold.training.everyday.collages import Collages
from handhold.training.everyday.detector import mistakes_of
from handhold.training.everyday.labels import ARM, NO_JOINTS, HandLabel, LabelledPicture, as_images
from handhold.training.features import FeatureCache, Samples, frozen
from handhold.training.loop import Schedule, fit
from handhold.training.losses import masked_mean, smoothed_binary_entropy

BATCH = 96
ABSENT = 0.42  # the share of crops that show no hand
MISTAKES = 0.72  # the share of those that show a mistake of the detector's


def mine(detector: HandDetector, paths: list[Path], folder: Path) -> Tensor:
    """The detector's mistakes (N, 7): the picture's place in `paths`, the chance, the circle and the direction."""
    cache = folder / f"mistakes-{zlib.crc32(str([path.name for path in paths]).encode()):08x}.safetensors"
    if not cache.exists():
        mistakes, pictures = mistakes_of(detector), map(LabelledPicture.load, tqdm(paths, "mistakes", mininterval=10))
        rows = [
            [number, chance, *wrong.circle.centre, wrong.circle.radius, *wrong.direction]
            for number, picture in enumerate(pictures)
            for chance, wrong in mistakes(picture)
            if picture.is_free(wrong.circle)
        ]
        checkpoint.save(cache, {"mistakes": torch.tensor(rows).view(-1, 7)}, Progress())
    return load_file(cache)["mistakes"]


class _Crops:
    def __init__(self, collages: Collages, paths: list[Path], mistakes: Tensor) -> None:
        self._collages, self._paths, self._mistakes = collages, paths, mistakes.double().numpy()
        self._steps = np.cumsum(self._mistakes[:, 1] ** 3 * self._mistakes[:, 4] ** 0.5)  # the sure and the large

    def _absent(self, rng: Generator) -> tuple[LabelledPicture, HandLabel] | None:
        """A mistake of the detector's, an arm, or any part of a picture."""
        if len(self._steps) and rng.random() < MISTAKES:
            row = self._mistakes[np.searchsorted(self._steps, rng.uniform(0, self._steps[-1]))]
            return LabelledPicture.load(self._paths[int(row[0])]), HandLabel(
                Circle(row[2:4], row[4]), row[5:], NO_JOINTS, np.nan
            )
        picture = self._collages.draw(rng, {"hand-free": 0.45, "people": 0.25, "renders": 0.15, "close-ups": 0.15})
        circle = Circle(
            picture.size * rng.uniform(0.1, 0.9, 2), float(picture.size.max()) * log_uniform(rng, 0.04, 0.4)
        )
        if picture.hands and len(arm := np.argwhere(picture.parts == ARM).astype(float)):
            circle = Circle(arm[rng.integers(len(arm)), ::-1], picture.hands[0].circle.radius * rng.uniform(0.5, 1))
        return (
            (picture, HandLabel(circle, rng.standard_normal(2), NO_JOINTS, np.nan)) if picture.is_free(circle) else None
        )

    def _present(self, rng: Generator) -> tuple[LabelledPicture, HandLabel] | None:
        if rng.random() < 0.3:
            picture = self._collages.scene(rng, VERIFIER_SIZE)
        else:
            picture = self._collages.draw(rng, {"renders": 0.42, "close-ups": 0.33, "people": 0.25})
        return (picture, picture.hands[rng.integers(len(picture.hands))]) if picture.hands else None

    def draw(self, rng: Generator) -> tuple[np.typing.NDArray[np.uint8], list[float]]:
        """A crop as poorly placed, and often as coarse, as serving's; and its presence, side and joints, or NaN."""
        present, found = rng.random() > ABSENT, None
        while found is None:
            found = self._present(rng) if present else self._absent(rng)
        (picture, hand), error = found, rng.uniform(0.3, 1.4)
        shift, growth = 0.14 * error * rng.standard_normal(2), 0.17 * error * rng.standard_normal()
        aim = HandLabel(
            Circle(hand.circle.centre + shift * hand.circle.radius, hand.circle.radius * np.exp(growth)),
            hand.direction,
            NO_JOINTS,
            np.nan,
        )
        side = min(2 * VERIFIER_MARGIN * hand.circle.radius, log_uniform(rng, 40, 400))
        side, turn = int(np.clip(side, 24, VERIFIER_SIZE)), rng.normal(0, rng.choice([0.2, 0.2, 0.4, 1.1]))
        matrix = aim.upright(side, VERIFIER_MARGIN, turn, rng.random() < 0.5)
        pixels, hand = recoloured(rng, picture.warped_pixels(matrix, side, side), 0.8), hand.moved(matrix)
        pixels = degraded(rng, pixels) if rng.random() < 0.6 else pixels
        truth = [present, hand.right, *((hand.joints.ravel() + 0.5) * 2 / side - 1)]
        return np.asarray(cv2.resize(pixels, (VERIFIER_SIZE, VERIFIER_SIZE)), np.uint8), truth


def train_verifier(
    verifier: HandVerifier, detector: HandDetector, collages: Collages, samples: int, minutes: float, folder: Path
) -> Progress:
    """`folder` keeps the detector's mistakes, the frozen features of `samples` crops, and the head's checkpoint."""
    head, device, encoder = verifier.head, next(verifier.parameters()).device, frozen(verifier.encoder)
    paths = [path for kind in ("hand-free", "people") if kind in collages.pools for path in collages.pools[kind].paths]
    folder.mkdir(parents=True, exist_ok=True)
    crops = _Crops(collages, paths, mine(detector, paths, folder))

    @torch.no_grad()
    def make(rng: Generator, count: int) -> Samples:
        pixels, truth = zip(*(crops.draw(rng) for _ in range(count)), strict=True)
        (*_, middle, coarse), pooled = encoder(as_images(list(pixels)).to(encoder.mean))
        features = {"middle": middle, "coarse": coarse, "pooled": pooled}
        return {name: values.half() for name, values in features.items()} | {"truth": torch.tensor(truth).float()}

    def losses(rng: Generator) -> dict[str, Tensor]:
        batch = {name: values.to(device) for name, values in cache.draw(rng, BATCH).items()}
        verdict, truth = head(batch["middle"], batch["coarse"], batch["pooled"]), batch["truth"].nan_to_num()
        posed = batch["truth"][:, 1].isfinite()
        logits = torch.stack([verdict.present, verdict.right], 1)
        entropy = smoothed_binary_entropy(logits, truth[:, :2])
        return {
            "present": entropy[:, 0].mean(),
            "side": 0.6 * masked_mean(entropy[:, 1], posed),
            "joints": 5 * masked_mean((verdict.joints.flatten(1) - truth[:, 2:]).abs().mean(1), posed),
        }

    cache = FeatureCache(folder / "features", make, samples)
    rates = {weights: 0.5 for name, weights in head.named_parameters() if not name.startswith("landmarks.")}
    return fit(head, losses, BATCH, rates, Schedule(minutes=minutes), folder / "head.safetensors")
