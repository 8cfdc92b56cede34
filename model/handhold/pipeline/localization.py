"""Read the locator's maps."""

from dataclasses import dataclass

import cv2
import numpy as np
from scipy.special import expit

from handhold.arrays import Floats
from handhold.backends.protocol import Arrays
from handhold.geometry.vectors import lengths, softmax
from handhold.modeling.compact.config import LOCATOR_SIZE
from handhold.pipeline.batching import Steps, ask
from handhold.pipeline.crops import Circle, Picture
from handhold.pipeline.estimates import Hints

_LINE = (np.arange(LOCATOR_SIZE // 8) + 0.5) * 16 / LOCATOR_SIZE - 1
_CELLS = np.stack(np.meshgrid(_LINE, _LINE)).reshape(2, -1)
APART = 0.8  # an object is half as likely the handled one when it is this far from the hand, in their summed radii
AROUND = 1.9  # the window of a second search, in radii of the hand
SMALL = 0.62  # a subject that fills less of the window than this is located again, in a window of its own


@dataclass(frozen=True)
class Sighting:
    """The likeliest hand and object, even when neither is there. Scores are logits."""

    hand_score: float
    hand: Circle
    hand_direction: Floats  # (2,) from the wrist to the knuckles
    right_score: float
    names: Floats  # (objects + 1,) log chances; the last is "none"
    object: Circle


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


def _read(maps: Arrays, window: Circle, hints: Hints, passed: Circle | None = None) -> Sighting:
    """`passed` is around an object that is not the handled one."""
    hand, hand_shares = _vote(expit(maps["hand_cells"][0]), maps["hand_circles"], window)
    cell_names, scores = softmax(maps["name_cells"]), expit(maps["handled_cells"][0])
    if hints.object_number is not None and hints.object_number < len(cell_names) - 1:
        scores = (scores + 0.05) * (cell_names[hints.object_number] + 0.01)
    else:
        scores = scores * (1.3 - cell_names[-1])
    centres = window.centre + window.radius * (_CELLS + maps["object_circles"][:2].reshape(2, -1)).T
    if maps["hand_present"] > 0:
        radii = window.radius * np.exp(maps["object_circles"][2].ravel())
        apart = lengths(centres - hand.centre) / (hand.radius + radii)
        scores = scores / (1 + (apart / APART) ** 4).reshape(scores.shape)
    if passed:
        same = lengths(centres - passed.centre) < 0.5 * passed.radius
        scores = np.where(same.reshape(scores.shape), 0, scores)
    held, object_shares = _vote(scores, maps["object_circles"], window)
    local_names = np.log(cell_names.reshape(len(cell_names), -1) @ object_shares + 1e-4)
    return Sighting(
        float(maps["hand_present"]),
        hand,
        maps["hand_circles"][3:].reshape(2, -1) @ hand_shares,
        float(maps["hand_cells"][1].ravel() @ hand_shares),
        np.log(softmax(local_names if passed else (maps["handled_name"] + local_names) / 2)),
        held,
    )


def _maps(picture: Picture, window: Circle) -> Steps[Arrays]:
    return ask("locate", {"image": picture.square(window, LOCATOR_SIZE)})


def locate(picture: Picture, hints: Hints, strangers: bool) -> Steps[Sighting]:
    """With `strangers`, the bundle has added objects, which the locator sees only as handled things."""
    window = picture.whole
    for _ in range(3):
        sighting = _read((yield from _maps(picture, window)), window, hints)
        seen = strangers or sighting.names[-1] < np.log(0.7)
        has_object = hints.object_number is not None or (seen and not hints.no_object)
        has_hand = hints.side is not None or sighting.hand_score > -2 or not has_object
        circles = [sighting.hand] * has_hand + [sighting.object] * bool(has_object)
        corners = np.array([circle.centre + sign * circle.radius for circle in circles for sign in (-1, 1)])
        half = np.ptp(corners, axis=0).max() / 2 * (1 if has_object else 1.5)
        if half > SMALL * window.radius or window.radius < 64:
            break
        window = Circle(Circle.around(corners).centre, max(1.3 * half, 48))
    return sighting


def locate_again(picture: Picture, hand: Circle, passed: Circle, hints: Hints) -> Steps[Sighting]:
    """Look close around `hand` for another object than the one in `passed`."""
    window = Circle(hand.centre, AROUND * hand.radius)
    return _read((yield from _maps(picture, window)), window, hints, passed)
