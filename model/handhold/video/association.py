"""Decide which hand or object in one frame is which in the next, and keep a small note of each sighting."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import linear_sum_assignment

from handhold.arrays import Floats
from handhold.geometry.skeleton import PARENTS
from handhold.pipeline.crops import box_around
from handhold.results import Prediction, Side

LONGEST_GAP = 0.3  # seconds for which something that is not seen is waited for
# Distances are in widths of the thing in the image.
REACH = 1.0  # between two sightings of one thing, on top of what it can move
TOP_SPEED = 15.0  # a second
OTHER_LABEL = 0.5  # what another side or name counts as
STALENESS = 1.0  # what each second without a sighting counts as
SPEED_MEMORY = 0.1  # seconds over which velocity is averaged

SIDES: tuple[Side, ...] = ("right", "left")
NO_TRAIL = -1

_COMMON = [
    ("frame", "i4"),
    ("place", "i4"),  # in the frame's `interactions`
    ("trail", "i4"),  # shared by the sightings of one thing
    ("label", "i4"),  # in SIDES, or in the objects' names
    ("confidence", "f4"),
]
# `box` is x0, y0, x1, y1 around the joints, `size` is `bone_length`, and `held` is the trail of the hand's object.
HAND_SIGHTING = np.dtype([*_COMMON, ("box", "f4", 4), ("size", "f8"), ("held", "i4")])
OBJECT_SIGHTING = np.dtype([*_COMMON, ("rotation", "f4", (3, 3))])
Sightings: TypeAlias = NDArray[Any]  # of one of these two types, in the order of their frames


def bone_length(joints: Floats) -> Floats:
    """The summed length (...) of the bones between `joints` (..., 21, 3): a size that does not depend on the pose."""
    return np.asarray(np.linalg.norm(joints - joints[..., list(PARENTS), :], axis=-1).sum(axis=-1))


def associate(answers: Iterable[Prediction], times: Floats, names: Sequence[str]) -> tuple[Sightings, Sightings]:
    """All sightings of hands, and of objects. An object that two hands share in a frame is one sighting."""
    hand_rows, object_rows = bytearray(), bytearray()
    hand_trails, object_trails = _Trails(), _Trails()
    for frame, (answer, time) in enumerate(zip(answers, times, strict=True)):
        parts = list(enumerate(answer.interactions))
        objects = {
            part.object.id: (place, part.object) for place, part in reversed(parts) if part.object and part.object.name
        }
        seen = [(box_around(answer.camera.project(held.vertices)), str(held.name)) for _, held in objects.values()]
        trail_of = dict(zip(objects, object_trails.extend(seen, time), strict=True))
        for place, held in objects.values():
            row = frame, place, trail_of[held.id], names.index(held.name), held.confidence, held.rotation
            object_rows += np.array(row, OBJECT_SIGHTING).tobytes()

        hands = [(place, part.hand, part.object) for place, part in parts if part.hand]
        trails = hand_trails.extend([(hand.joints_2d, hand.side) for _, hand, _ in hands], time)
        for trail, (place, hand, holds) in zip(trails, hands, strict=True):
            common = frame, place, trail, SIDES.index(hand.side), hand.confidence
            own = (
                box_around(hand.joints_2d).ravel(),
                bone_length(hand.joints),
                trail_of[holds.id] if holds else NO_TRAIL,
            )
            hand_rows += np.array((*common, *own), HAND_SIGHTING).tobytes()
    return np.frombuffer(hand_rows, HAND_SIGHTING), np.frombuffer(object_rows, OBJECT_SIGHTING)


@dataclass
class _Tip:
    """The latest sighting of a trail."""

    trail: int
    time: float
    points: Floats  # (N, 2), pixels
    label: str
    velocity: Floats  # (2,), pixels a second

    def cost(self, points: Floats, label: str, time: float, interval: float) -> float:
        """How unlike this trail's next sighting `points` are; infinite if they are out of its reach."""
        width = max(np.ptp(self.points, axis=0).max(), np.ptp(points, axis=0).max(), 1)
        expected = self.points + self.velocity * (time - self.time)
        moved, miss = (np.linalg.norm(points - start, axis=1).mean() / width for start in (self.points, expected))
        if not min(moved, miss) <= REACH + TOP_SPEED * interval:
            return np.inf
        return float(miss + OTHER_LABEL * (label != self.label) + STALENESS * (time - interval - self.time))

    def move(self, points: Floats, label: str, time: float) -> None:
        velocity = (points - self.points).mean(axis=0) / (time - self.time)
        self.velocity = velocity + (self.velocity - velocity) * np.exp((self.time - time) / SPEED_MEMORY)
        self.time, self.points, self.label = time, points, label


class _Trails:
    """Matches each frame's sightings to the open trails at the least total cost (Hungarian)."""

    def __init__(self) -> None:
        self._tips: list[_Tip] = []
        self._count = 0
        self._last_time = -np.inf

    def extend(self, seen: Sequence[tuple[Floats, str]], time: float) -> list[int]:
        """The trail of each of the next frame's sightings, which are pixels (N, 2) and a label."""
        tips = [tip for tip in self._tips if self._last_time - tip.time <= LONGEST_GAP]
        costs: Floats = np.array([tip.cost(*one, time, time - self._last_time) for one in seen for tip in tips])
        costs = costs.reshape(len(seen), len(tips))
        # Just above any real cost, so that no good match is given up for two that are barely possible.
        unmatched = costs[np.isfinite(costs)].max(initial=0) + REACH
        pairs = zip(*linear_sum_assignment(np.minimum(costs, unmatched)), strict=True)
        matches = {row: tips[column] for row, column in pairs if np.isfinite(costs[row, column])}
        for row, (points, label) in enumerate(seen):
            if row in matches:
                matches[row].move(points, label, time)
            else:
                matches[row] = _Tip(self._count, time, points, label, np.zeros(2))
                tips.append(matches[row])
                self._count += 1
        self._tips, self._last_time = tips, time
        return [matches[row].trail for row in range(len(seen))]
