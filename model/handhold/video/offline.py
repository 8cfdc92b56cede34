"""Track a whole video: the live tracker's pass over the frames, and then a second that knows how each track ends."""

from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

from numpy.typing import ArrayLike

from handhold.arrays import Floats, Pixels
from handhold.errors import InputError
from handhold.pipeline.estimates import Search
from handhold.results import Interaction, Prediction
from handhold.timeline import (
    Timed,
    TimedPredictions,
    TrackedHand,
    TrackedPrediction,
    frame_times,
    hand_id,
    with_interactions,
)
from handhold.video.prediction_file import PredictionFile
from handhold.video.reading import Video
from handhold.video.smoothing import smooth_video
from handhold.video.tracker import LocalModel, Model, Tracker
from handhold.video.tracks import HandTrack, ObjectTrack, Track

_Item = TypeVar("_Item")


def track(
    model: Model,
    frames: Iterable[Pixels],
    fps: float | None = None,
    batch_size: int = 8,
    on_frames: Callable[[int], object] = lambda count: None,
    *,
    times: ArrayLike | None = None,
    **options: Any,
) -> TimedPredictions:
    """All of `iter_track`, as a list that knows its `times`."""
    predictions = list(iter_track(model, frames, fps, batch_size, on_frames, times=times, **options))
    own_rate = frames.fps if isinstance(frames, Timed) else None
    return TimedPredictions(predictions, frame_times(len(predictions), fps, times, frames), fps or own_rate)


def iter_track(
    model: Model,
    frames: Iterable[Pixels],
    fps: float | None = None,
    batch_size: int = 8,
    on_frames: Callable[[int], object] = lambda count: None,
    *,
    times: ArrayLike | None = None,
    progress_file: Path | None = None,
    **options: object,
) -> Iterator[TrackedPrediction]:
    """One prediction for each frame, in which each hand keeps its id, side, size and object, and moves smoothly.

    `frames` is read more than once, so pass a `Video` or a list. A list needs `fps`, or `times` (T,) in seconds. A
    `Video` has its own times, which an `fps` other than its own speeds up or slows down.

    `options` are those of `predict`, with `hand_box` in the first frame. A `Client` is sent `batch_size` frames at
    once. `on_frames` is told how many more the first, slower pass has finished. That pass is kept in a temporary file,
    or in `progress_file`, from which a later call with the same arguments goes on.
    """
    if isinstance(frames, Iterator):
        raise TypeError("The frames are read at least twice: pass a Video or a list, not an iterator.")
    if batch_size < 1:
        raise InputError("invalid_option", f"`batch_size` must be above zero; got {batch_size}.", "batch_size")
    count = len(frames.times) if isinstance(frames, Timed) else sum(1 for _ in frames)
    passes = _Passes(model, frames, frame_times(count, fps, times, frames), options)
    with ExitStack() as stack:
        path = progress_file or Path(stack.enter_context(TemporaryDirectory()), "answers")
        answers = stack.enter_context(PredictionFile(path))
        passes.first(answers, batch_size, on_frames)
        yield from passes.second(answers)


def batches(items: Iterable[_Item], size: int) -> Iterator[list[_Item]]:
    remaining = iter(items)
    while batch := list(islice(remaining, size)):
        yield batch


class _Passes:
    """Both pass the same answers through `Tracks`, so a track has the same id in each."""

    def __init__(self, model: Model, frames: Iterable[Pixels], times: Floats, options: dict[str, object]) -> None:
        self._model, self._frames, self._times, self._options = model, frames, times, options
        self._hands: dict[int, HandTrack] = {}  # those that are kept, by id, as they are after their last frame
        self._objects: dict[int, ObjectTrack] = {}
        self._frames_by_side: defaultdict[tuple[int, str], array[int]] = defaultdict(lambda: array("i"))

    def first(self, answers: PredictionFile, batch_size: int, on_frames: Callable[[int], object]) -> None:
        """Add the frames that `answers` lacks. Those that it has bring the tracker back to where it stopped."""
        tracker = self._tracker()
        for index, answer in enumerate(answers):
            self._note(tracker, index, answer)
        if answers:
            on_frames(len(answers))
        remaining = islice(self._frames, len(answers), None)
        for answer in self._predictions(tracker, remaining, iter(self._times[len(answers) :].tolist()), batch_size):
            answers.append(answer)
            self._note(tracker, len(answers) - 1, answer)
            on_frames(1)

    def second(self, answers: PredictionFile) -> Iterator[TrackedPrediction]:
        tracker = self._tracker()
        hand_ids, object_ids = _from_one(self._hands), _from_one(self._objects)
        ranks = {hand_ids[id]: tracker.tracks.rank(track) for id, track in self._hands.items()}
        sizes = {hand_ids[id]: track.size for id, track in self._hands.items()}
        corrected = (_renumbered(one, hand_ids, object_ids) for one in self._in_hindsight(tracker, answers))
        gap = tracker.config.tracking.longest_gap
        smoothed = smooth_video(corrected, self._times, sizes, gap, tracker.config.smoothing)
        for prediction, time in zip(smoothed, self._times.tolist(), strict=True):
            parts = prediction.interactions
            if prediction.hand:
                parts.sort(key=lambda part: ranks[hand_id(part.hand, 0) if part.hand else 0])
            yield tracker.complete(with_interactions(prediction, parts[: tracker.options.max_hands]), time)

    def _tracker(self) -> Tracker:
        tracker = Tracker(self._model, **self._options)
        tracks = tracker.tracks
        tracks.search_interval = min(tracks.search_interval, tracker.config.tracking.offline_search_interval)
        tracks.regular_search = Search.FULL
        return tracker

    def _predictions(
        self, tracker: Tracker, frames: Iterator[Pixels], times: Iterator[float], batch_size: int
    ) -> Iterator[Prediction]:
        """The caller gives each to `tracker.tracks` before it asks for the next."""
        is_local = isinstance(self._model, LocalModel)
        for frame in frames if is_local else islice(frames, 1):  # `hand_box` is for the first frame alone
            yield tracker.predict(frame, next(times))
        for batch in batches(frames, batch_size):
            for frame, answer in zip(batch, self._model.predict(batch, **tracker.search_options()), strict=True):
                yield tracker.redirected(answer, frame, next(times))

    def _note(self, tracker: Tracker, index: int, answer: Prediction) -> None:
        """Keep each track that has lasted, and whatever the options say is there."""
        tracks, options = tracker.tracks, tracker.options
        tracked = tracks.update(answer, float(self._times[index]))
        shortest = min(tracker.config.tracking.shortest_appearance, (self._times[-1] - self._times[0]) / 2)

        def has_lasted(track: Track) -> bool:
            return bool(track.last_seen - track.first_seen >= shortest)

        for place, part in enumerate(tracked.interactions):
            if isinstance(part.hand, TrackedHand):
                self._frames_by_side[part.hand.id, part.hand.side].append(index)
                is_told = place == 0 and (options.hand != "auto" or (options.hand_box and index == 0))
                if is_told or has_lasted(tracks.hands[part.hand.id]):
                    self._hands[part.hand.id] = tracks.hands[part.hand.id]
            if part.object and (part.object.name == options.object or has_lasted(tracks.objects[part.object.id])):
                self._objects[part.object.id] = tracks.objects[part.object.id]

    def _in_hindsight(self, tracker: Tracker, answers: PredictionFile) -> Iterator[Prediction]:
        """Each frame with only the tracks that are kept. A hand whose side is outvoted is predicted again."""
        mirrored = {
            index
            for (id, side), indices in self._frames_by_side.items()
            if id in self._hands and side != self._hands[id].side
            for index in indices
        }
        pictures = self._pick(mirrored)
        for index, answer in enumerate(answers):
            tracked = tracker.tracks.update(answer, float(self._times[index]))
            frame, parts = next(pictures) if index in mirrored else None, []
            for place, part in enumerate(tracked.interactions):
                thing = self._objects.get(part.object.id) if part.object else None
                part = replace(part, object=thing.in_hindsight(part.object) if thing and part.object else None)
                track = self._hands.get(hand_id(part.hand, place)) if part.hand else None
                if track and part.hand and part.hand.side != track.side:
                    assert frame is not None
                    part = _with_side(tracker, frame, tracked, place, part, track)
                parts.append(part if track else replace(part, hand=None, contact=None))
            yield with_interactions(tracked, [part for part in parts if part.hand] or parts[:1])

    def _pick(self, indices: set[int]) -> Iterator[Pixels]:
        if isinstance(self._frames, Video):
            return self._frames.pick(sorted(indices))
        return (pixels for index, pixels in enumerate(self._frames) if index in indices)


def _with_side(
    tracker: Tracker, frame: Pixels, tracked: Prediction, place: int, part: Interaction, track: HandTrack
) -> Interaction:
    """The model is told the hand's object too, which bears on its depth. That object's pose stays as it is."""
    assert part.hand
    told = replace(
        tracker.options,
        max_hands=1,
        hand=track.side,
        object=(part.object.name or "unknown") if part.object else "none",
        wrist_depth=None if place else tracker.options.wrist_depth,
    )
    again = tracker.ask_about(frame, part.hand, tracked.camera, **vars(told))
    assert again.hand
    return Interaction(TrackedHand(**vars(again.hand), id=track.id), part.object, again.contact or part.contact)


def _from_one(ids: Iterable[int]) -> dict[int, int]:
    return {id: number for number, id in enumerate(sorted(ids), 1)}


def _renumbered(tracked: Prediction, hand_ids: dict[int, int], object_ids: dict[int, int]) -> Prediction:
    """Tracks that were dropped leave no holes among the ids."""
    parts = [
        Interaction(
            replace(part.hand, id=hand_ids[part.hand.id]) if isinstance(part.hand, TrackedHand) else None,
            part.object and replace(part.object, id=object_ids[part.object.id]),
            part.contact,
        )
        for part in tracked.interactions
    ]
    return with_interactions(tracked, parts)
