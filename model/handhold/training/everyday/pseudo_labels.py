"""Label the hands in photographs with the large model.

A hand that it is sure of gets a circle, masks and what it holds, and its mesh and side too if it is sure of those.
Whatever else it takes for a hand is marked as doubtful, and teaches nothing.
"""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps
from scipy.special import expit
from tqdm import tqdm

from handhold.arrays import Floats, Pixels
from handhold.backends import open_backend
from handhold.bundle.manifest import Bundle
from handhold.errors import InputError
from handhold.geometry.vectors import lengths
from handhold.images import load_image
from handhold.modeling.large.config import INPUT_SIZE
from handhold.pipeline.batching import Steps, run_together
from handhold.pipeline.compact import CompactEstimator
from handhold.pipeline.config import load_config
from handhold.pipeline.crops import Circle, Picture
from handhold.pipeline.estimates import Hints, ObjectEstimate
from handhold.pipeline.large import ask_large
from handhold.training.everyday.labels import (
    ARM,
    DOUBTFUL,
    FIRST_HAND,
    HELD,
    MIDDLE,
    NO_JOINTS,
    HandLabel,
    LabelledPicture,
    Teaching,
    similarity,
)

LONGEST = 768  # pixels; a larger photograph is shrunk to this

KEPT, DOUBTED = 0.6, 0.1  # the confidence from which a hand is labelled, and from which it is doubtful
MOST_HANDS = 8  # as many as a byte of `Teaching.outlines` has bits
POSED = 0.4  # the mean `joint_confidence` from which its joints are kept
CROP_MARGIN = 2.0  # radii each way, of the crop that gives a hand's masks

# Masks
MASKED = 0.5  # the chance that a pixel shows an arm, a held thing or a hand
LIMB = 0.4  # of an arm or a hand, near joints that already say that one is there
HAND_REACH = 1.15  # radii from the centre of a hand without joints to its outline
FINGER, WRIST = 0.3, 0.15  # radii: how far a hand reaches from its bones, and past its wrist joint
FOREARM = (4.0, 0.9)  # radii: an arm's length and half width


@dataclass(frozen=True)
class _Proposal:
    hand: HandLabel
    masks: Floats  # (H, W, 3) the chances of arm, held thing and hand, over the photograph


def _bare(pixels: Pixels) -> LabelledPicture:
    return LabelledPicture(pixels, np.zeros(pixels.shape[:2], np.uint8), [])


def _regions(proposal: _Proposal) -> list[NDArray[np.bool_]]:
    """The pixels (H, W) of its arm, its held thing and itself. Joints, if it has any, say where the arm begins."""
    hand, (arm, held, skin) = proposal.hand, proposal.masks.transpose(2, 0, 1)
    places, radius = np.indices(skin.shape, np.float32)[::-1].transpose(1, 2, 0), hand.circle.radius
    radii = lengths(places - hand.circle.centre) / radius
    held = (held > MASKED) & (radii < CROP_MARGIN)
    if not hand.posed:
        return [(arm > MASKED) & (radii < CROP_MARGIN), held, (skin > MASKED) & (radii < HAND_REACH)]
    near, (x, y) = np.zeros(skin.shape, np.uint8), hand.direction / lengths(hand.direction)
    cv2.polylines(near, hand.bones, False, (1,), max(1, round(2 * FINGER * radius)))
    along, across = ((places - hand.joints[0]) @ [[-x, y], [-y, -x]] / radius).transpose(2, 0, 1)
    own, limb = (near > 0) & (along < WRIST), arm + skin > LIMB
    return [limb & ~own & (along > 0) & (along < FOREARM[0]) & (abs(across) < FOREARM[1]), held, limb & own]


def _outline(picture: Picture, thing: ObjectEstimate) -> Pixels:
    """1 where the thing's surface would show if nothing hid it, and 0 elsewhere."""
    mask = np.zeros(picture.size[::-1], np.uint8)
    places = picture.project(thing.template.vertices @ thing.rotation.T + thing.translation).round().astype(np.int32)
    for corners in places[thing.template.faces]:
        cv2.fillConvexPoly(mask, corners, (1,))
    return mask


class Labeller:
    def __init__(self, large: Bundle) -> None:
        config, self._backend = load_config(large), open_backend(large, "auto", "auto")
        permissive = replace(config.calibration, hand=replace(config.calibration.hand, threshold=DOUBTED))
        templates = list(large.templates.values())
        self._estimator = CompactEstimator(large.hand, templates, replace(config, calibration=permissive))

    def _masks(self, picture: Picture, circle: Circle) -> Steps[Floats]:
        """The chances (H, W, 3) of arm, held thing and hand around `circle`, and 0 elsewhere."""
        window = Circle(circle.centre, CROP_MARGIN * circle.radius)
        chances = expit((yield from ask_large("large_detect", picture.square(window, INPUT_SIZE)))["masks"])
        side = chances.shape[1]
        matrix = similarity(np.full(2, (side - 1) / 2), window.centre, 2 * window.radius / side)
        return np.asarray(cv2.warpAffine(chances.transpose(1, 2, 0), matrix, picture.size.tolist()), np.float32)

    def _label(self, pixels: Pixels) -> Steps[LabelledPicture]:
        picture, points, held = Picture(pixels, _bare(pixels).intrinsics), [], []
        kept: list[_Proposal] = []
        estimates = yield from self._estimator.estimate(picture, Hints(known_objects=False, max_hands=MOST_HANDS))
        parts, outlines = np.zeros((2, *pixels.shape[:2]), np.uint8)
        for found, thing in [(estimate.hand, estimate.object) for estimate in estimates if estimate.hand]:
            hand = HandLabel.of_joints(picture.project(found.joints), float(found.side == "right"))
            centre, radius = hand.circle.centre.astype(int).tolist(), int(MIDDLE * hand.circle.radius)
            cv2.circle(parts, centre, radius, (DOUBTFUL,), cv2.FILLED)
            if found.confidence < KEPT:
                continue
            if thing:
                outlines |= _outline(picture, thing) << len(kept)
            hand = hand if found.joint_confidence.mean() > POSED else replace(hand, joints=NO_JOINTS, right=np.nan)
            kept.append(_Proposal(hand, (yield from self._masks(picture, hand.circle))))
            points.append(np.vstack([found.joints, found.vertices]))
            held.append(thing.confidence if thing else 0.0)
        regions = [_regions(proposal) for proposal in kept]
        for arm, in_hand, _ in regions:
            parts[arm], parts[in_hand] = ARM, HELD
        for number, (*_, skin) in reversed(list(enumerate(regions))):
            parts[skin] = FIRST_HAND + number
        teaching = Teaching(np.reshape(points, (-1, 21 + 778, 3)).astype(np.float32), np.array(held), outlines)
        return LabelledPicture(pixels, parts, [proposal.hand for proposal in kept], teaching=teaching)

    def __call__(self, pixels: Pixels) -> LabelledPicture:
        return run_together(self._backend, [self._label(pixels)])[0]


def unlabelled(folders: Sequence[Path], output: Path) -> Iterator[tuple[Pixels, Path]]:
    """Each photograph below `folders` that `output` lacks, and the path that its labels belong in."""
    files = [(folder, path) for folder in folders for path in sorted(folder.rglob("*")) if path.is_file()]
    for folder, path in tqdm(files, "photographs", mininterval=10):
        source = output / folder.resolve().name / path.parent.relative_to(folder)
        with path.open("rb") as file:
            target = source / f"{hashlib.file_digest(file, 'sha256').hexdigest()[:16]}.safetensors"
        if not target.exists():
            try:
                image = Image.fromarray(load_image(path))
            except InputError as error:
                tqdm.write(f"Skipped {path}: {error.code}")
                continue
            image.thumbnail((LONGEST, LONGEST))
            yield np.array(image), target


def cache_hand_free(folders: Sequence[Path], output: Path) -> None:
    for pixels, target in unlabelled(folders, output):
        _bare(pixels).save(target)


def draw_labels(picture: LabelledPicture) -> Image.Image:
    """Hands tinted green, held things red, arms blue and doubtful parts yellow; joints, or else a circle."""
    tints = np.array([(0, 0, 0), (255, 255, 0), (0, 0, 255), (255, 0, 0), (0, 255, 0)], np.uint8)
    tinted = cv2.addWeighted(picture.pixels, 0.72, tints[picture.parts.clip(max=FIRST_HAND)], 0.28, 0)
    pixels, width = np.where(picture.parts[..., None] > 0, tinted, picture.pixels), 1 + int(picture.size.max() // 300)
    for hand in picture.hands:
        if hand.posed:
            cv2.polylines(pixels, hand.bones, False, (0, 255, 255) if hand.right else (255, 0, 255), width)
        else:
            centre, tip = (hand.circle.centre + np.outer([0, hand.circle.radius], hand.direction)).astype(int).tolist()
            cv2.circle(pixels, centre, round(hand.circle.radius), (255, 255, 255), width)
            cv2.line(pixels, centre, tip, (255, 255, 255), width)
    return Image.fromarray(pixels)


def save_sheet(pictures: Sequence[LabelledPicture], path: Path, columns: int = 8, side: int = 240) -> None:
    sheet = Image.new("RGB", (columns * side, -(-len(pictures) // columns) * side))
    for number, picture in enumerate(pictures):
        sheet.paste(
            ImageOps.pad(draw_labels(picture), (side, side)), (number % columns * side, number // columns * side)
        )
    sheet.save(path)
