"""The paper's estimate, with its crop and its lixel space.

Its network must be given the side, the object, the crop and the wrist's depth.
A box is (2, 2): the left and top edges, then the right and bottom ones.
"""

from dataclasses import replace

import numpy as np

from handhold.arrays import Floats
from handhold.bundle.manifest import Bundle
from handhold.geometry.transforms import MIRROR, mirrored_pose
from handhold.modeling.paper.config import ASPECT, DEPTH_REACH, LIXELS, SIZE
from handhold.pipeline.batching import Steps, ask, together
from handhold.pipeline.compact import CompactEstimator
from handhold.pipeline.config import load_config
from handhold.pipeline.crops import Picture, box_around
from handhold.pipeline.estimates import Estimate, HandEstimate, Hints, ObjectEstimate
from handhold.pipeline.hand import joint_confidence
from handhold.results import Side

LEAST_SIDE = 120 / 615  # at unit depth: 64 pixels of a squeezed frame of either data set


def whole_box(picture: Picture) -> Floats:
    """In undistorted pixels, like every box here."""
    return picture.undistorted(np.array([[-0.5, -0.5], picture.size - 0.5]))


def squared(box: Floats, picture: Picture, least: float = LEAST_SIDE) -> Floats:
    """The box that the squeeze makes a square: it starts at `box`'s top left, holds it, and is moved into the frame."""
    pixels = picture.matrix.diagonal()[:2] / (ASPECT, 1)  # across a square of unit height at unit depth
    extent = max(least, *(box[1] - box[0]) / pixels) * pixels
    first, last = whole_box(picture)
    corner = np.minimum(np.maximum(box[0], first), last - extent)
    return np.stack([corner, corner + extent])


def crop_matrix(box: Floats, picture: Picture, mirrored: bool) -> Floats:
    """The intrinsics (3, 3) of the crop that shows `box`. A `mirrored` one sees the camera's frame with x negated."""
    scale = SIZE / (box[1] - box[0])
    (fx, fy), (cx, cy) = scale * picture.matrix.diagonal()[:2], scale * (picture.matrix[:2, 2] - box[0]) - 0.5
    return np.array([[fx, 0, SIZE - 1 - cx if mirrored else cx], [0, fy, cy], [0, 0, 1]])


def from_lixels(lixels: Floats, matrix: Floats, wrist_depth: float) -> Floats:
    """Metres (N, 3) in the frame of the crop's camera."""
    depth = np.maximum(wrist_depth + (lixels[:, 2:] / (LIXELS / 2) - 1) * DEPTH_REACH, 1e-3)
    rays = (lixels[:, :2] * (SIZE / LIXELS) - matrix[:2, 2]) / matrix.diagonal()[:2]
    return np.hstack([rays * depth, depth])


def to_lixels(points: Floats, matrix: Floats, wrist_depth: float) -> Floats:
    pixels = points / points[:, 2:] @ matrix[:2].T
    return np.hstack([pixels * (LIXELS / SIZE), ((points[:, 2:] - wrist_depth) / DEPTH_REACH + 1) * (LIXELS / 2)])


class PaperEstimator:
    """A guide, the compact model with its own templates, supplies whatever the hints leave out."""

    def __init__(self, bundle: Bundle, guide: Bundle) -> None:
        templates, guide_templates = list(bundle.templates.values()), list(guide.templates.values())
        self._regressor, self._templates = bundle.hand.regressor, templates
        self._guide = CompactEstimator.from_bundle(guide)
        self._hand_config = load_config(bundle).hand
        self._numbers = {template.name: number for number, template in enumerate(templates)}
        self._to_guide = {self._numbers[t.name]: n for n, t in enumerate(guide_templates) if t.name in self._numbers}

    def estimate(self, picture: Picture, hints: Hints) -> Steps[list[Estimate]]:
        if not hints.known_objects:  # the paper's network has templates only
            return (yield from self._guide.estimate(picture, hints))
        number, whole = hints.object_number, squared(whole_box(picture), picture, least=0)
        if hints.side and hints.wrist_depth and hints.boxed and (number is not None or hints.no_object):
            return [(yield from self._run(picture, whole, hints.side, number, hints.wrist_depth))]

        guide_number = None if number is None else self._to_guide.get(number)
        guide_hints = replace(hints, object_number=guide_number, unnamed_objects=False)
        main, *others = yield from self._guide.estimate(picture, guide_hints)
        if main.hand is None and number is not None and number not in self._to_guide:
            # Only our network knows the object, and it needs some wrist.
            guessed, *_ = yield from self._guide.estimate(picture, replace(guide_hints, side="right"))
            return [replace((yield from self._guided(picture, guessed, hints)), hand=None)]
        tasks = [self._guided(picture, main, hints), *(self._guided(picture, seen, Hints()) for seen in others)]
        estimates: list[Estimate] = yield from together(*tasks)
        firsts = {found.object.id: found.object for found in reversed(estimates) if found.object}
        return [replace(found, object=found.object and firsts[found.object.id]) for found in estimates]

    def _guided(self, picture: Picture, seen: Estimate, hints: Hints) -> Steps[Estimate]:
        number, whole = hints.object_number, squared(whole_box(picture), picture, least=0)
        if number is None and seen.object:
            number = self._numbers.get(seen.object.template.name)
        hand, held = seen.hand, None
        if number is not None and seen.object and self._templates[number].name == seen.object.template.name:
            held = replace(seen.object, template=self._templates[number])
        if hand is None:
            return Estimate(None, held)

        points = hand.vertices
        if seen.object:
            template = seen.object.template
            points = np.vstack([points, template.vertices @ seen.object.rotation.T + seen.object.translation])
        places = picture.undistorted(picture.project(points))
        box = whole if hints.boxed else squared(box_around(places).clip(*whole_box(picture)), picture)
        found = yield from self._run(picture, box, hand.side, number, hints.wrist_depth or float(hand.joints[0, 2]))
        return Estimate(
            replace(found.hand, confidence=hand.confidence) if found.hand else None,
            replace(found.object, confidence=held.confidence, id=held.id) if found.object and held else found.object,
        )

    def _run(self, picture: Picture, box: Floats, side: Side, number: int | None, depth: float) -> Steps[Estimate]:
        """Without an object there is nothing to attend to, so the hand stays rough."""
        turn, matrix = MIRROR if side == "left" else np.eye(3), crop_matrix(box, picture, side == "left")
        found = yield from ask(
            "paper", {"image": picture.through(matrix, turn, SIZE), "number": np.array(number or 0, np.int64)}
        )
        lixels = found["rough_hand"].astype(float) + (0 if number is None else found["offsets"])
        vertices, joints = (from_lixels(points, matrix, depth) for points in (lixels, self._regressor @ lixels))
        lixel_size = np.r_[SIZE * depth / matrix.diagonal()[:2], 2 * DEPTH_REACH] / LIXELS
        spread = np.abs(self._regressor) @ np.linalg.norm(found["spread"] * lixel_size, axis=1)
        hand = HandEstimate(side, 1.0, vertices @ turn, joints @ turn, joint_confidence(spread, self._hand_config))
        if number is None:
            return Estimate(hand, None)
        pose = found["rotation"].astype(float), found["translation"] + joints[0] * depth / joints[0, 2]
        if side == "left":
            pose = mirrored_pose(self._templates[number], *pose)
        return Estimate(hand, ObjectEstimate(self._templates[number], 1.0, *pose))
