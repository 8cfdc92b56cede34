"""What a sequence of predictions has and a single one lacks: times, hands that are known again, and events."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from handhold.arrays import Floats
from handhold.errors import InputError
from handhold.results import Hand, Interaction, Prediction

DEFAULT_FPS = 30.0  # where nothing tells the rate


@dataclass(frozen=True)
class TrackedHand(Hand):
    id: int  # counts from 1 within one video, and stays with one hand for as long as it is in view


@dataclass(frozen=True)
class Event:
    type: Literal["grasp", "release"]
    hand: int  # ids
    object: int
    time: float  # seconds: when it happened, which is a little before the frame that reports it


@dataclass(frozen=True)
class TrackedPrediction(Prediction):
    """Its hands are `TrackedHand`s."""

    events: list[Event] = field(default_factory=list)


def with_interactions(prediction: Prediction, parts: Sequence[Interaction]) -> Prediction:
    """`prediction` with `parts` in place of its own. The first is the main one."""
    main = parts[0] if parts else Interaction(None, None, None)
    return replace(prediction, hand=main.hand, object=main.object, contact=main.contact, others=list(parts[1:]))


def hand_id(hand: Hand, place: int) -> int:
    """A tracked hand's id. Any other is known only by its `place` in `Prediction.interactions`."""
    return hand.id if isinstance(hand, TrackedHand) else place + 1


class Timed(ABC):
    """Frames, or their predictions, that know their own times."""

    fps: float  # the mean rate

    @property
    @abstractmethod
    def times(self) -> Floats:
        """Each frame's seconds (T,), which rise strictly."""


class TimedPredictions(list[Prediction], Timed):
    def __init__(self, predictions: Iterable[Prediction], times: Floats, fps: float | None) -> None:
        super().__init__(predictions)
        self._times, self.fps = times, fps or mean_rate(times)

    @property
    def times(self) -> Floats:
        return self._times


def mean_rate(times: Floats) -> float:
    """Frames a second."""
    return float((len(times) - 1) / (times[-1] - times[0])) if len(times) > 1 else DEFAULT_FPS


def frame_times(count: int, fps: float | None, times: ArrayLike | None, frames: object = None) -> Floats:
    """The seconds (count,) of each frame: `times`, or else those of `frames` if it is `Timed`, or else even steps.

    An `fps` other than their own speeds `Timed` frames up or slows them down.
    """
    is_timed = times is not None or isinstance(frames, Timed)
    if not (is_timed if fps is None else 0 < fps < np.inf):
        raise InputError("invalid_option", f"Give `times`, or an `fps` above zero; got {fps}.", "fps")
    if times is None:
        own, rate = (frames.times, frames.fps) if isinstance(frames, Timed) else (np.arange(count), 1.0)
        times = own / ((fps or rate) / rate)
    seconds = np.asarray(times, np.float64)
    if seconds.shape != (count,) or not np.isfinite(seconds).all() or (np.diff(seconds) <= 0).any():
        raise InputError("invalid_option", f"`times` must be {count} rising numbers, one for each frame.", "times")
    return seconds


class Slots:
    """Numbers the things in each frame of a sequence from 0, for a format's columns or nodes.

    A thing keeps its slot while it stays. A new one takes the first free slot that was made for its kind.
    """

    def __init__(self) -> None:
        self.kinds: list[Hashable] = []  # of each slot
        self._taken: dict[tuple[int, Hashable], int] = {}

    def assign(self, things: Sequence[tuple[int, Hashable]]) -> list[int]:
        """The slot of each of the next frame's things, which are an id and a kind."""
        self._taken = {thing: slot for thing, slot in self._taken.items() if thing in things}
        for thing in things:
            if thing not in self._taken:
                fitting = (slot for slot, kind in enumerate(self.kinds) if kind == thing[1])
                self._taken[thing] = next((s for s in fitting if s not in self._taken.values()), len(self.kinds))
                if self._taken[thing] == len(self.kinds):
                    self.kinds.append(thing[1])
        return [self._taken[thing] for thing in things]
