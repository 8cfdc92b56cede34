"""Decide, from a whole video, where there is a hand, which side it is, and which object is held."""

from collections.abc import Hashable, Iterator, Sequence
from itertools import groupby, pairwise
from typing import TypeVar

import numpy as np
from scipy.ndimage import median_filter

from handhold.arrays import Floats
from handhold.results import Prediction, Side

PRESENCE_SWITCH = 0.15  # seconds of evidence that it takes to appear or vanish; a gap costs two switches
NAME_SWITCH = 1.0  # and to become another object

_Label = TypeVar("_Label", bound=Hashable)


def runs(labels: Sequence[_Label]) -> Iterator[tuple[_Label, range]]:
    """Each stretch of equal labels, with its frames."""
    start = 0
    for label, group in groupby(labels):
        frames = range(start, start + len(list(group)))
        yield label, frames
        start = frames.stop


def steady(labels: Sequence[_Label], weights: Sequence[float], switch: float) -> list[_Label]:
    """The labels that agree with the most weight, when each change of label costs `switch` (Viterbi)."""
    choices = list(dict.fromkeys(label for label, weight in zip(labels, weights, strict=True) if weight > 0))
    scores = np.zeros(len(choices))
    origins = []
    for label, weight in zip(labels, weights, strict=True):
        origins.append(np.where(scores >= scores.max() - switch, np.arange(len(choices)), scores.argmax()))
        scores = np.maximum(scores, scores.max() - switch) + [weight * (choice == label) for choice in choices]
    path = [int(scores.argmax())]
    for origin in origins[:0:-1]:
        path.append(origin[path[-1]])
    return [choices[index] for index in reversed(path)]


def hand_tracks(predictions: Sequence[Prediction], fps: float) -> list[tuple[Side, range]]:
    """The side and frames of each unbroken appearance of one hand. Short gaps are bridged, short sightings dropped."""
    tracks = []
    for frames in _present([p.hand is not None for p in predictions], fps):
        seen = {i: hand for i in frames if (hand := predictions[i].hand)}
        for part in _split_at_jumps(frames, {i: hand.joints_2d for i, hand in seen.items()}):
            hands = [seen[i] for i in part if i in seen]
            lead = sum(hand.confidence if hand.side == "right" else -hand.confidence for hand in hands)
            side: Side = "right" if lead >= 0 else "left"
            tracks.append((side, part))
    return tracks


def object_tracks(predictions: Sequence[Prediction], fps: float) -> list[tuple[str, range]]:
    """The name and frames of each unbroken appearance of one object."""
    tracks = []
    for frames in _present([p.object is not None for p in predictions], fps):
        seen = [predictions[i].object for i in frames]
        weights = [held.confidence + 1e-6 if held else 0 for held in seen]
        names = steady([held.name if held else "" for held in seen], weights, NAME_SWITCH * fps)
        for name, run in runs(names):
            named = frames[run.start : run.stop]
            points = {
                i: predictions[i].camera.project(held.vertices[::20]) for i in named if (held := predictions[i].object)
            }
            tracks += [(name, part) for part in _split_at_jumps(named, points)]
    return tracks


def _present(seen: list[bool], fps: float) -> list[range]:
    return [frames for present, frames in runs(steady(seen, [1] * len(seen), PRESENCE_SWITCH * fps)) if present]


def _split_at_jumps(frames: range, seen: dict[int, Floats]) -> list[range]:
    """Split where the pixels (N, 2) seen in some of `frames` move by more than their width and stay: at a cut, say."""
    points = np.array(list(seen.values()))
    centres = median_filter(points.mean(axis=1), size=(7, 1), mode="mirror")
    width = np.median(np.ptp(points, axis=1).max(axis=1))
    jumps = np.array(list(seen))[1:][np.linalg.norm(np.diff(centres, axis=0), axis=1) > width]
    return [range(start, stop) for start, stop in pairwise([frames.start, *jumps.tolist(), frames.stop])]
