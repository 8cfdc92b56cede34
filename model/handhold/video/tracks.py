"""Decide, from all of a video's sightings, which hands and objects there are, who holds what, and which hand leads."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray

from handhold.arrays import Floats, Ints
from handhold.options import Options
from handhold.results import Side
from handhold.video.association import LONGEST_GAP, NO_TRAIL, SIDES, Sightings
from handhold.video.signals import durations

PRESENCE_SWITCH = LONGEST_GAP / 2  # seconds of evidence that it takes to appear or vanish; a gap costs two switches
NAME_SWITCH = 1.0  # and to become another object
FIRST_IMPRESSION = 1.0  # seconds that decide which of two hands that appear together is the main one
FAINT = 1e-6  # the weight of a vote that counts only if there is no other
NOBODY = -1


@dataclass
class Track:
    """One unbroken appearance of a hand or an object."""

    frames: range
    sightings: Sightings  # at least one; some frames may have none
    label: int = 0  # as in the sightings: the side or the name that it keeps

    def place(self, frame: int) -> int | None:
        """Where in that frame's `interactions` it was seen under its own label, if it was."""
        found = self.sightings[min(bisect_left(self.sightings["frame"], frame), len(self.sightings) - 1)]
        return int(found["place"]) if (found["frame"], found["label"]) == (frame, self.label) else None

    @property
    def agreeing(self) -> Sightings:
        """The sightings under its own label, or all of them if a hint has overruled each."""
        own: Sightings = self.sightings[self.sightings["label"] == self.label]
        return own if len(own) else self.sightings


class Cast:
    """A video's tracks, each kind in the order of its first frames, and the part that they play in each frame."""

    def __init__(self, hands: Sightings, objects: Sightings, times: Floats, options: Options) -> None:
        self._times, self._durations = times, durations(times)
        self.hands = self._appearances(hands)
        if options.hand != "auto":
            self.hands += self._asserted(hands, self._coverage(self.hands) == 0)
        self.hands.sort(key=lambda track: (track.frames.start, -self._lead(track)))
        self._choose_sides(options)
        self.shown = self._choose_shown(options)  # (T, max_hands): places in `hands`, the main one first, or NOBODY

        self.objects = [named for track in self._appearances(objects) for named in self._split_by_name(track)]
        self.held = self._choose_held()  # (T, max_hands): places in `objects` for each of `shown`, or NOBODY
        if options.object not in ("auto", "none"):
            for track in self._asserted(objects, self.held[:, 0] == NOBODY):
                self.held[track.frames.start : track.frames.stop, 0] = len(self.objects)
                self.objects.append(track)

    def side(self, hand: int) -> Side:
        return SIDES[self.hands[hand].label]

    def _appearances(self, sightings: Sightings) -> list[Track]:
        """Short gaps in each trail are bridged, and short sightings dropped."""
        tracks = []
        by_trail = sightings[np.argsort(sightings["trail"], kind="stable")]
        for _, rows in runs(by_trail["trail"]):
            trail = by_trail[rows.start : rows.stop]
            ends = self._times[trail["frame"][[0, -1]]] + (-LONGEST_GAP, LONGEST_GAP)
            first, last = np.searchsorted(self._times, ends).tolist()
            around = np.arange(max(first - 1, 0), min(last + 1, len(self._times)))
            for present, run in runs(steady(np.isin(around, trail["frame"]), self._durations[around], PRESENCE_SWITCH)):
                if present:
                    tracks.append(_part(trail, range(around[run.start], around[run.stop - 1] + 1)))
        return sorted(tracks, key=lambda track: track.frames.start)

    def _asserted(self, sightings: Sightings, missing: NDArray[np.bool_]) -> list[Track]:
        """Tracks, however short, for the frames (T,) that lack what a hint says is there."""
        told = sightings[(sightings["place"] == 0) & missing[sightings["frame"]]]
        trails = np.full(len(self._times), NO_TRAIL)
        trails[told["frame"]] = told["trail"]
        return [_part(told, run) for trail, run in runs(trails) if trail != NO_TRAIL]

    def _coverage(self, tracks: Sequence[Track]) -> Ints:
        """How many of `tracks` each frame (T,) has."""
        counts = np.zeros(len(self._times), int)
        for track in tracks:
            counts[track.frames.start : track.frames.stop] += 1
        return counts

    def _lead(self, track: Track) -> float:
        """The share of its first frames in which the model made it the main hand."""
        times = self._times[track.sightings["frame"]]
        return float(np.mean(track.sightings["place"][times < times[0] + FIRST_IMPRESSION] == 0))

    def _choose_sides(self, options: Options) -> None:
        """Each side is a vote. `hand` overrules a track only if no hand of that side is seen beside it."""
        alone = self._coverage(self.hands) == 1
        for track in self.hands:
            votes = track.sightings
            forced = alone[votes["frame"]] & (options.hand != "auto")
            weights = (votes["confidence"] + FAINT) * np.where(forced, FAINT, 1)
            track.label = int(np.bincount(votes["label"], weights).argmax())
        if options.hand != "auto":
            wanted = SIDES.index(options.hand)
            covered = self._coverage([track for track in self.hands if track.label == wanted])
            for track in self.hands:
                beside = covered[track.frames.start : track.frames.stop]
                if not beside.any() or (options.hand_box and _is_boxed(track)):
                    track.label = wanted
                    beside += 1

    def _choose_shown(self, options: Options) -> Ints:
        """A hand keeps its rank while it stays. Only one that a hint asks for comes before it."""
        shown = np.full((len(self._times), options.max_hands), NOBODY, np.int32)
        hinted = [
            (bool(options.hand_box and _is_boxed(track)), SIDES[track.label] == options.hand) for track in self.hands
        ]
        ranked: list[int] = []
        entered = 0
        for frame, row in enumerate(shown):
            while entered < len(self.hands) and self.hands[entered].frames.start == frame:
                ranked.append(entered)
                entered += 1
            ranked = sorted((i for i in ranked if frame in self.hands[i].frames), key=hinted.__getitem__, reverse=True)
            row[: len(ranked)] = ranked[: len(row)]
        return shown

    def _split_by_name(self, track: Track) -> list[Track]:
        votes = track.sightings
        names = self._steadied(track, votes["label"], votes["confidence"] + FAINT, NAME_SWITCH)
        return [_part(votes, track.frames[run.start : run.stop], name) for name, run in runs(names)]

    def _choose_held(self) -> Ints:
        """A frame without hands shows the object that has been there longest."""
        trails = np.full(self.shown.shape, NO_TRAIL, np.int32)
        for number, track in enumerate(self.hands):
            rows = slice(track.frames.start, track.frames.stop)
            holds = self._steadied(track, track.sightings["held"], 1, PRESENCE_SWITCH)
            np.copyto(trails[rows], holds[:, None], "unsafe", self.shown[rows] == number)
        held = np.full(self.shown.shape, NOBODY, np.int32)
        for number, track in enumerate(self.objects):
            rows = slice(track.frames.start, track.frames.stop)
            held[rows][trails[rows] == track.sightings["trail"][0]] = number
            held[rows, 0][(self.shown[rows, 0] == NOBODY) & (held[rows, 0] == NOBODY)] = number
        return held

    def _steadied(self, track: Track, labels: Ints, weights: Floats | float, switch: float) -> Ints:
        """A label for each of the track's frames, from one for each of its sightings."""
        frames = track.sightings["frame"]
        all_labels, all_weights = np.zeros(len(track.frames), int), np.zeros(len(track.frames))
        all_labels[frames - track.frames.start] = labels
        all_weights[frames - track.frames.start] = weights * self._durations[frames]
        return steady(all_labels, all_weights, switch)


def runs(labels: NDArray[Any]) -> Iterator[tuple[int, range]]:
    """Each stretch of equal labels (N,), with its indices."""
    start = 0
    for label, group in groupby(labels):
        indices = range(start, start + sum(1 for _ in group))
        yield int(label), indices
        start = indices.stop


def steady(labels: NDArray[Any], weights: Floats, switch: float) -> NDArray[Any]:
    """The labels (N,) that agree with the most weight, when each change of label costs `switch` (Viterbi)."""
    choices = np.unique(labels[weights > 0])
    scores, origins = np.zeros(len(choices)), np.empty((len(labels), len(choices)), np.int32)
    for origin, label, weight in zip(origins, labels, weights, strict=True):
        origin[:] = np.where(scores >= scores.max() - switch, np.arange(len(choices)), scores.argmax())
        scores = np.maximum(scores, scores.max() - switch) + weight * (choices == label)
    path = np.full(len(labels), scores.argmax())
    for index in range(len(labels) - 1, 0, -1):
        path[index - 1] = origins[index, path[index]]
    return choices[path]


def _part(sightings: Sightings, frames: range, label: int | None = None) -> Track:
    """The track of those `sightings` that lie in `frames`, under the first one's label unless it is given."""
    own = sightings[slice(*np.searchsorted(sightings["frame"], [frames.start, frames.stop]))]
    return Track(frames, own, int(own["label"][0]) if label is None else label)


def _is_boxed(track: Track) -> bool:
    """Whether it is the hand that `hand_box` points at: the main one of the first frame."""
    return bool(track.sightings["frame"][0] == track.sightings["place"][0] == 0)
