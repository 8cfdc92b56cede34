"""Label photographs with the teacher and MediaPipe's landmark network, keeping what they agree on.

The teacher proposes hands. One gets joints and a side if MediaPipe finds it too, and alike in a crop and its mirror
image. MediaPipe misses most grasps, so a hand that the teacher alone is sure of is kept without joints. Whatever else
looks like a hand to the teacher is marked as doubtful, and teaches nothing.
"""

import hashlib
from collections.abc import Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from pathlib import Path

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageOps
from scipy.special import expit
from tqdm import tqdm

from handhold.arrays import Floats, Pixels
from handhold.errors import InputError
from handhold.geometry.skeleton import PARENTS
from handhold.geometry.vectors import lengths
from handhold.images import load_image
from handhold.modeling.compact.config import VERIFIER_MARGIN, VERIFIER_SIZE
from handhold.modeling.compact.verifier import HandVerifier
from handhold.modeling.teacher import MAP_STRIDE, PATCH, Backbone, TeacherHead
from handhold.pipeline.crops import Circle
from handhold.pipeline.detection import Candidate, gather, read_votes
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
    similarity,
)
from handhold.training.features import frozen

LONGEST = 768  # pixels; a larger photograph is shrunk to this

# The teacher's search
SEARCH_SIDES = (16 * PATCH, 32 * PATCH, 50 * PATCH)  # pixels; all but the first only if that shows no large hand
MOST_ENLARGED = 1.55  # a factor; enlarging a photograph further shows no more hands
LARGE = 0.17  # a hand's radius over the photograph's longer side; a smaller hand is refined on its own crop
CROP_SIZE, CROP_MARGIN = 12 * PATCH, 2.0  # of that crop: pixels, and radii each way
MOST_REFINED = 0.8  # `Circle.distance`; a hand that is further from its proposal is another
PROPOSED = 0.25  # the teacher's chance at which MediaPipe is asked
KEPT, SEARCH_SLACK = (
    0.5,
    0.1,
)  # its chance for a label without MediaPipe, and how much lower the coarser search's may be
MOST_HANDS = 10
LEAST_RADIUS = 7.0  # pixels; a smaller hand is a blur
DUPLICATE = 0.5  # radii between two labels of one hand

# Agreement with MediaPipe
PRESENT = 0.7  # its chance of a hand; under half of this, asking again does not help
MOST_MOVED = 0.6  # `Circle.distance` between its hand and the teacher's
SIDE_GAP = 0.5  # how far the two mirror images' chances of a right hand must add up from 1, which is a tie
JOINT_GAP = 0.14  # radii between the two mirror images' joints, on average

# Masks
MASKED = 0.5  # the teacher's chance that a pixel shows an arm, a held thing or a hand
LIMB = 0.4  # its chance of an arm or a hand, near joints that already say that one is there
DOUBTED = 0.3  # its chance of a hand, above which a pixel is not taught as background
HAND_REACH = 1.15  # radii from the centre of a hand without joints to its outline
FINGER, WRIST = 0.3, 0.15  # radii: how far a hand reaches from its bones, and past its wrist joint
FOREARM = (4.0, 0.9)  # radii: an arm's length and half width


@dataclass(frozen=True)
class _Proposal:
    hand: HandLabel
    chance: float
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
    cv2.polylines(near, _bones(hand), False, (1,), max(1, round(2 * FINGER * radius)))
    along, across = ((places - hand.joints[0]) @ [[-x, y], [-y, -x]] / radius).transpose(2, 0, 1)
    own, limb = (near > 0) & (along < WRIST), arm + skin > LIMB
    return [limb & ~own & (along > 0) & (along < FOREARM[0]) & (abs(across) < FOREARM[1]), held, limb & own]


def _bones(hand: HandLabel) -> list[NDArray[np.int32]]:
    return list(np.stack([hand.joints, hand.joints[list(PARENTS)]], 1).round().astype(np.int32))


class Labeller:
    """A `cautious` one keeps only the hands that MediaPipe finds too."""

    def __init__(self, backbone: Backbone, head: TeacherHead, verifier: HandVerifier, cautious: bool) -> None:
        self._backbone, self._head, self._cautious = backbone, head, cautious
        self._verifier = deepcopy(verifier)
        self._verifier.encoder = frozen(verifier.encoder)

    @torch.no_grad()
    def _teacher(self, images: list[Pixels]) -> tuple[Floats, Floats]:
        """Hand maps (B, 6, h, w), and the masks' chances (B, h', w', 3)."""
        maps, masks = self._head(self._backbone(as_images(images)).float())
        return maps.numpy(), masks.sigmoid().permute(0, 2, 3, 1).numpy()

    def _propose(self, picture: LabelledPicture) -> tuple[list[Candidate], Floats]:
        """Candidates, and each pixel's chances (H, W, 3) of showing an arm, a held thing and a hand."""
        votes: list[Floats] = []
        chances, longer = [], float(picture.size.max())
        for side in SEARCH_SIDES[: 2 if self._cautious else None]:
            if (scale := side / longer) > MOST_ENLARGED and votes:
                break
            pixels = picture.scaled_pixels(scale, PATCH)
            (maps,), (masks,) = self._teacher([pixels])
            votes.append(read_votes(maps, MAP_STRIDE, PROPOSED, CORNER, 1 / scale))
            covered = cv2.resize(masks, (int(pixels.shape[1] / scale) + 1, int(len(pixels) / scale) + 1))
            chances.append(covered[: len(picture.parts), : picture.parts.shape[1]])
            candidates = gather(np.vstack(votes), MOST_HANDS)
            if candidates and candidates[0].circle.radius > LARGE * longer:
                break
        return [c for c in candidates if c.circle.radius > LEAST_RADIUS], np.mean(chances[-2:], 0)

    def _refine(self, picture: LabelledPicture, circle: Circle) -> _Proposal | None:
        """The teacher's answer on a crop and its mirror image, unless it finds no hand near `circle`."""
        middle, scale = np.full(2, (CROP_SIZE - 1) / 2), CROP_SIZE / 2 / CROP_MARGIN / circle.radius
        matrices = [similarity(circle.centre, middle, scale, 0, mirrored) for mirrored in (False, True)]
        maps, masks = self._teacher([picture.warped_pixels(matrix, CROP_SIZE, CROP_SIZE) for matrix in matrices])
        mean = (maps[0] + maps[1, :, :, ::-1] * np.array([1, -1, 1, 1, -1, 1])[:, None, None]) / 2
        reach = CROP_MARGIN * circle.radius
        found = gather(read_votes(mean, MAP_STRIDE, PROPOSED, circle.centre - reach, 1 / scale), MOST_HANDS)
        best = min(found, key=lambda candidate: candidate.circle.distance(circle), default=None)
        if best is None or best.circle.distance(circle) > MOST_REFINED:
            return None
        chances = cv2.resize((masks[0] + masks[1, :, ::-1]) / 2, (CROP_SIZE, CROP_SIZE))
        placed = cv2.warpAffine(chances, cv2.invertAffineTransform(matrices[0]), picture.parts.shape[::-1])
        hand = HandLabel(best.circle, best.direction, NO_JOINTS, np.nan)
        return _Proposal(hand, float(expit(best.score)), np.asarray(placed, np.float32))

    def _mediapipe(
        self, picture: LabelledPicture, hand: HandLabel, views: list[tuple[float, bool]]
    ) -> list[tuple[float, HandLabel]]:
        """Its chance and its hand for each view: a further turn, and whether it is mirrored."""
        matrices = [hand.upright(VERIFIER_SIZE, VERIFIER_MARGIN, *view) for view in views]
        crops = as_images([picture.warped_pixels(matrix, VERIFIER_SIZE, VERIFIER_SIZE) for matrix in matrices])
        joints, present, right = (output.numpy() for output in self._verifier.landmarks(crops))
        hands = map(HandLabel.of_joints, (joints + 1) * VERIFIER_SIZE / 2 - 0.5, right)
        inverses = (np.asarray(cv2.invertAffineTransform(matrix), float) for matrix in matrices)
        return [(chance, found.moved(back)) for chance, found, back in zip(present, hands, inverses, strict=True)]

    def _posed(self, picture: LabelledPicture, hand: HandLabel) -> HandLabel | None:
        """The hand with MediaPipe's joints and side, if it agrees with the teacher and with itself."""
        chance, found = self._mediapipe(picture, hand, [(0, False)])[0]
        if chance < PRESENT:
            turned = self._mediapipe(picture, hand, [(quarter * np.pi / 2, quarter == 2) for quarter in (1, 2, 3)])
            chance, found = max([(chance, found), *turned], key=lambda result: result[0])
        for _ in range(2):
            (first, one), (second, other) = self._mediapipe(picture, found, [(0.1, False), (0.1, True)])
            found = HandLabel.of_joints((one.joints + other.joints) / 2, float(one.right + other.right > 1))
            if max(first, second) < PRESENT / 2 or not found.circle.distance(hand.circle) < MOST_MOVED:
                return None
            alike = lengths(one.joints - other.joints).mean() < JOINT_GAP * found.circle.radius
            if alike and min(first, second) > PRESENT and abs(one.right + other.right - 1) > SIDE_GAP:
                return found
        return None

    def _hands(self, picture: LabelledPicture, candidates: list[Candidate], masks: Floats) -> list[_Proposal]:
        """Those with joints first. A hand's centre lies in no earlier one's circle, unless both have joints."""
        found: list[_Proposal] = []
        for candidate in candidates:
            hand = HandLabel(candidate.circle, candidate.direction, NO_JOINTS, np.nan)
            if any(hand.circle.distance(proposal.hand.circle) < DUPLICATE for proposal in found):
                continue
            proposal: _Proposal | None = _Proposal(hand, float(expit(candidate.score)), masks)
            if not self._cautious and candidate.circle.radius < LARGE * picture.size.max():
                proposal = self._refine(picture, candidate.circle)
            if proposal and (posed := self._posed(picture, proposal.hand)):
                found.append(replace(proposal, hand=posed))
            elif proposal and not self._cautious and min(proposal.chance, expit(candidate.score) + SEARCH_SLACK) > KEPT:
                found.append(proposal)
        kept: list[_Proposal] = []
        for proposal in sorted(found, key=lambda proposal: not proposal.hand.posed):
            apart = [
                lengths(proposal.hand.circle.centre - k.hand.circle.centre)
                / max(proposal.hand.circle.radius, k.hand.circle.radius)
                for k in kept
            ]
            if min(apart, default=np.inf) > (DUPLICATE if proposal.hand.posed else 1):
                kept.append(proposal)
        return kept

    def __call__(self, pixels: Pixels) -> LabelledPicture:
        picture = _bare(pixels)
        candidates, masks = self._propose(picture)
        hands = self._hands(picture, candidates, masks)
        doubtful = (masks[..., 2] > DOUBTED) * np.uint8(DOUBTFUL)
        for candidate in candidates:
            cv2.circle(
                doubtful,
                candidate.circle.centre.astype(int).tolist(),
                int(candidate.circle.radius / 4),
                (DOUBTFUL,),
                -1,
            )
        parts = np.asarray(cv2.dilate(doubtful, np.ones((5, 5), np.uint8)), np.uint8)
        regions = [_regions(proposal) for proposal in hands]
        for arm, held, _ in regions:
            parts[arm], parts[held] = ARM, HELD
        for number, (*_, hand) in reversed(list(enumerate(regions))):
            parts[hand] = FIRST_HAND + number
        return LabelledPicture(pixels, parts, [proposal.hand for proposal in hands])


def unlabelled(folders: Sequence[Path], output: Path, most: int | None = None) -> Iterator[tuple[Pixels, Path]]:
    """Each photograph below `folders` that `output` lacks, and the path that its labels belong in.

    Of each source, only `most` evenly spaced files are taken.
    """
    files = []
    for folder in folders:
        for source in [folder, *sorted(path for path in folder.rglob("*") if path.is_dir())]:
            paths = sorted(path for path in source.iterdir() if path.is_file())
            files += [(folder, path) for path in paths[:: 1 + (len(paths) - 1) // most if most and paths else 1]]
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
            cv2.polylines(pixels, _bones(hand), False, (0, 255, 255) if hand.right else (255, 0, 255), width)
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
