"""Which hand or object of a frame is which of the earlier frames', and where each is expected in the next."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import count

import numpy as np
from scipy.optimize import linear_sum_assignment

from handhold.arrays import Floats
from handhold.bundle.templates import Template
from handhold.geometry.skeleton import PARENTS
from handhold.geometry.star_shapes import sphere
from handhold.geometry.vectors import lengths
from handhold.options import Options
from handhold.pipeline.config import TrackingConfig
from handhold.pipeline.crops import NEVER_ZERO, box_around
from handhold.pipeline.estimates import ExpectedHand, Search
from handhold.results import Hand, HeldObject, Interaction, Prediction, Side
from handhold.timeline import TrackedHand, with_interactions
from handhold.video.shapes import FusedShape

ROUND_STEPS = 360  # the turns that stand for a round axis
NEAREST = 1e-3  # metres; keeps the line of sight of a point at the camera finite


def lines_of_sight(points: Floats) -> Floats:
    """x/z and y/z (..., 2) of points (..., 3). Unlike pixels, they do not depend on a frame's size or crop."""
    return np.asarray(points[..., :2] / np.maximum(points[..., 2:], NEAREST))


def bone_length(joints: Floats) -> float:
    """The summed length of the bones between `joints` (21, 3): a size that does not depend on the pose."""
    return float(lengths(joints - joints[list(PARENTS)]).sum())


def posed(held: HeldObject, model_vertices: Floats, rotation: Floats, translation: Floats) -> HeldObject:
    return replace(held, rotation=rotation, translation=translation, vertices=model_vertices @ rotation.T + translation)


def with_shape(held: HeldObject, model_vertices: Floats, rotation: Floats, translation: Floats) -> HeldObject:
    """A thing without a name, with the vertices of a `FusedShape`."""
    shaped = replace(held, faces=sphere().faces.copy(), size=np.ptp(model_vertices, axis=0))
    return posed(shaped, model_vertices, rotation, translation)


class Track:
    """One appearance of a hand or an object. Its `outline` is a few lines of sight (N, 2) that it is known by."""

    def __init__(self, id: int, outline: Floats, time: float, config: TrackingConfig) -> None:
        self.id, self.outline, self.first_seen, self.last_seen = id, outline, time, time
        self._config = config
        self._velocity: Floats = np.zeros(2)

    def mismatch(self, outline: Floats, time: float, step: float) -> float:
        """How unlike its next sighting `outline` is, in widths; infinite if out of reach. `step` is the frame's."""
        config = self._config
        width = max(np.ptp(self.outline, axis=0).max(), np.ptp(outline, axis=0).max(), NEVER_ZERO)
        moves = outline - self.outline
        moved, missed = lengths(moves).mean() / width, lengths(moves - self._drift(time)).mean() / width
        if not min(moved, missed) <= config.match_reach + config.top_speed * step:
            return math.inf
        return float(missed + config.staleness_cost * (time - step - self.last_seen))

    def expected(self, points: Floats, time: float) -> Floats:
        """Where `points` (N, 3) of its last sighting will be."""
        return np.asarray(points + np.append(self._drift(time), 0) * points[:, 2:])

    def move(self, outline: Floats, time: float) -> None:
        if (step := time - self.last_seen) > 0:
            velocity = (outline - self.outline).mean(0) / step
            self._velocity = velocity + (self._velocity - velocity) * math.exp(-step / self._config.velocity_memory)
        self.outline, self.last_seen = outline, time

    def _drift(self, time: float) -> Floats:
        return self._velocity * (time - self.last_seen)


class HandTrack(Track):
    """Its side is a vote, and its size the mean `bone_length`."""

    def __init__(self, id: int, hand: Hand, time: float, config: TrackingConfig) -> None:
        super().__init__(id, lines_of_sight(hand.joints), time, config)
        self.side, self.size, self.latest = hand.side, 0.0, hand
        self.held: ObjectTrack | None = None
        self.turn: Floats = np.eye(3)  # from its last sighting but one to its last
        self._sightings = self._lead_of_side = 0

    def see(self, hand: Hand, time: float, is_vote: bool) -> None:
        self.move(lines_of_sight(hand.joints), time)
        if is_vote:
            self._lead_of_side += 1 if hand.side == self.side else -1
        if self._lead_of_side < 0:
            self.side, self._lead_of_side = hand.side, 1
        self._sightings += 1
        self.size += (bone_length(hand.joints) - self.size) / self._sightings
        self.turn = hand.wrist_rotation @ self.latest.wrist_rotation.T if hand.side == self.latest.side else np.eye(3)
        self.latest = hand


class ObjectTrack(Track):
    """A known object never flips between poses that its shape cannot tell apart. Any other thing keeps one shape."""

    def __init__(
        self, id: int, held: HeldObject, template: Template | None, time: float, config: TrackingConfig
    ) -> None:
        super().__init__(id, _box(held), time, config)
        self.name, self.latest, self.template = held.name, held, template
        self.shape = None if template else FusedShape(held, time, config)
        self._sure_at = time
        self._recent = held.rotation  # a fading sum of its rotations
        self._flips = np.zeros((3, 3))  # the sum of the turns from those to the model's own

    def see(self, held: HeldObject, time: float, carried: Floats) -> None:
        """`carried` (3, 3) is how its hand has turned since the last frame."""
        if self.shape:
            self.shape.update(held, carried, time)
            self.latest = with_shape(held, self.shape.vertices, self.shape.rotation, self.shape.centre)
        elif self.template:
            pose = held.pose @ _nearest_symmetry(self.template, held.rotation.T @ self._recent)
            self.latest = posed(held, self.template.vertices, pose[:3, :3], pose[:3, 3])
            self._recent = self._recent * math.exp((self.last_seen - time) / self._config.pose_memory) + pose[:3, :3]
            self._flips += pose[:3, :3].T @ held.rotation
        if held.confidence >= self._config.min_name_chance:
            self._sure_at = time
        self.move(_box(held), time)

    def is_worth_following(self, time: float) -> bool:
        """Only a known object is posed on its own crop. One that was sure in the last frame is, however long ago."""
        return bool(self.name) and (
            self._sure_at == self.last_seen or time - self._sure_at <= self._config.longest_doubt
        )

    def in_hindsight(self, held: HeldObject) -> HeldObject:
        """An earlier sighting with the last shape, or among its symmetric poses in that which the model mostly gave."""
        if self.shape:
            return with_shape(held, self.shape.vertices, held.rotation, held.translation)
        assert self.template
        pose = held.pose @ _nearest_symmetry(self.template, self._flips)
        return posed(held, self.template.vertices, pose[:3, :3], pose[:3, 3])


def _box(held: HeldObject) -> Floats:
    return box_around(lines_of_sight(held.vertices))


@lru_cache(maxsize=256)
def _symmetries(template: Template) -> Floats:
    return template.symmetry_transforms(ROUND_STEPS)


def _nearest_symmetry(template: Template, turn: Floats) -> Floats:
    """The transform (4, 4) whose rotation agrees best with `turn` (3, 3)."""
    symmetries = _symmetries(template)
    return np.asarray(symmetries[np.tensordot(symmetries[:, :3, :3], turn, 2).argmax()])


class Tracks:
    """The hands and objects that are in view or are waited for. The same answers always lead to the same state.

    With a `search_interval` of 0, every answer is taken for a search of its whole frame.
    """

    def __init__(
        self, templates: Mapping[str, Template], options: Options, config: TrackingConfig, search_interval: float
    ) -> None:
        self._templates, self._options, self._config = templates, options, config
        self.search_interval, self.regular_search = search_interval, Search.QUICK
        self.hands: dict[int, HandTrack] = {}  # by id
        self.objects: dict[int, ObjectTrack] = {}
        self.time = self._searched_at = -math.inf  # `time` is the last frame's
        self._hand_ids, self._object_ids = count(1), count(1)

    def is_search_due(self, time: float) -> bool:
        """Whether the frame at `time` is searched for new hands."""
        return not self.hands or time - self._searched_at >= self.search_interval

    def search(self, time: float) -> Search:
        """What the frame at `time` needs."""
        if self.is_search_due(time):
            return self.regular_search if self.hands else Search.FULL
        misses_object = any(
            track.name and (track.last_seen < self.time or not track.is_worth_following(time))
            for track in self.objects.values()
        )
        if self._options.object in self._templates:
            held = min(self.hands.values(), key=self.rank).held
            misses_object |= not (held and held.name == self._options.object)
        return Search.QUICK if misses_object else Search.NONE

    def expected(self, time: float) -> tuple[ExpectedHand, ...]:
        """The main hand comes first. After a pause nothing is expected."""
        hands = []
        for track in sorted(self.hands.values(), key=self.rank)[: self._options.max_hands]:
            if time - track.last_seen <= self._config.longest_gap:
                side = None if self._is_side_open(track, time) else track.side
                held = track.held if track.held and track.held.is_worth_following(time) else None
                known = (held.name, held.expected(held.latest.vertices, time)) if held else (None, None)
                hands.append(ExpectedHand(track.expected(track.latest.joints, time), side, *known))
        return tuple(hands)

    def rank(self, track: HandTrack) -> tuple[bool, bool, int]:
        """Sorts the main hand first: the one in `hand_box`, then those of the side in `hand`, then the oldest."""
        return not self._is_boxed(track), track.side != self._options.hand, track.id

    def main_of(self, answer: Prediction, time: float) -> Hand | None:
        """The hand of the next frame's `answer` that is the main one so far, if it is there."""
        pairs = zip(self._match_hands(answer.hands, time), answer.hands, strict=True)
        ranks = {self.rank(track): hand for track, hand in pairs if track}
        return ranks[min(ranks)] if ranks else None

    def update(self, answer: Prediction, time: float) -> Prediction:
        """Take in the next frame. The result has ids, and its hands in the order of `rank`.

        A hand keeps the side that the model gave it here, which may not be its track's.
        """
        is_searched, parts = self.is_search_due(time), [part for part in answer.interactions if part.hand]
        tracks = [
            self._see_hand(track, hand, time, is_first=place == 0)
            for place, (track, hand) in enumerate(zip(self._match_hands(answer.hands, time), answer.hands, strict=True))
        ]
        holders = {part.object.id: track for track, part in zip(tracks, parts, strict=True) if part.object}
        things = self._see_objects(answer.objects, holders, time)
        shown = []
        for track, part in sorted(zip(tracks, parts, strict=True), key=lambda pair: self.rank(pair[0])):
            thing = things[part.object.id] if part.object else None
            track.held = thing
            hand = TrackedHand(**vars(track.latest), id=track.id)
            shown.append(Interaction(hand, replace(thing.latest, id=thing.id) if thing else None, part.contact))
        if not shown and answer.object:
            alone = things[answer.object.id]
            shown.append(Interaction(None, replace(alone.latest, id=alone.id), None))

        self._searched_at = time if is_searched else self._searched_at
        self.time, longest = time, self._config.longest_gap
        self.hands = {id: track for id, track in self.hands.items() if time - track.last_seen < longest}
        self.objects = {id: track for id, track in self.objects.items() if time - track.last_seen < longest}
        return with_interactions(answer, shown[: self._options.max_hands])

    def _is_boxed(self, track: HandTrack) -> bool:
        return bool(self._options.hand_box) and track.id == 1

    def _is_side_open(self, track: HandTrack, time: float) -> bool:
        """Whether the model judges it in the frame at `time`. `hand` holds for a track unless another has that side."""
        wanted: Side | str = self._options.hand
        has_rival = any(other.side == wanted and other is not track for other in self.hands.values())
        if track.side == wanted and (self._is_boxed(track) or not has_rival):
            return False
        return time - track.first_seen < self._config.probation or self.is_search_due(time)

    def _see_hand(self, track: HandTrack | None, hand: Hand, time: float, is_first: bool) -> HandTrack:
        if track is None:
            track = HandTrack(next(self._hand_ids), hand, time, self._config)
            self.hands[track.id] = track
        may_be_told = is_first and hand.side == self._options.hand
        track.see(hand, time, is_vote=self._is_side_open(track, time) and not may_be_told)
        return track

    def _see_objects(
        self, objects: Sequence[HeldObject], holders: Mapping[int, HandTrack], time: float
    ) -> dict[int, ObjectTrack]:
        """Each one's track, under its id in this frame's answer, as its hand is in `holders`."""
        known, step = list(self.objects.values()), time - self.time
        costs = [
            [track.mismatch(box, time, step) if track.name == name else math.inf for track in known]
            for name, box in ((held.name, _box(held)) for held in objects)
        ]
        tracks = {}
        for held, column in zip(objects, self._assign(costs, step), strict=True):
            if column is None:
                template = self._templates[held.name] if held.name else None
                track = ObjectTrack(next(self._object_ids), held, template, time, self._config)
                self.objects[track.id] = track
            else:
                track = known[column]
            holder = holders.get(held.id)
            track.see(held, time, holder.turn if holder and holder.held in (track, None) else np.eye(3))
            tracks[held.id] = track
        return tracks

    def _match_hands(self, hands: Sequence[Hand], time: float) -> list[HandTrack | None]:
        known, step, other_side = list(self.hands.values()), time - self.time, self._config.other_side_cost
        costs = [
            [track.mismatch(outline, time, step) + other_side * (side != track.side) for track in known]
            for side, outline in ((hand.side, lines_of_sight(hand.joints)) for hand in hands)
        ]
        return [None if column is None else known[column] for column in self._assign(costs, step)]

    def _assign(self, costs: list[list[float]], step: float) -> list[int | None]:
        """Each row's column, at the least total cost (Hungarian). Nothing is matched across a pause of the stream."""
        columns: list[int | None] = [None] * len(costs)
        matrix = np.array(costs)
        if matrix.size and step <= self._config.longest_pause:
            # Just above any real cost, so that no good match is given up for two that are barely possible.
            unmatched = matrix[np.isfinite(matrix)].max(initial=0) + self._config.match_reach
            for row, column in zip(*linear_sum_assignment(np.minimum(matrix, unmatched)), strict=True):
                columns[row] = int(column) if np.isfinite(matrix[row, column]) else None
        return columns
