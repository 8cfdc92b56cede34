"""Where hands and objects are."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import cv2
import numpy as np
from scipy.special import expit, logit

from handhold.arrays import Floats
from handhold.backends import Arrays
from handhold.geometry.vectors import lengths, softmax
from handhold.modeling.compact.config import (
    DETECTOR_SIZE,
    DETECTOR_STRIDE,
    LOCATOR_SIZE,
    TYPICAL_RADIUS,
    VERIFIER_MARGIN,
    VERIFIER_SIZE,
)
from handhold.pipeline.batching import Steps, ask, together
from handhold.pipeline.crops import Circle, Picture, knuckle_direction

SAME_VOTE = 0.55  # radii between the centres of two votes for one hand
SAME_SIZE = 0.7  # and the log ratio of their radii
NESTED = 0.75  # a candidate that lies so far within a better one, or around it, is a part of that hand
LARGEST_TILED = 0.55  # of half a tile: a hand with a larger radius is cut by the tile, and left to the whole picture
LEAST_CHANCE = 0.33  # of a cell that votes
MOST_CANDIDATES = 12
# The detector sees hands from an eighth of its input up. Tiles of two fifths of a picture bring that to a twentieth.
TILE, TILE_OVERLAP = 0.4, 0.1  # of the picture's longer side; of a tile
ALWAYS_TILED, NEVER_TILED = 480, 280  # longer sides in pixels; between them, a close-up has no room for a tiny hand
CLOSE_UP = 0.09  # a hand's radius over the picture's longer side
LIKELY = 0.42  # the chance under which a candidate is seldom a hand
SAME_HAND = 0.3  # the overlap of two circles that may be around one hand
UP = np.array([0.0, -1.0])
AROUND_HINT = 2.0  # radii that are searched around a hand which the user points out


@dataclass(frozen=True)
class Candidate:
    """Where there may be a hand, in pixels of the picture."""

    score: float  # a logit
    circle: Circle  # around the joints
    direction: Floats  # (2,) from the wrist to the knuckles, in radii


def read_votes(maps: Floats, stride: float, least: float, corner: Floats, scale: float) -> Floats:
    """The votes (K, 6) of the cells of hand maps (6, H, W) whose chance is above `least`.

    A vote is a logit, a centre (2), a radius and a direction (2), in the picture. There the network's input has its
    top left edges at `corner`, and `scale` pixels for each of its own.
    """
    rows, columns = np.nonzero(expit(maps[0]) > least)
    votes = maps[:, rows, columns].T.astype(float)
    votes[:, 3] = scale * TYPICAL_RADIUS * np.exp(votes[:, 3].clip(-3, 3))
    votes[:, 1:3] = corner + scale * stride * (np.column_stack([columns, rows]) + 0.5) + votes[:, 1:3] * votes[:, 3:4]
    return votes


def gather(votes: Floats, most: int) -> list[Candidate]:
    """Non-maximum suppression that averages: the best vote takes along all that agree with it. The best comes first."""
    candidates: list[Candidate] = []
    while len(votes) and len(candidates) < most:
        mean = best = votes[votes[:, 0].argmax()]
        taken = np.zeros(len(votes), bool)
        for _ in range(2):
            near = lengths(votes[:, 1:3] - mean[1:3]) < SAME_VOTE * np.maximum(votes[:, 3], mean[3])
            taken |= near & (np.abs(np.log(votes[:, 3] / mean[3])) < SAME_SIZE)
            mean = np.average(votes[taken], 0, expit(votes[taken, 0]) ** 3)
        found, votes = Candidate(float(best[0]), Circle(mean[1:3], float(mean[3])), mean[4:]), votes[~taken]
        if all(found.circle.nesting(better.circle) < NESTED for better in candidates):
            candidates.append(found)
    return candidates


def _votes(picture: Picture, window: Circle) -> Steps[Floats]:
    maps = (yield from ask("detect", {"image": picture.square(window, DETECTOR_SIZE)}))["maps"]
    corner, scale = window.centre - window.radius, 2 * window.radius / DETECTOR_SIZE
    return read_votes(maps, DETECTOR_STRIDE, LEAST_CHANCE, corner, scale)


def _tiles(size: Floats) -> list[Circle]:
    side = TILE * size.max()
    counts = np.ceil((size - side).clip(0) / (side * (1 - TILE_OVERLAP))).astype(int) + 1
    across, down = (
        np.linspace(side / 2, length - side / 2, count) - 0.5 for length, count in zip(size, counts, strict=True)
    )
    return [Circle(np.array([x, y]), side / 2) for y in down for x in across]


def detect(picture: Picture, max_hands: int) -> Steps[list[Candidate]]:
    """Candidates from the whole picture and, where a small hand may hide, from its tiles. The best comes first."""
    votes, longer = (yield from _votes(picture, picture.whole)), picture.size.max()
    close_up = ((votes[:, 3] > CLOSE_UP * longer) & (expit(votes[:, 0]) > LIKELY)).any()
    if longer > NEVER_TILED and not (close_up and (longer < ALWAYS_TILED or max_hands == 1)):
        tiled = np.vstack((yield from together(*(_votes(picture, tile) for tile in _tiles(picture.size)))))
        votes = np.vstack([votes, tiled[tiled[:, 3] < LARGEST_TILED * TILE * longer / 2]])
    return gather(votes, MOST_CANDIDATES)


def detect_in(picture: Picture, circle: Circle) -> Steps[Candidate]:
    """The hand that the user says is in `circle`."""
    found = gather((yield from _votes(picture, Circle(circle.centre, AROUND_HINT * circle.radius))), MOST_CANDIDATES)
    inside = [candidate for candidate in found if candidate.circle.overlap(circle) > SAME_HAND]
    return max(inside, key=lambda c: c.circle.overlap(circle) * expit(c.score), default=unseen(circle))


def unseen(circle: Circle, direction: Floats = UP) -> Candidate:
    """A candidate that the detector did not vote for."""
    return Candidate(float(logit(0.8 * LEAST_CHANCE)), circle, direction)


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


NO_HAND, SURE = -3.0, 3.0  # logits of presence; between them, the verifier looks again in a mirror
DETECTOR_WEIGHT, GRASP_WEIGHT = 3.0, 1.5  # of their logits in a rank, where the verifier's weighs 1
SIDE_WEIGHT = 2.0  # of the verifier's side for a hand in plain view, where the locator's weighs 1
PART = 0.6  # a candidate that lies so far within the locator's hand is what shows of it
AGREED = 0.6  # the overlap at which the locator's circle and the verifier's say the same


@dataclass(frozen=True)
class Verified:
    """In pixels of the picture. Scores are logits."""

    candidate: Candidate
    located: LocatedHand | None  # if the locator saw the same hand
    present: float
    landmark_present: float
    right: float
    joints: Floats  # (21, 2)

    @cached_property
    def circle(self) -> Circle:
        return Circle.around(self.joints)

    @property
    def rank(self) -> float:
        """A rough logit of presence, before the hand's stage has run."""
        grasp = self.located.score if self.located and self.located.sure_grasp else 0
        return self.present + DETECTOR_WEIGHT * self.candidate.score + GRASP_WEIGHT * grasp

    @property
    def side(self) -> float:
        """That it is a right hand. The verifier's word counts as far as its landmark network sees a hand at all."""
        trust = SIDE_WEIGHT * float(expit(self.landmark_present / 2))
        return trust * self.right + (self.located.right if self.located else 0)

    @property
    def aim(self) -> tuple[Circle, Floats]:
        """The circle and direction for the hand's crop. Of a mostly hidden hand, the verifier sees only what shows."""
        if located := self.located:
            agreed = located.circle.overlap(self.circle) > (SAME_HAND if located.sure_grasp else AGREED)
            if agreed or (located.sure_grasp and self.landmark_present < 0):
                return located.circle, located.direction
        return self.circle, knuckle_direction(self.joints)


def with_located(candidates: list[Candidate], located: LocatedHand) -> list[tuple[Candidate, LocatedHand | None]]:
    """Each candidate, with the locator's hand if it is the same one. If none is, that hand is one more.

    The locator takes faces for hands, but is right about a sure grasp. Beside that,
    unlikely candidates are dropped, and so are fragments of it, such as fingertips on the object's far side.
    """
    if not located.sure_grasp:
        same = next((c for c in candidates if c.circle.overlap(located.circle) > SAME_HAND), None)
        pairs = [(c, located if c is same and located.score > 0 else None) for c in candidates]
        return [*pairs, (located.candidate, located)] if same is None and located.score > 0 else pairs
    parts = [c for c in candidates if c.circle.nesting(located.circle) > PART]
    same = next(iter(parts), located.candidate)
    dropped = [same, *(c for c in parts if c.circle.radius < located.circle.radius / 2)]
    others = [c for c in candidates if expit(c.score) > LIKELY and all(c is not one for one in dropped)]
    return [(same, located), *((other, None) for other in others)]


def verify(picture: Picture, candidate: Candidate, located: LocatedHand | None) -> Steps[Verified]:
    circle, direction, scores = candidate.circle, candidate.direction, []
    for mirrored in (False, True):
        view = picture.view_of(circle, VERIFIER_MARGIN, direction + 1e-9, mirrored)
        verdict = yield from ask("verify", {"image": picture.crop(view, VERIFIER_SIZE)})
        scores.append([verdict["present"], verdict["landmark_present"], verdict["right"] * (-1 if mirrored else 1)])
        joints = picture.unproject(view, verdict["joints"])
        if not NO_HAND < verdict["present"] < SURE or (located and located.sure_grasp):
            break
        circle, direction = Circle.around(joints), knuckle_direction(joints)
    present, landmark_present, right = np.mean(scores, 0).tolist()
    return Verified(candidate, located, present, landmark_present, right, joints)
