"""Predict every frame, ask again where a frame disagrees with the rest, and smooth the result."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from itertools import islice, tee
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Protocol, TypeVar, overload

import numpy as np
from numpy.typing import ArrayLike

from handhold.arrays import Floats, Pixels
from handhold.bundle.templates import Template
from handhold.errors import InputError
from handhold.geometry.contact import template_of
from handhold.images import ImageSource
from handhold.options import Box, Options, parse_options
from handhold.results import Camera, Contact, Hand, HeldObject, Interaction, Prediction
from handhold.timeline import Timed, TimedPredictions, TrackedHand, frame_times, hand_id
from handhold.video.association import associate
from handhold.video.reading import Video
from handhold.video.settling import is_spoilt, settled
from handhold.video.smoothing import smoothed
from handhold.video.spool import Spool
from handhold.video.tracks import NOBODY, Cast, Track

SKIN = 0.1  # of a hand's width: how far it reaches beyond its joints
CONTACT_NEIGHBOURS = 2  # frames to each side that say whether a hand was touching before it was smoothed

_Item = TypeVar("_Item")


class Model(Protocol):
    """What `Predictor` and `Client` have in common."""

    @property
    def objects(self) -> Mapping[str, Template]: ...
    @overload
    def predict(self, image: ImageSource, **options: Any) -> Prediction: ...
    @overload
    def predict(self, image: list[Any], **options: Any) -> list[Prediction]: ...
    def contact(self, hand: Hand, held: HeldObject, threshold: float, /) -> Contact: ...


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
    spool: Path | None = None,
    **options: object,
) -> Iterator[Prediction]:
    """One prediction for each frame, in which each hand keeps its id, side, size and object, and moves smoothly.

    `frames` is read more than once, so pass a `Video` or a list. A list needs `fps`, or `times` (T,) in seconds. A
    `Video` has its own times, which an `fps` other than its own speeds up or slows down.

    `options` are those of `predict`, with `hand_box` in the first frame. `on_frames` is told of each batch that the
    first, slower pass finishes. That pass is kept in a temporary file, or in `spool`, from which a later call with the
    same arguments goes on.
    """
    if isinstance(frames, Iterator):
        raise TypeError("The frames are read at least twice: pass a Video or a list, not an iterator.")
    if batch_size < 1:
        raise InputError("invalid_option", f"`batch_size` must be above zero; got {batch_size}.", "batch_size")
    if times is None and (fps is not None or not isinstance(frames, Timed)):
        frame_times(0, fps, None)  # Refuse a bad rate before the work, not after it.
    checked = parse_options(options, list(model.objects))
    with ExitStack() as stack:
        seen = stack.enter_context(Spool(spool or Path(stack.enter_context(TemporaryDirectory()), "seen")))
        if not seen and checked.hand_box:
            seen.extend(model.predict(frame, **asdict(_widened(checked))) for frame in islice(frames, 1))
        predict_remaining(model, frames, seen, replace(_widened(checked), hand_box=None), batch_size, on_frames)
        if not seen:
            return
        yield from _Tracking(model, frames, seen, frame_times(len(seen), fps, times, frames), checked).results()


def predict_remaining(
    model: Model,
    frames: Iterable[Pixels],
    seen: Spool,
    options: Options,
    batch_size: int,
    on_frames: Callable[[int], object],
) -> None:
    """Add to `seen` the frames that it lacks, each predicted on its own. `on_frames` hears of the others first."""
    if seen:
        on_frames(len(seen))
    for batch in batches(islice(frames, len(seen), None), batch_size):
        seen.extend(model.predict(batch, **asdict(options)))
        on_frames(len(batch))


def batches(items: Iterable[_Item], size: int) -> Iterator[list[_Item]]:
    remaining = iter(items)
    while batch := list(islice(remaining, size)):
        yield batch


def _widened(options: Options) -> Options:
    """Search for more hands than are wanted, so that the one being followed is not lost to a more confident one."""
    return replace(options, max_hands=max(options.max_hands, Options.max_hands))


class _Tracking:
    """The passes after the first, whose answers are `seen`."""

    def __init__(self, model: Model, frames: Iterable[Pixels], seen: Spool, times: Floats, options: Options) -> None:
        self._model, self._frames, self._seen, self._times, self._options = model, frames, seen, times, options
        self._names = list(model.objects)
        self._cast = self._decide()
        if options.wrist_depth or options.object in model.objects:
            self._redirect_hints()

    def results(self) -> Iterator[Prediction]:
        templates = list(self._model.objects.values())
        steady = smoothed(self._rough(), self._cast, self._times, templates, self._options.wrist_depth)
        for prediction, nearby in _with_neighbours(steady, CONTACT_NEIGHBOURS):
            yield self._in_contact(prediction, nearby)

    def _decide(self) -> Cast:
        return Cast(*associate(self._seen, self._times, self._names), self._times, self._options)

    def _redirect_hints(self) -> None:
        """`object` and `wrist_depth` went to each frame's own main hand. Where that is not the video's, ask again."""
        mains = {frame: self._cast.hands[main] for frame, main in enumerate(self._cast.shown[:, 0]) if main != NOBODY}
        misled = [frame for frame, main in mains.items() if main.place(frame) != 0]
        for frame, pixels in zip(misled, self._pick(misled), strict=True):
            box = self._box(mains[frame], frame, self._seen[frame].camera)
            told = replace(_widened(self._options), hand=self._cast.side(self._cast.shown[frame, 0]), hand_box=box)
            self._seen[frame] = self._model.predict(pixels, **asdict(told))
        if misled:
            self._cast = self._decide()

    def _rough(self) -> Iterator[Prediction]:
        """Each frame with the hands and objects that the cast gives it, under their ids."""
        doubted = [frame for frame in range(len(self._seen)) if not self._is_confirmed(frame)]
        pictures, is_doubted = self._pick(doubted), set(doubted)
        for frame, answer in enumerate(self._seen):
            yield self._recast(frame, answer, next(pictures) if frame in is_doubted else None)

    def _recast(self, frame: int, answer: Prediction, pixels: Pixels | None) -> Prediction:
        """`pixels` are needed unless the frame is confirmed. Two hands on one object get the same pose of it."""
        parts, objects = [], dict[int, HeldObject | None]()
        for hand, held in self._roles(frame):
            part = _sighted(answer, self._cast.hands, hand, frame)
            thing = objects.get(held) or _sighted(answer, self._cast.objects, held, frame).object
            if (hand != NOBODY and not part.hand) or (held != NOBODY and not thing):
                assert pixels is not None
                part = self._ask_again(pixels, frame, answer.camera, hand, held)
                thing = thing or part.object
            objects[held] = thing and replace(thing, id=held + 1)
            tracked = TrackedHand(**vars(part.hand), id=hand + 1) if part.hand and hand != NOBODY else None
            parts.append(Interaction(tracked, objects[held], part.contact))
        return _composed(answer, parts)

    def _roles(self, frame: int) -> list[tuple[int, int]]:
        """The places in the cast of each hand and its object. The main pair comes first, even if it is NOBODY."""
        main, *others = zip(self._cast.shown[frame].tolist(), self._cast.held[frame].tolist(), strict=True)
        return [main, *(role for role in others if role[0] != NOBODY)]

    def _is_confirmed(self, frame: int) -> bool:
        return all(
            number == NOBODY or tracks[number].place(frame) is not None
            for role in self._roles(frame)
            for tracks, number in zip((self._cast.hands, self._cast.objects), role, strict=True)
        )

    def _ask_again(self, pixels: Pixels, frame: int, camera: Camera, hand: int, held: int) -> Interaction:
        """Tell the model where one hand is, its side and its object, and have it look at nothing else."""
        told = replace(
            self._options,
            max_hands=1,
            hand="auto" if hand == NOBODY else self._cast.side(hand),
            hand_box=None if hand == NOBODY else self._box(self._cast.hands[hand], frame, camera),
            object="none" if held == NOBODY else self._names[self._cast.objects[held].label],
            wrist_depth=self._options.wrist_depth if hand == self._cast.shown[frame, 0] else None,
        )
        return self._model.predict(pixels, **asdict(told)).interactions[0]

    def _box(self, hand: Track, frame: int, camera: Camera) -> Box:
        """Where the hand is in `frame`, between its sightings. At least a pixel of it lies in the searched area."""
        after = bisect_left(hand.sightings["frame"], frame)
        near = hand.sightings[max(after - 1, 0) : after + 1]
        box = np.array([np.interp(self._times[frame], self._times[near["frame"]], edge) for edge in near["box"].T])
        margin = SKIN * (box[2:] - box[:2]).max()
        size = camera.width, camera.height
        first, last = np.clip(np.reshape(self._options.box or (0, 0, *size), (2, 2)), 0, size)
        start = np.clip(np.floor(box[:2] - margin), first, last - 1)
        x0, y0, x1, y1 = np.r_[start, np.clip(np.ceil(box[2:] + margin), start + 1, last)].astype(int).tolist()
        return x0, y0, x1, y1

    def _pick(self, indices: Sequence[int]) -> Iterator[Pixels]:
        if isinstance(self._frames, Video):
            return self._frames.pick(indices)
        wanted = set(indices)
        return (pixels for index, pixels in enumerate(self._frames) if index in wanted)

    def _in_contact(self, prediction: Prediction, nearby: Sequence[Prediction]) -> Prediction:
        """Measure each smoothed hand's contact. `nearby` still hold the contacts from before smoothing."""
        parts, placed = [], dict[int, HeldObject]()
        for place, part in enumerate(prediction.interactions):
            if not (part.hand and part.object):
                parts.append(replace(part, contact=None))
                continue
            shared = part.object.id in placed
            own = self._measured(_composed(prediction, [replace(part, object=placed.get(part.object.id, part.object))]))
            before = [
                other.contact
                for near in nearby
                for rank, other in enumerate(near.interactions)
                if other.hand and other.contact and hand_id(other.hand, rank) == hand_id(part.hand, place)
            ]
            if own.contact and is_spoilt(own.contact, before):
                depth = None if place else self._options.wrist_depth
                own = self._measured(settled(own, template_of(part.object, self._model.objects), depth, shared))
            assert own.object
            parts.append(replace(own.interactions[0], object=placed.setdefault(own.object.id, own.object)))
        return _composed(prediction, parts)

    def _measured(self, prediction: Prediction) -> Prediction:
        assert prediction.hand and prediction.object
        contact = self._model.contact(prediction.hand, prediction.object, self._options.contact_threshold)
        return replace(prediction, contact=contact)


def _sighted(answer: Prediction, tracks: Sequence[Track], number: int, frame: int) -> Interaction:
    """The part of a frame's answer that shows one of `tracks`; an empty one if none does."""
    place = None if number == NOBODY else tracks[number].place(frame)
    return Interaction(None, None, None) if place is None else answer.interactions[place]


def _composed(answer: Prediction, parts: Sequence[Interaction]) -> Prediction:
    """`answer` with these interactions, of which the first is the main one."""
    others = sorted(
        (part for part in parts[1:] if part.hand), key=lambda part: -(part.hand.confidence if part.hand else 0)
    )
    return replace(answer, **vars(parts[0]), others=others)


def _with_neighbours(items: Iterable[_Item], reach: int) -> Iterator[tuple[_Item, list[_Item]]]:
    """Each item, with those at most `reach` places from it, itself included."""
    current, ahead = tee(items)
    window = list(islice(ahead, reach))
    for index, item in enumerate(current):
        window = [*window[index > reach :], *islice(ahead, 1)]
        yield item, window
