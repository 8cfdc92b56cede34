"""Where the hands and objects are, before any is posed. Places are pixels of the picture, and scores are logits.

The detector proposes every hand. The locator proposes the object that a hand handles, and one hand, which may be
mostly hidden behind that object. The verifier checks each proposed hand on its own crop.
"""

from collections.abc import Callable
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

import cv2
import numpy as np
from scipy.special import expit, logit

from handhold.arrays import Floats
from handhold.backends import Arrays
from handhold.geometry.transforms import MIRROR
from handhold.geometry.vectors import lengths, softmax
from handhold.modeling.compact.config import (
    DETECTOR_SIZE,
    DETECTOR_STRIDE,
    LOCATOR_SIZE,
    LOCATOR_STRIDE,
    TYPICAL_RADIUS,
    VERIFIER_MARGIN,
    VERIFIER_SIZE,
)
from handhold.modeling.large.config import INPUT_SIZE, MAP_STRIDE
from handhold.pipeline.batching import Steps, ask, together
from handhold.pipeline.config import DetectionConfig, PipelineConfig
from handhold.pipeline.crops import NEVER_ZERO, Circle, Picture, View, knuckle_direction
from handhold.pipeline.large import ask_large

UP = np.array([0.0, -1.0])
_DEFAULTS = DetectionConfig()
_CELL_LINE = (np.arange(LOCATOR_SIZE // LOCATOR_STRIDE) + 0.5) * 2 * LOCATOR_STRIDE / LOCATOR_SIZE - 1
_CELLS = np.stack(np.meshgrid(_CELL_LINE, _CELL_LINE)).reshape(2, -1)  # the locator's, from −1 to 1 across its window
_LEAST_SCORE, _LEAST_NAME_CHANCE = 1e-12, 1e-4  # keep logarithms finite


@dataclass(frozen=True)
class Candidate:
    """Where there may be a hand."""

    score: float
    circle: Circle  # around the joints
    direction: Floats  # (2,) from the wrist to the knuckles, in radii


def read_votes(
    maps: Floats, stride: float, least: float, corner: Floats, scale: float, config: DetectionConfig = _DEFAULTS
) -> Floats:
    """The votes (K, 6) of the cells of hand maps (6, H, W) whose chance is above `least`.

    A vote is a logit, a centre (2), a radius and a direction (2), in the picture. There the network's input has its
    top left edges at `corner`, and `scale` pixels for each of its own.
    """
    rows, columns = np.nonzero(expit(maps[0]) > least)
    votes = maps[:, rows, columns].T.astype(float)
    votes[:, 3] = scale * TYPICAL_RADIUS * np.exp(votes[:, 3].clip(-config.max_log_radius, config.max_log_radius))
    votes[:, 1:3] = corner + scale * stride * (np.column_stack([columns, rows]) + 0.5) + votes[:, 1:3] * votes[:, 3:4]
    return votes


def gather(votes: Floats, most: int, config: DetectionConfig = _DEFAULTS) -> list[Candidate]:
    """Non-maximum suppression that averages: the best vote takes along all that agree with it. The best comes first."""
    candidates: list[Candidate] = []
    while len(votes) and len(candidates) < most:
        mean = best = votes[votes[:, 0].argmax()]
        taken = np.zeros(len(votes), bool)
        for _ in range(config.vote_rounds):
            near = lengths(votes[:, 1:3] - mean[1:3]) < config.same_vote_distance * np.maximum(votes[:, 3], mean[3])
            taken |= near & (np.abs(np.log(votes[:, 3] / mean[3])) < config.same_vote_log_ratio)
            mean = np.average(votes[taken], 0, expit(votes[taken, 0]) ** config.vote_power)
        found, votes = Candidate(float(best[0]), Circle(mean[1:3], float(mean[3])), mean[4:]), votes[~taken]
        if all(found.circle.nesting(better.circle) < config.part_nesting for better in candidates):
            candidates.append(found)
    return candidates


class Detector:
    """Runs the `detect` graph, and if `large` that model's too. Their votes count alike."""

    def __init__(self, config: DetectionConfig, large: bool = False) -> None:
        self._config, self._large = config, large

    def __call__(self, picture: Picture, max_hands: int) -> Steps[list[Candidate]]:
        """Candidates from the whole picture and, where a small hand may hide, from its tiles. The best comes first."""
        config, longer_side = self._config, picture.size.max()
        votes = yield from self._votes(picture, picture.whole, self._large)
        large, likely = votes[:, 3] > config.close_up_radius * longer_side, expit(votes[:, 0]) > config.likely_chance
        close_up = bool((large & likely).any())
        close_up_suffices = close_up and (longer_side < config.always_tiled_side or max_hands == 1)
        if longer_side > config.never_tiled_side and not close_up_suffices:
            tasks = (self._votes(picture, tile, self._large and not close_up) for tile in self.tiles(picture.size))
            tiled = np.vstack((yield from together(*tasks)))
            uncut = tiled[:, 3] < config.max_tiled_radius * config.tile_side * longer_side / 2
            votes = np.vstack([votes, tiled[uncut]])
        return gather(votes, config.max_candidates, config)

    def inside(self, picture: Picture, circle: Circle) -> Steps[Candidate]:
        """The hand that the user says is in `circle`."""
        config = self._config
        votes = yield from self._votes(
            picture, Circle(circle.centre, config.hand_box_margin * circle.radius), self._large
        )
        found = gather(votes, config.max_candidates, config)
        inside = [candidate for candidate in found if candidate.circle.overlap(circle) > config.same_hand_overlap]
        return max(inside, key=lambda c: c.circle.overlap(circle) * expit(c.score), default=self.unvoted(circle))

    def unvoted(self, circle: Circle, direction: Floats = UP) -> Candidate:
        """A candidate that the detector did not vote for."""
        chance = self._config.unvoted_chance_share * self._config.min_vote_chance
        return Candidate(float(logit(chance)), circle, direction)

    def tiles(self, size: Floats) -> list[Circle]:
        """Overlapping squares that cover a picture of `size` (width, height)."""
        side = self._config.tile_side * float(size.max())
        counts = np.ceil((size - side).clip(0) / (side * (1 - self._config.tile_overlap))).astype(int) + 1
        across, down = (
            np.linspace(side / 2, length - side / 2, count) - 0.5 for length, count in zip(size, counts, strict=True)
        )
        return [Circle(np.array([x, y]), side / 2) for y in down for x in across]

    def _votes(self, picture: Picture, window: Circle, large: bool) -> Steps[Floats]:
        def read(outputs: Arrays, size: int, stride: int) -> Floats:
            corner, scale = window.centre - window.radius, 2 * window.radius / size
            return read_votes(outputs["maps"], stride, self._config.min_vote_chance, corner, scale, self._config)

        outputs = yield from ask("detect", {"image": picture.square(window, DETECTOR_SIZE)})
        votes = read(outputs, DETECTOR_SIZE, DETECTOR_STRIDE)
        if large:
            outputs = yield from ask_large("large_detect", picture.square(window, INPUT_SIZE))
            return np.vstack([votes, read(outputs, INPUT_SIZE, MAP_STRIDE)])
        return votes


class LocatorMaps(NamedTuple):
    outputs: Arrays
    window: Circle  # that the locator saw


@dataclass(frozen=True)
class LocatedObject:
    """The locator's likeliest object, even when none is there."""

    names: Floats  # (objects + 1,) log chances; the last is "none"
    circle: Circle


@dataclass(frozen=True)
class LocatedHand:
    """The locator's likeliest hand, even when none is there."""

    score: float
    right: float
    confident_grasp: bool  # of a known object, which is what the locator has learnt best
    candidate: Candidate  # the same place, as one that the detector did not vote for

    @property
    def circle(self) -> Circle:
        return self.candidate.circle


Proposal = tuple[Candidate, LocatedHand | None]  # with the locator's hand if that is the same one


class Locator:
    """Runs the `locate` graph. Objects that were added to a bundle show in its maps only as handled things."""

    def __init__(self, config: PipelineConfig, has_added_objects: bool) -> None:
        self._config, self._detector = config.locator, Detector(config.detection)
        self._has_added_objects = has_added_objects

    def __call__(self, picture: Picture, window: Circle) -> Steps[LocatorMaps]:
        return LocatorMaps((yield from ask("locate", {"image": picture.square(window, LOCATOR_SIZE)})), window)

    def read_hand(self, maps: LocatorMaps) -> LocatedHand:
        config, (outputs, window) = self._config, maps
        circle, shares = self._vote(expit(outputs["hand_cells"][0]), outputs["hand_circles"], window)
        right = outputs["hand_cells"][1].ravel() @ shares
        direction = outputs["hand_circles"][3:].reshape(2, -1) @ shares
        score, none_chance = float(outputs["hand_present"]), softmax(outputs["handled_name"])[-1]
        confident_grasp = bool(score > config.grasp_hand_logit and none_chance < config.grasp_max_none_chance)
        return LocatedHand(score, float(right), confident_grasp, self._detector.unvoted(circle, direction))

    def read_object(
        self, maps: LocatorMaps, hand: Circle | None, given_number: int | None, excluded: Circle | None = None
    ) -> LocatedObject:
        """The object nearest to `hand`. `given_number` is the one that the user names; `excluded` is not it."""
        config, (outputs, window) = self._config, maps
        cell_names, scores = softmax(outputs["name_cells"]), expit(outputs["handled_cells"][0])
        if given_number is not None and given_number < len(cell_names) - 1:
            scores = (scores + config.given_handled_floor) * (cell_names[given_number] + config.given_name_floor)
        else:
            scores = scores * (config.unknown_cell_base - cell_names[-1])
        centres = window.centre + window.radius * (_CELLS + outputs["object_circles"][:2].reshape(2, -1)).T
        if hand:
            radii = window.radius * np.exp(outputs["object_circles"][2].ravel())
            apart = lengths(centres - hand.centre) / (hand.radius + radii)
            scores = scores / (1 + (apart / config.half_reach) ** config.reach_power).reshape(scores.shape)
        if excluded:
            same = lengths(centres - excluded.centre) < config.excluded_distance * excluded.radius
            scores = np.where(same.reshape(scores.shape), 0, scores)
        circle, shares = self._vote(scores, outputs["object_circles"], window)
        names = np.log(cell_names.reshape(len(cell_names), -1) @ shares + _LEAST_NAME_CHANCE)
        if not excluded:  # or the name for the whole window would be the excluded object's
            names = (outputs["handled_name"] + names) / 2
        return LocatedObject(np.log(softmax(names)), circle)

    def zoom_in(
        self,
        picture: Picture,
        maps: LocatorMaps,
        hand_in: Callable[[LocatorMaps], Circle | None],
        given_number: int | None,
    ) -> Steps[LocatorMaps]:
        """Locate again in smaller windows, until one is filled by the hand that `hand_in` gives and by its object."""
        config = self._config
        for _ in range(config.zoom_rounds):
            hand = hand_in(maps)
            held = self._object_to_frame(maps, hand, given_number)
            circles = [circle for circle in (hand, held) if circle]
            if not circles:
                break
            corners = np.array([circle.centre + sign * circle.radius for circle in circles for sign in (-1, 1)])
            half_side = float(np.ptp(corners, axis=0).max()) / 2 * (1 if held else config.zoom_bare_hand_margin)
            if half_side > config.zoom_fill * maps.window.radius or maps.window.radius < config.zoom_stop_radius:
                break
            radius = max(config.zoom_margin * half_side, config.zoom_min_radius)
            maps = yield from self(picture, Circle(Circle.around(corners).centre, radius))
        return maps

    def another_object(self, picture: Picture, hand: Circle, excluded: Circle) -> Steps[LocatedObject]:
        """Search close around `hand` for another object than the one in `excluded`."""
        maps = yield from self(picture, Circle(hand.centre, self._config.retry_margin * hand.radius))
        return self.read_object(maps, hand, None, excluded)

    def _object_to_frame(self, maps: LocatorMaps, hand: Circle | None, given_number: int | None) -> Circle | None:
        """The object's circle, if a smaller window must hold it."""
        config, located = self._config, self.read_object(maps, hand, given_number)
        circle = located.circle
        if given_number is not None:
            return circle
        if hand and lengths(circle.centre - hand.centre) > config.max_reach * (hand.radius + circle.radius):
            return None
        return circle if self._has_added_objects or located.names[-1] < np.log(config.zoom_max_none_chance) else None

    def _vote(self, scores: Floats, circles: Floats, window: Circle) -> tuple[Circle, Floats]:
        """The circle that the cells around the best one agree on, and each cell's share (cells,) in it."""
        config = self._config
        votes = circles[:3].reshape(3, -1).astype(float)
        votes[:2] += _CELLS
        best = votes[:, (cv2.blur(scores, (3, 3)) * scores).argmax()]  # with its neighbours, so no stray cell wins
        for _ in range(config.vote_rounds):
            spread = config.vote_spread * np.exp(best[2]) + config.min_vote_spread
            misses = ((votes[:2] - best[:2, None]) ** 2).sum(0) / spread**2
            shares = softmax(config.vote_power * np.log(scores.ravel() + _LEAST_SCORE) - misses)
            best = votes @ shares
        return Circle(window.centre + window.radius * best[:2], window.radius * float(np.exp(best[2]))), shares


class Look(NamedTuple):
    """One run of the `verify` graph."""

    view: View
    outputs: Arrays


def look_at(picture: Picture, view: View) -> Steps[Look]:
    return Look(view, (yield from ask("verify", {"image": picture.crop(view, VERIFIER_SIZE)})))


@dataclass(frozen=True)
class Verified:
    """A candidate after the verifier's check."""

    candidate: Candidate
    located: LocatedHand | None  # if the locator saw the same hand
    present: float
    landmark_present: float
    joints: Floats  # (21, 2)
    circle: Circle  # around them
    rank: float  # a rough logit of presence, before the hand stage has run
    right: float  # that it is a right hand, by the verifier and the locator together
    looks: list[Look]


class Verifier:
    """Runs the `verify` graph, which also gives a hand's side and a better circle."""

    def __init__(self, config: PipelineConfig) -> None:
        self._config, self._detection = config.verification, config.detection

    def __call__(
        self, picture: Picture, candidate: Candidate, located: LocatedHand | None = None, keeps_side: bool = False
    ) -> Steps[Verified]:
        """It looks again in a mirror if it doubts the hand, or a side that the caller does not know."""
        config, grasp = self._config, located if located and located.confident_grasp else None
        view = picture.view_of(candidate.circle, VERIFIER_MARGIN, candidate.direction + NEVER_ZERO)
        looks = deciding = [first := (yield from look_at(picture, view))]
        joints, presence = picture.unproject(view, first.outputs["joints"]), first.outputs["present"]
        if not grasp and abs(presence) < config.decided_logit:
            view = picture.view_of(Circle.around(joints), VERIFIER_MARGIN, knuckle_direction(joints) + NEVER_ZERO, True)
            looks = deciding = [first, (yield from look_at(picture, view))]
            joints = picture.unproject(view, looks[-1].outputs["joints"])
        elif (grasp or presence > 0) and not keeps_side and abs(self._side(first)) < config.decided_side_logit:
            looks = [first, (yield from look_at(picture, View(MIRROR @ view.rotation, view.tan)))]
        present, landmark_present = (
            fmean(float(look.outputs[name]) for look in deciding) for name in ("present", "landmark_present")
        )
        rank = present + config.detector_weight * candidate.score + config.grasp_weight * (grasp.score if grasp else 0)
        right = fmean(map(self._side, looks)) + config.locator_side_weight * (located.right if located else 0)
        return Verified(
            candidate, located, present, landmark_present, joints, Circle.around(joints), rank, right, looks
        )

    def _side(self, look: Look) -> float:
        """The logit of a right hand."""
        config, outputs = self._config, look.outputs
        shown = config.side_weight * outputs["right"] + config.joint_head_side_weight * outputs["points_right"]
        return float(-shown if look.view.mirrored else shown)

    def ranked(self, picture: Picture, proposals: list[Proposal]) -> Steps[list[Verified]]:
        """Checked side by side. The likeliest comes first."""
        verified = yield from together(*(self(picture, *proposal) for proposal in proposals))
        return sorted(verified, key=lambda one: -one.rank)

    def hand_crop(self, verified: Verified) -> tuple[Circle, Floats]:
        """The circle and direction for the hand stage. Of a mostly hidden hand, the verifier sees only what shows."""
        if located := verified.located:
            needed = self._detection.same_hand_overlap if located.confident_grasp else self._config.agreed_overlap
            hidden = located.confident_grasp and verified.landmark_present < self._config.hidden_landmark_logit
            if hidden or located.circle.overlap(verified.circle) > needed:
                return located.circle, located.candidate.direction
        return verified.circle, knuckle_direction(verified.joints)

    def is_lone_grasp(self, proposals: list[Proposal]) -> bool:
        """Whether the only hand is that of a confident grasp, on whose place the detector and the locator agree."""
        candidate, located = proposals[0] if len(proposals) == 1 else (None, None)
        if not (candidate and located and located.confident_grasp):
            return False
        return candidate.circle.overlap(located.circle) > self._config.grasp_agreed_overlap

    def matched(self, candidates: list[Candidate], located: LocatedHand) -> list[Proposal]:
        """Each candidate, with the locator's hand if it is the same one. If none is, that hand is one more.

        The locator takes faces for hands, but is right about a confident grasp. Beside that, unlikely candidates are
        dropped, and so are fragments of it.
        """
        config, detection = self._config, self._detection
        if located.confident_grasp:
            parts = [c for c in candidates if c.circle.nesting(located.circle) > config.grasp_part_nesting]
            grasping = parts[0] if parts else located.candidate
            dropped = [
                grasping,
                *(c for c in parts if c.circle.radius < config.fragment_radius * located.circle.radius),
            ]
            likely = [c for c in candidates if expit(c.score) > detection.likely_chance]
            return [(grasping, located), *((c, None) for c in likely if all(c is not one for one in dropped))]
        if not located.score > config.min_locator_logit:
            return [(c, None) for c in candidates]
        same = next((c for c in candidates if c.circle.overlap(located.circle) > detection.same_hand_overlap), None)
        pairs = [(c, located if c is same else None) for c in candidates]
        return pairs if same else [*pairs, (located.candidate, located)]


@dataclass(frozen=True)
class Detections:
    """What the search of a whole picture gives."""

    candidates: list[Candidate]
    located: LocatedHand
    whole: LocatorMaps  # of the whole picture
    zoomed: LocatorMaps  # that `located` was read from; `whole` unless that shows a small, confident grasp
