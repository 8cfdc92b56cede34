"""Smooth tracked hands and objects: frame by frame from the past alone, or a stretch at a time without lag.

Each is taken apart into signals, because they are not equally certain: the line of sight to its centre (`across`), the
logarithm of that centre's `depth`, its rotation (`turn`), and for a hand its `fingers`: joints and vertices in the
wrist's frame, at a `bone_length` of 1.
"""

import math
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import islice, pairwise
from typing import TypeVar

import numpy as np
from scipy.spatial.transform import Rotation

from handhold.arrays import Floats
from handhold.geometry.skeleton import WRIST
from handhold.geometry.transforms import nearest_rotation
from handhold.geometry.vectors import mean_point
from handhold.pipeline.config import SmoothingConfig
from handhold.results import Hand, HeldObject, Interaction, Prediction
from handhold.timeline import TrackedHand, hand_id, with_interactions
from handhold.video.filters import OneEuroFilter, whittaker
from handhold.video.tracks import NEAREST, Tracks, bone_length, lines_of_sight, posed

JOINTS = 21
STRETCH = 256  # frames that are smoothed together
MARGIN = 1.5  # seconds on each side of a stretch; the slowest filter's response falls to a ten-thousandth in that time

Signals = dict[str, Floats]
_Thing = TypeVar("_Thing", Hand, HeldObject)


def _place_signals(centre: Floats, rotation: Floats) -> Signals:
    return {"across": lines_of_sight(centre), "depth": np.log(np.maximum(centre[2:], NEAREST)), "turn": rotation}


def _place_from(signals: Signals) -> tuple[Floats, Floats]:
    return np.append(signals["across"], 1) * np.exp(signals["depth"]), nearest_rotation(signals["turn"])


def _signals(thing: Hand | HeldObject) -> Signals:
    if isinstance(thing, HeldObject):
        return _place_signals(mean_point(thing.vertices), thing.rotation)
    centre, points = thing.joints[WRIST], np.concatenate([thing.joints, thing.vertices])
    fingers = (points - centre) @ (thing.wrist_rotation / bone_length(thing.joints))
    return _place_signals(centre, thing.wrist_rotation) | {"fingers": fingers}


def _hand_from(hand: Hand, signals: Signals, size: float) -> Hand:
    """Only `joints` and `vertices` are new. The rig gives the other fields, once contact has been seen to."""
    (centre, rotation), fingers = _place_from(signals), signals["fingers"]
    points = fingers @ (rotation.T * size / bone_length(fingers[:JOINTS])) + centre
    return replace(hand, joints=points[:JOINTS], vertices=points[JOINTS:])


def _object_from(held: HeldObject, signals: Signals) -> HeldObject:
    (centre, rotation), model_vertices = _place_from(signals), held.model_vertices
    return posed(held, model_vertices, rotation, centre - rotation @ mean_point(model_vertices))


class LiveSmoother:
    def __init__(self, tracks: Tracks, config: SmoothingConfig) -> None:
        self._tracks, self._config = tracks, config
        self._is_depth_measured = False
        self._hands: dict[int, tuple[Hand, dict[str, OneEuroFilter]]] = {}  # by id: the last one of its side
        self._objects: dict[int, dict[str, OneEuroFilter]] = {}
        self._agreed_at: dict[int, float] = {}  # when each object's pose last lay near its filtered one

    def __call__(self, tracked: Prediction, time: float, has_depth_image: bool) -> Prediction:
        """`tracked` is what `Tracks.update` has just returned. Contacts are left as they are."""
        self._is_depth_measured = has_depth_image
        objects = {held.id: self._object(held, time) for held in tracked.objects}
        parts = [
            Interaction(
                part.hand and self._hand(part.hand, time), part.object and objects[part.object.id], part.contact
            )
            for part in tracked.interactions
        ]
        for gone in self._hands.keys() - self._tracks.hands.keys():
            del self._hands[gone]
        for gone in self._objects.keys() - self._tracks.objects.keys():
            del self._objects[gone], self._agreed_at[gone]
        return with_interactions(tracked, parts)

    def _hand(self, hand: Hand, time: float) -> Hand:
        assert isinstance(hand, TrackedHand)
        track, signals = self._tracks.hands[hand.id], _signals(hand)
        if hand.id not in self._hands or self._hands[hand.id][0].side != track.side:
            self._hands[hand.id] = hand, self._filters(signals, time)
        shown, filters = self._hands[hand.id]
        if hand.side == shown.side:
            shown = hand
        else:  # an outvoted mirror image, which has only its place right
            signals |= {name: filters[name].value for name in ("turn", "fingers")}
        self._hands[hand.id] = shown, filters
        return _hand_from(shown, {name: filters[name](value, time) for name, value in signals.items()}, track.size)

    def _object(self, held: HeldObject, time: float) -> HeldObject:
        config, signals = self._config, _signals(held)
        if held.id not in self._objects:
            self._objects[held.id] = self._filters(signals, time)
        filters = self._objects[held.id]
        current = nearest_rotation(filters["turn"].value)
        if np.vdot(current, held.rotation) >= 1 + 2 * math.cos(config.max_turn):  # the trace gives the angle between
            self._agreed_at[held.id] = time
        elif time - self._agreed_at[held.id] < config.turn_patience:
            signals["turn"] = current
        else:
            way = Rotation.from_matrix(current.T @ held.rotation).as_rotvec()
            signals["turn"] = current @ Rotation.from_rotvec(way * config.max_turn / np.linalg.norm(way)).as_matrix()
            filters["turn"] = self._filters(signals, time)["turn"]
        return _object_from(held, {name: filters[name](value, time) for name, value in signals.items()})

    def _filters(self, signals: Signals, time: float) -> dict[str, OneEuroFilter]:
        config = self._config
        settings = {
            "across": (config.live_across_cutoff, config.live_across_gain),
            "depth": (config.live_depth_cutoff, config.live_depth_gain),
            "turn": (config.live_turn_cutoff, config.live_turn_gain),
            "fingers": (config.live_finger_cutoff, config.live_finger_gain),
        }
        if self._is_depth_measured:  # and so as certain as the place in the image
            settings["depth"] = settings["across"]
        return {
            name: OneEuroFilter(value, time, *settings[name], config.speed_cutoff) for name, value in signals.items()
        }


def smooth_video(
    tracked: Iterable[Prediction],
    times: Floats,
    sizes: Mapping[int, float],
    longest_gap: float,
    config: SmoothingConfig,
) -> Iterator[Prediction]:
    """Each frame, with its hands in no order, and with the hands and objects filled in that it misses.

    Each hand has one side, and gets the `bone_length` in `sizes` under its id. Contacts are left as they are.
    """
    for frames, kept in _stretches(tracked, times):
        hands: defaultdict[int, dict[int, Hand]] = defaultdict(dict)  # by id, then by frame
        objects: defaultdict[int, dict[int, HeldObject]] = defaultdict(dict)
        parts: defaultdict[int, dict[int, Interaction]] = defaultdict(dict)  # by the hand's id, or 0 without one
        for frame, prediction in frames.items():
            for place, part in enumerate(prediction.interactions):
                if part.hand:
                    hands[hand_id(part.hand, place)][frame] = part.hand
                if part.object:
                    objects[part.object.id][frame] = part.object
                    parts[hand_id(part.hand, place) if part.hand else 0][frame] = part
        smooth_hands = {id: _smoothed(seen, times, config) for id, seen in hands.items()}
        smooth_objects = {id: _smoothed(seen, times, config) for id, seen in objects.items()}
        holds = {id: _bridged(seen, times, longest_gap) for id, seen in parts.items()}
        for frame in kept:
            held = {id: _object_from(*own[frame]) for id, own in smooth_objects.items() if frame in own}
            shown = {id: _hand_from(*own[frame], sizes[id]) for id, own in smooth_hands.items() if frame in own}
            interactions = []
            for id in shown or [0]:
                part = holds.get(id, {}).get(frame, Interaction(None, None, None))
                interactions.append(Interaction(shown.get(id), part.object and held[part.object.id], part.contact))
            yield with_interactions(frames[frame], interactions)


def _stretches(predictions: Iterable[Prediction], times: Floats) -> Iterator[tuple[dict[int, Prediction], range]]:
    """The predictions of a stretch and of its margins, by frame, and the stretch's own frames."""
    remaining = enumerate(predictions)
    window: deque[tuple[int, Prediction]] = deque()
    read = 0
    for start in range(0, len(times), STRETCH):
        kept = range(start, min(start + STRETCH, len(times)))
        first, stop = np.searchsorted(times, [times[start] - MARGIN, times[kept[-1]] + MARGIN]).tolist()
        while window and window[0][0] < first:
            window.popleft()
        window += islice(remaining, stop - read)
        read = stop
        yield dict(window), kept


def _smoothed(seen: Mapping[int, _Thing], times: Floats, config: SmoothingConfig) -> dict[int, tuple[_Thing, Signals]]:
    """For each frame from the first of `seen` to the last: the latest sighting, and the smoothed signals."""
    settings = {
        "across": (config.across_cutoff, config.across_outlier),
        "depth": (config.depth_cutoff, config.depth_outlier),
        "turn": (config.turn_cutoff, config.turn_outlier),
        "fingers": (config.finger_cutoff, config.finger_outlier),
    }
    sighted = np.array(list(seen))
    frames = np.arange(sighted[0], sighted[-1] + 1)
    latest = np.searchsorted(sighted, frames, "right") - 1
    things, known = list(seen.values()), (sighted[latest] == frames).astype(float)
    raw = [_signals(thing) for thing in things]
    series = {
        name: whittaker(np.array([raw[row][name] for row in latest]), times[frames], known, *settings[name])
        for name in raw[0]
    }
    return {
        frame: (things[row], {name: values[index] for name, values in series.items()})
        for index, (frame, row) in enumerate(zip(frames.tolist(), latest, strict=True))
    }


def _bridged(holding: Mapping[int, Interaction], times: Floats, longest_gap: float) -> dict[int, Interaction]:
    """`holding`, by frame, with each short gap filled that has the same object before and after it."""
    bridged = dict(holding)
    for (start, before), (end, after) in pairwise(holding.items()):
        is_same = before.object and after.object and before.object.id == after.object.id
        if is_same and times[end - 1] - times[start] < longest_gap:
            bridged |= dict.fromkeys(range(start + 1, end), before)
    return bridged
