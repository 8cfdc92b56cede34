"""Photographs as scenes on the training device: one around each labelled hand, and others around what is no hand."""

from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from handhold.arrays import Floats, Pixels
from handhold.errors import InputError
from handhold.pipeline.crops import Circle, Picture
from handhold.synthetic.scenes import parts
from handhold.synthetic.scenes.layout import EMPTY, PHOTO, TAUGHT, THINGS, UNPOSED
from handhold.synthetic.scenes.render import Scenes
from handhold.training.augmentation import log_uniform
from handhold.training.compact.batches import draw
from handhold.training.everyday.collages import source_weights
from handhold.training.everyday.labels import ARM, BACKGROUND, FIRST_HAND, HELD, NO_JOINTS, HandLabel, LabelledPicture

SIZE, MARGIN = 320, 2.3  # of a scene: pixels, and radii each way
TYPICAL_RADIUS = 0.085  # metres; sets the distance of a hand to which no teacher has given one
FINGER_WIDTH = 0.18  # radii
RANDOM_PLACES = 2  # that are tried in each photograph, beside the detector's mistakes
MISTAKE_WEIGHT = 4.0  # of a mistake that the detector is sure of, beside 1 for a random place
ANY_TAN = (0.04, 0.8)  # of a scene without a hand, so that its field of view does not give it away
Mistakes = Callable[[LabelledPicture], list[tuple[float, HandLabel]]]  # the detector's chances, and the places


@dataclass(frozen=True)
class PhotoScenes:
    """Two fields of their scenes differ from a render's. `visible` is how much detail the photograph had, up to 1. The
    second channel of `labels` is the outline of a held thing, from 0 to 255, if a teacher has drawn it.
    """

    scenes: Scenes
    weights: Tensor  # (N,) how often each is drawn
    held: Tensor  # (N,) the chance that its hand holds anything, or NaN

    def draw(self, count: int) -> tuple[Scenes, Tensor]:
        rows = draw(self.weights, count)
        return self.scenes[rows], self.held[rows]


class _Cut(NamedTuple):
    image: Pixels
    labels: Pixels  # (2, S, S)
    tan: float
    points: Floats  # (799, 3) the joints and then the vertices, which only a teacher knows
    detail: float  # the picture's pixels for each of the scene's, up to 1


def _stand_in_joints(hand: HandLabel) -> Floats:
    """Pixels (21, 2) that have the circle and the direction of a hand without joints."""
    along = np.array([-1.0, *[0.0] * 19, 1.0])[:, None] * hand.direction / (np.hypot(*hand.direction) + 1e-9)
    return np.asarray(hand.circle.centre + hand.circle.radius * along)


def _cut(picture: LabelledPicture, hand: HandLabel, number: int | None) -> _Cut:
    """The scene around `hand`, which is the picture's `number`-th, if it is one."""
    camera = Picture(picture.pixels, picture.intrinsics)
    view = camera.view_of(hand.circle, MARGIN)
    meanings = np.full(256, parts.ARM, np.uint8)  # other hands too, and what may be one
    meanings[[BACKGROUND, HELD]] = parts.NOTHING, parts.FIRST_THING
    if number is not None:
        meanings[FIRST_HAND + number] = parts.HAND
    labels = meanings[picture.parts]
    if hand.posed:  # a mask may miss a finger, which a new background would then cut off
        width = max(1, round(FINGER_WIDTH * hand.circle.radius))
        labels[(cv2.polylines(0 * labels, hand.bones, False, (1,), width) > 0) & (labels == parts.NOTHING)] = parts.HAND
    masks = np.take(255 * np.eye(4, dtype=np.uint8), labels, 0)
    shown = Picture(masks, picture.intrinsics).crop(view, SIZE).argmax(2).astype(np.uint8)
    outline, detail = 0 * shown, min(1, 2 * MARGIN * hand.circle.radius / SIZE)
    if (teaching := picture.teaching) and number is not None:
        points = teaching.points[number] @ view.rotation.T
        outline = Picture((teaching.outlines >> number & 1) * np.uint8(255), picture.intrinsics).crop(view, SIZE)
    else:
        places = hand.joints if hand.posed else _stand_in_joints(hand)
        rays = np.column_stack([places, np.ones(21)]) @ np.linalg.inv(camera.matrix).T @ view.rotation.T
        points = np.pad(rays / rays[:, 2:] * TYPICAL_RADIUS * MARGIN / view.tan, ((0, 778), (0, 0)), "edge")
    return _Cut(camera.crop(view, SIZE), np.stack([shown, outline]), view.tan, points, detail)


def _as_scenes(cuts: Sequence[_Cut], kinds: Sequence[int], left: Sequence[bool], device: torch.device) -> Scenes:
    image, labels, tan, points, detail = (
        torch.from_numpy(np.stack(column)).to(device) for column in zip(*cuts, strict=True)
    )
    count = len(tan)
    return Scenes(
        image.permute(0, 3, 1, 2).contiguous(),
        labels,
        detail.float()[:, None].repeat(1, 2),
        tan.float(),
        torch.tensor(kinds, device=device),
        torch.tensor(left, device=device),
        points[:, 21:].float(),
        points[:, :21].float(),
        torch.zeros(count, THINGS, dtype=torch.long, device=device),
        torch.eye(3, device=device).repeat(count, THINGS, 1, 1),
        torch.ones(count, THINGS, 3, device=device),
    )


def hand_scenes(
    root: Path, paths: Sequence[Path], holding: Collection[str], empty: Collection[str], device: torch.device
) -> PhotoScenes:
    """`holding` and `empty` name folders below `root` in which every hand holds something, or none does."""

    def hands_in(path: Path) -> list[tuple[Path, _Cut, int, bool, float]]:
        picture, folders, rows = LabelledPicture.load(path), set(path.relative_to(root).parts), []
        for number, hand in enumerate(picture.hands):
            kind, held = (TAUGHT, picture.teaching.held[number]) if picture.teaching else (PHOTO, np.nan)
            held = 1.0 if folders & set(holding) else 0.0 if folders & set(empty) else float(held)
            rows.append((path, _cut(picture, hand, number), kind if hand.posed else UNPOSED, hand.right == 0, held))
        return rows

    with ThreadPoolExecutor() as pool:
        found = [row for rows in pool.map(hands_in, paths) for row in rows]
    if not found:
        raise InputError("no_images", "Both the photographs to train on and the held-out ones must show some hands.")
    sources, cuts, kinds, left, held = zip(*found, strict=True)
    weights = torch.tensor(source_weights(sources), dtype=torch.float32, device=device)
    return PhotoScenes(_as_scenes(cuts, kinds, left, device), weights, torch.tensor(held).to(weights))


def _random_place(rng: Generator, picture: LabelledPicture) -> HandLabel:
    """On an arm, if one shows, or else anywhere."""
    circle = Circle(picture.size * rng.uniform(0.15, 0.85, 2), float(picture.size.max()) * log_uniform(rng, 0.1, 0.35))
    if picture.hands and len(arm := np.argwhere(picture.parts == ARM).astype(float)):
        circle = Circle(arm[rng.integers(len(arm)), ::-1], picture.hands[0].circle.radius * rng.uniform(0.4, 0.9))
    return HandLabel(circle, rng.standard_normal(2), NO_JOINTS, np.nan)


def hand_free_scenes(paths: Sequence[Path], mistakes: Mistakes, device: torch.device) -> PhotoScenes:
    """Around the detector's mistakes in `paths`, and around random places that show no hand."""

    def places_in(path: Path, weight: float, rng: Generator) -> list[tuple[float, _Cut]]:
        picture = LabelledPicture.load(path)
        places = [(0.0, _random_place(rng, picture)) for _ in range(1 if picture.hands else RANDOM_PLACES)]
        rows = []
        for chance, place in [*mistakes(picture), *places]:
            if picture.is_free(place.circle):
                cut = _cut(picture, place, None)
                nearer, often = log_uniform(rng, *ANY_TAN) / cut.tan, (1 + MISTAKE_WEIGHT * chance) * cut.detail**0.5
                rows.append(
                    (weight * often, cut._replace(tan=cut.tan * nearer, points=cut.points / np.array([1, 1, nearer])))
                )
        return rows

    with ThreadPoolExecutor() as pool:
        found = pool.map(places_in, paths, source_weights(paths), np.random.default_rng(0).spawn(len(paths)))
        weights, cuts = zip(*(row for rows in found for row in rows), strict=True)
    scenes = _as_scenes(cuts, [EMPTY] * len(cuts), [False] * len(cuts), device)
    return PhotoScenes(scenes, torch.tensor(weights, dtype=torch.float32, device=device), 0 * scenes.tan)
