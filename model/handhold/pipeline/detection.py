"""Find candidates for hands: run the detector over a picture, and gather its cells' votes."""

from dataclasses import dataclass

import numpy as np
from scipy.special import expit, logit

from handhold.arrays import Floats
from handhold.geometry.vectors import lengths
from handhold.modeling.compact.config import DETECTOR_SIZE, DETECTOR_STRIDE, TYPICAL_RADIUS
from handhold.pipeline.batching import Steps, ask, together
from handhold.pipeline.crops import Circle, Picture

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
