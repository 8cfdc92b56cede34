"""Follow a hand through frames, ask again where a frame disagrees with the rest, and smooth the result."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import asdict, replace
from itertools import islice
from typing import Any, Protocol, TypeVar, overload

import numpy as np

from handhold.arrays import Pixels
from handhold.bundle.templates import Template
from handhold.errors import InputError
from handhold.images import ImageSource
from handhold.options import Box, Options, parse_options
from handhold.results import Contact, Hand, HeldObject, Prediction
from handhold.video.labels import hand_tracks, object_tracks
from handhold.video.settling import is_spoilt, settled
from handhold.video.smoothing import smooth_hands, smooth_objects

BOX_LIFETIME = 0.3  # seconds that one box is used for at most
BOX_MARGIN = 0.75  # hand widths around the hand and the object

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
    fps: float,
    batch_size: int = 8,
    on_frames: Callable[[int], object] = lambda count: None,
    **options: object,
) -> list[Prediction]:
    """One prediction for each frame, with a steady hand size, side and object, and smooth motion.

    `frames` is read twice, so pass a `Video` or a list. `options` are those of `predict`; a `box` turns following off.
    `on_frames` is told of each batch that the first, slower pass finishes.
    """
    if isinstance(frames, Iterator):
        raise TypeError("The frames are read twice: pass a Video or a list, not an iterator.")
    if not (0 < fps < np.inf and batch_size >= 1):
        raise InputError("invalid_option", f"`fps` and `batch_size` must be above zero; got {fps} and {batch_size}.")
    checked = parse_options(options, list(model.objects))
    followed = []
    for batch in _follow(model, frames, max(1, min(batch_size, round(BOX_LIFETIME * fps))), checked):
        followed += batch
        on_frames(len(batch))
    if not followed:
        return []
    predictions = [prediction for prediction, _ in followed]
    hand_runs, object_runs = hand_tracks(predictions, fps), object_tracks(predictions, fps)
    sides = {index: side for side, run in hand_runs for index in run}
    names = {index: name for name, run in object_runs for index in run}
    for index, (frame, (seen, box)) in enumerate(zip(frames, followed, strict=False)):
        side, name = sides.get(index), names.get(index)
        if side not in (None, seen.hand and seen.hand.side) or name not in (None, seen.object and seen.object.name):
            told = replace(checked, hand=side or "auto", object=name or "none", box=box)
            predictions[index] = model.predict(frame, **asdict(told))

    hands: dict[int, Hand] = {}
    for _, run in hand_runs:
        rough = [hand for index in run if (hand := predictions[index].hand)]
        hands.update(zip(run, smooth_hands(rough, predictions[0].camera, fps, checked.wrist_depth), strict=True))
    objects: dict[int, HeldObject] = {}
    for name, run in object_runs:
        poses = [held for index in run if (held := predictions[index].object)]
        objects.update(zip(run, smooth_objects(poses, model.objects[name], fps), strict=True))

    def measured(result: Prediction) -> Prediction:
        hand, held = result.hand, result.object
        return replace(result, contact=model.contact(hand, held, checked.contact_threshold) if hand and held else None)

    results = []
    for index, prediction in enumerate(predictions):
        result = measured(replace(prediction, hand=hands.get(index), object=objects.get(index)))
        before = [near.contact for near in predictions[max(0, index - 2) : index + 3] if near.contact]
        if result.object and result.contact and is_spoilt(result.contact, before):
            result = measured(settled(result, model.objects[result.object.name], checked.wrist_depth))
        results.append(result)
    return results


def batches(items: Iterable[_Item], size: int) -> Iterator[list[_Item]]:
    remaining = iter(items)
    while batch := list(islice(remaining, size)):
        yield batch


def _follow(
    model: Model, frames: Iterable[Pixels], batch_size: int, options: Options
) -> Iterator[list[tuple[Prediction, Box | None]]]:
    """Each frame's prediction and box. A batch looks where the hand last was, and everywhere if it has left."""
    box = options.box
    for batch in batches(frames, batch_size):
        found = [(prediction, box) for prediction in model.predict(batch, **asdict(replace(options, box=box)))]
        if options.box is None:
            lost = [index for index, (prediction, _) in enumerate(found) if box and not _holds(box, prediction)]
            again = model.predict([batch[index] for index in lost], **asdict(options)) if lost else []
            for index, prediction in zip(lost, again, strict=True):
                if prediction.hand or not found[index][0].hand:
                    found[index] = prediction, None if prediction.hand else box
            box = _box_around([prediction for prediction, _ in found[-3:]])
        yield found


def _holds(box: Box, prediction: Prediction) -> bool:
    """Whether all that the image shows of the hand lies in the box."""
    if prediction.hand is None:
        return False
    joints = prediction.hand.joints_2d.clip(0, (prediction.camera.width - 1, prediction.camera.height - 1))
    return bool(np.all((joints >= box[:2]) & (joints < box[2:])))


def _box_around(predictions: list[Prediction]) -> Box | None:
    """A square around these frames' hands and objects, clipped; None if no hand is in the image."""
    camera = predictions[0].camera
    hands = [prediction.hand.joints_2d for prediction in predictions if prediction.hand]
    if not hands:
        return None
    objects = [camera.project(prediction.object.vertices) for prediction in predictions if prediction.object]
    points = np.concatenate(hands + objects)
    centre = (points.min(axis=0) + points.max(axis=0)) / 2
    reach = np.ptp(points, axis=0).max() / 2 + BOX_MARGIN * np.ptp(hands, axis=1).max()
    x0, y0, x1, y1 = (
        np.clip([*(centre - reach), *(centre + reach)], 0, (camera.width, camera.height) * 2).astype(int).tolist()
    )
    return (x0, y0, x1, y1) if x0 < x1 and y0 < y1 else None
