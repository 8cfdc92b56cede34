"""Read the locator's maps: which known object a hand handles, and where. It also sees the likeliest hand."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np
from scipy.special import expit

from handhold.arrays import Floats
from handhold.backends.protocol import Arrays
from handhold.geometry.vectors import lengths, softmax
from handhold.modeling.compact.config import LOCATOR_SIZE
from handhold.pipeline.batching import Steps, ask
from handhold.pipeline.crops import Circle, Picture
from handhold.pipeline.detection import Candidate, unseen

_LINE = (np.arange(LOCATOR_SIZE // 8) + 0.5) * 16 / LOCATOR_SIZE - 1
_CELLS = np.stack(np.meshgrid(_LINE, _LINE)).reshape(2, -1)
APART = 0.8  # an object is half as likely the handled one when it is this far from the hand, in their summed radii
SURE_HAND = 3.0  # a logit
OUT_OF_REACH = 2.0  # and at this, it is another hand's or nobody's
AROUND = 1.9  # the window of a second search, in radii of the hand
SMALL = 0.62  # a subject that fills less of the window than this is located again, in a window of its own


class Located(NamedTuple):
    maps: Arrays  # the locator's outputs
    window: Circle  # that it saw


@dataclass(frozen=True)
class Sighting:
    """The likeliest object, even when none is there."""

    names: Floats  # (objects + 1,) log chances; the last is "none"
    object: Circle


@dataclass(frozen=True)
class LocatedHand:
    """The likeliest hand, even when none is there. The locator knows hands that an object mostly hides."""

    score: float  # a logit
    right: float  # a logit
    sure_grasp: bool  # of a known object, which is what the locator has learnt best
    circle: Circle
    direction: Floats  # (2,) from the wrist to the knuckles

    @property
    def candidate(self) -> Candidate:
        return unseen(self.circle, self.direction)


def _vote(scores: Floats, circles: Floats, window: Circle) -> tuple[Circle, Floats]:
    """The circle that the cells around the best one agree on, and each cell's share (cells,) in it."""
    votes = circles[:3].reshape(3, -1).astype(float)
    votes[:2] += _CELLS
    best = votes[:, (cv2.blur(scores, (3, 3)) * scores).argmax()]
    for _ in range(2):
        spread = ((votes[:2] - best[:2, None]) ** 2).sum(0) / (0.6 * np.exp(best[2]) + 0.03) ** 2
        shares = softmax(2 * np.log(scores.ravel() + 1e-12) - spread)
        best = votes @ shares
    return Circle(window.centre + window.radius * best[:2], window.radius * float(np.exp(best[2]))), shares


def locate(picture: Picture, window: Circle) -> Steps[Located]:
    return Located((yield from ask("locate", {"image": picture.square(window, LOCATOR_SIZE)})), window)


def read_hand(located: Located) -> LocatedHand:
    maps, window = located
    circle, shares = _vote(expit(maps["hand_cells"][0]), maps["hand_circles"], window)
    right, direction = maps["hand_cells"][1].ravel() @ shares, maps["hand_circles"][3:].reshape(2, -1) @ shares
    sure_grasp = bool(maps["hand_present"] > SURE_HAND and softmax(maps["handled_name"])[-1] < 0.5)
    return LocatedHand(float(maps["hand_present"]), float(right), sure_grasp, circle, direction)


def read_object(located: Located, hand: Circle | None, told: int | None, passed: Circle | None = None) -> Sighting:
    """`told` is the number of the object that the user names. `passed` is around one that is not the handled one."""
    maps, window = located
    cell_names, scores = softmax(maps["name_cells"]), expit(maps["handled_cells"][0])
    if told is not None and told < len(cell_names) - 1:
        scores = (scores + 0.05) * (cell_names[told] + 0.01)
    else:
        scores = scores * (1.3 - cell_names[-1])
    centres = window.centre + window.radius * (_CELLS + maps["object_circles"][:2].reshape(2, -1)).T
    if hand:
        radii = window.radius * np.exp(maps["object_circles"][2].ravel())
        apart = lengths(centres - hand.centre) / (hand.radius + radii)
        scores = scores / (1 + (apart / APART) ** 4).reshape(scores.shape)
    if passed:
        same = lengths(centres - passed.centre) < 0.5 * passed.radius
        scores = np.where(same.reshape(scores.shape), 0, scores)
    held, shares = _vote(scores, maps["object_circles"], window)
    local_names = np.log(cell_names.reshape(len(cell_names), -1) @ shares + 1e-4)
    return Sighting(np.log(softmax(local_names if passed else (maps["handled_name"] + local_names) / 2)), held)


def close_in(
    picture: Picture, located: Located, hand_in: Callable[[Located], Circle | None], told: int | None, strangers: bool
) -> Steps[Located]:
    """Locate again in smaller windows, until one is filled by the hand that `hand_in` gives and by its object.

    With `strangers`, the bundle has added objects, which the locator sees only as handled things.
    """
    for _ in range(2):
        window, hand = located.window, hand_in(located)
        sighting = read_object(located, hand, told)
        seen = told is not None or strangers or sighting.names[-1] < np.log(0.7)
        if hand and lengths(sighting.object.centre - hand.centre) > OUT_OF_REACH * (
            hand.radius + sighting.object.radius
        ):
            seen = told is not None
        if not (circles := [circle for circle in (hand, sighting.object if seen else None) if circle]):
            break
        corners = np.array([circle.centre + sign * circle.radius for circle in circles for sign in (-1, 1)])
        half = np.ptp(corners, axis=0).max() / 2 * (1 if seen else 1.5)
        if half > SMALL * window.radius or window.radius < 64:
            break
        located = yield from locate(picture, Circle(Circle.around(corners).centre, max(1.3 * half, 48)))
    return located


def locate_again(picture: Picture, hand: Circle, passed: Circle) -> Steps[Sighting]:
    """Look close around `hand` for another object than the one in `passed`."""
    window = Circle(hand.centre, AROUND * hand.radius)
    return read_object((yield from locate(picture, window)), hand, None, passed)
