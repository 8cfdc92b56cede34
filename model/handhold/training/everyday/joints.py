"""Train the joint head on the verifier's frozen features. Renders teach three axes, and photographs two."""

from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np
import torch
from numpy.random import Generator

from handhold.geometry.skeleton import PARENTS
from handhold.modeling.checkpoint import Progress
from handhold.modeling.compact.config import VERIFIER_MARGIN, VERIFIER_SIZE
from handhold.modeling.compact.verifier import HandVerifier
from handhold.training.augmentation import log_uniform
from handhold.training.everyday.collages import Pool
from handhold.training.everyday.hand_crops import Aim, HandCrop, Mask
from handhold.training.everyday.labels import ARM, RENDERS, LabelledPicture, as_images
from handhold.training.features import FeatureCache, Samples, frozen
from handhold.training.loop import Schedule, fit
from handhold.training.losses import Terms, error_likelihood, length, masked_mean, smoothed_binary_entropy

BATCH = 64
PHOTOGRAPH_SHARE = 0.3  # of the crops
# Of the losses of a photograph's joints, which are MediaPipe's. It puts the wrist and the knuckles elsewhere than MANO.
PHOTOGRAPH_WEIGHTS = torch.tensor([0.0, *[0.0, 0.7, 0.7, 0.7] * 5])
NEW_BACKGROUND_SHARE, CUT_OFF_SHARE = 0.35, 0.12
HIDDEN_SHARE = 0.6  # of the photographs. MediaPipe labels hands in plain view, so hide parts of them afterwards


def _blot(rng: Generator) -> Mask:
    """An ellipse or a rectangle (S, S) about as large as a held thing, mostly over the fingers."""
    mask, centre = np.zeros((VERIFIER_SIZE, VERIFIER_SIZE), np.uint8), VERIFIER_SIZE * rng.normal([0.5, 0.62], 0.16)
    sides = VERIFIER_SIZE * log_uniform(rng, 0.05, 0.4), VERIFIER_SIZE * log_uniform(rng, 0.18, 0.75)
    box = (centre.tolist(), sides, rng.uniform(0, 180))
    if rng.random() < 0.4:
        cv2.ellipse(mask, box, (1,), cv2.FILLED)
    else:
        cv2.fillConvexPoly(mask, cv2.boxPoints(box).astype(np.int32), (1,))
    return mask > 0


def _example(rng: Generator, picture: LabelledPicture, backgrounds: Pool) -> tuple[HandCrop, dict[str, object]]:
    """A crop as poorly placed as serving's; its joints in crop coordinates; and what it is."""
    posed = [hand for hand in picture.hands if hand.posed]
    hand, mirrored = posed[rng.integers(len(posed))], rng.random() < 0.5
    aim = Aim.at(hand, picture).jittered(rng, rng.uniform(0.03, 0.15), rng.choice([0.15, 0.15, 0.3, 0.6]))
    crop = HandCrop(picture, aim, VERIFIER_MARGIN, mirrored, VERIFIER_SIZE)
    if rng.random() < NEW_BACKGROUND_SHARE:
        crop.show_through(rng, crop.mask(picture.parts >= ARM), backgrounds)
    if not picture.truth and rng.random() < HIDDEN_SHARE:
        crop.show_through(rng, ~_blot(rng), backgrounds)
    if rng.random() < CUT_OFF_SHARE:
        crop.cut_off(rng, 1, (0.1, 0.5))
    crop.photograph(rng)
    rays = np.column_stack([hand.joints, np.ones(21)]) @ np.linalg.inv(crop.camera.matrix).T
    joints = picture.truth.joints if picture.truth else rays
    points = crop.view.to_crop(joints, crop.view.depth_of(joints))
    return crop, {"points": points, "right": (hand.right > 0.5) != mirrored, "rendered": bool(picture.truth)}


def train_joint_head(
    verifier: HandVerifier, paths: Sequence[Path], backgrounds: Pool, samples: int, schedule: Schedule, folder: Path
) -> Progress:
    """`folder` keeps the frozen features of `samples` crops of the hands in `paths`, and the head's checkpoint."""
    head, encoder = verifier.joint_head, frozen(verifier.encoder)
    posed = [path for path in paths if any(hand.posed for hand in LabelledPicture.load(path).hands)]
    renders = Pool([path for path in posed if path.parent.name == RENDERS])
    photographs = Pool([path for path in posed if path.parent.name != RENDERS])

    @torch.no_grad()
    def make(rng: Generator, count: int) -> Samples:
        pools = [photographs if photographs and rng.random() < PHOTOGRAPH_SHARE else renders for _ in range(count)]
        crops, truths = zip(*(_example(rng, pool.draw(rng), backgrounds) for pool in pools), strict=True)
        (*_, middle, coarse), pooled = encoder(as_images([crop.pixels for crop in crops]).to(encoder.mean))
        features = {"middle": middle.half(), "coarse": coarse.half(), "pooled": pooled.half()}
        return features | {name: torch.tensor(np.array([one[name] for one in truths])).float() for name in truths[0]}

    def losses(rng: Generator) -> Terms:
        batch = {name: values.to(encoder.mean.device) for name, values in cache.draw(rng, BATCH).items()}
        with torch.autocast(encoder.mean.device.type, enabled=False):
            landmarks = verifier.head.landmarks(batch["pooled"])[:, 2:].unflatten(1, (21, 2)).detach()
        found = head(batch["middle"], batch["coarse"], batch["pooled"], landmarks)
        rows, sides, rendered = torch.arange(BATCH), batch["right"].long(), batch["rendered"] > 0
        misses, errors = found.points[rows, sides] - batch["points"], found.point_errors[rows, sides]
        across, along = length(misses[..., :2]), misses[..., 2] - misses[..., 2].mean(1, keepdim=True)
        projection = 10 * across + 0.2 * error_likelihood(across, errors[..., 0])
        depth = (10 * along.abs() + 0.2 * error_likelihood(along, errors[..., 1])).mean(1)
        return {
            "projection": (projection * torch.where(rendered[:, None], 1, PHOTOGRAPH_WEIGHTS.to(across))).mean(),
            "depth": masked_mean(depth, rendered),
            "bones": 4 * masked_mean((misses - misses[:, PARENTS]).abs().sum(2).mean(1), rendered),
            "side": 0.5 * smoothed_binary_entropy(found.points_right, batch["right"]).mean(),
        }

    cache = FeatureCache(folder / "features", make, samples)
    return fit(head, losses, BATCH, dict.fromkeys(head.parameters(), 1.0), schedule, folder / "head.safetensors")
