"""What tracking changes: how steady a video's answers are, which needs no labels, and the errors on labelled frames."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import cv2
import numpy as np

from handhold.arrays import Floats, Pixels
from handhold.datasets.frames import Frame
from handhold.errors import DataError
from handhold.evaluation import metrics
from handhold.evaluation.scoring import Scorer, Scores, column
from handhold.markdown import markdown
from handhold.modeling.compact.config import PADDING
from handhold.predictor import Predictor
from handhold.results import Prediction
from handhold.timeline import DEFAULT_FPS, hand_id
from handhold.video import Tracker, Video, iter_track

ALONE, LIVE, WHOLE = "Each frame alone", "Live", "Whole video"
RATES = (30, 15)  # frames a second: a webcam's, and that of a slow computer or a dark room
LAGS = np.arange(-40, 80) / 10  # frames that are tried
_STEADINESS = ["Frames", "With a hand", "Ids", "Sides", "Names", "Largest turn, °", "Jitter, mm", "Lag, frames"]
_ERRORS = (
    *("hand_found", "side_right", "object_named", "contact_found", "joints_aligned", "joints_from_wrist", "wrist"),
    *("add_s", "add_s_from_wrist", "mssd_from_wrist"),
)
_NUMBERED = re.compile(r"(.*?)(\d+)\.\w+")


class MainHand(NamedTuple):
    """What is kept of a frame's answer. Arrays are NaN where their part is absent."""

    id: int | None
    side: str | None
    name: str | None
    joints: Floats  # (21, 3)
    rotation: Floats  # (3, 3), the object's

    @staticmethod
    def of(prediction: Prediction) -> "MainHand":
        hand, held = prediction.hand, prediction.object
        joints = hand.joints if hand else np.full((21, 3), np.nan)
        rotation = held.rotation if held else np.full((3, 3), np.nan)
        id, side = (hand_id(hand, 0), hand.side) if hand else (None, None)
        return MainHand(id, side, held.name if held else None, joints, rotation)


def lag(joints: Floats, reference: Floats) -> float:
    """The delay, in frames, at which `reference` (T, 21, 3) comes nearest to `joints`, by the mean distance."""
    frames = np.arange(len(joints))

    def distance(delay: float) -> float:
        earlier = np.clip(frames - delay, 0, len(frames) - 1)
        before, share = earlier.astype(int), (earlier % 1)[:, None, None]
        delayed = (1 - share) * reference[before] + share * reference[np.ceil(earlier).astype(int)]
        return _mean(metrics.distances(joints, delayed))

    return float(min(sorted(LAGS, key=abs), key=distance))


def steadiness(run: Sequence[MainHand], reference: Sequence[MainHand]) -> list[object]:
    """One row of the table. Jitter counts only three frames in a row that all have the hand."""
    joints, rotations = np.array([one.joints for one in run]), np.array([one.rotation for one in run])
    cosines = ((rotations[1:] * rotations[:-1]).sum((1, 2)) - 1) / 2
    turns = np.degrees(np.arccos(cosines[np.isfinite(cosines)].clip(-1, 1)))
    jitter = 1000 * _mean(metrics.jitter(joints))
    return [
        len(run),
        sum(one.id is not None for one in run),
        *(len({getattr(one, field) for one in run} - {None}) for field in ("id", "side", "name")),
        f"{turns.max():.0f}" if len(turns) else "–",
        f"{jitter:.1f}" if np.isfinite(jitter) else "–",
        f"{lag(joints, np.array([one.joints for one in reference])):.1f}" if np.isfinite(jitter) else "–",
    ]


def evaluate_video(predictor: Predictor, video: Video, **options: Any) -> str:
    """A Markdown table of the main hand. Lag is against the whole video's track, which has none.

    Frames are skipped to come near each of `RATES`. `options` are those of `Predictor.predict`.
    """
    whole, rows = [MainHand.of(prediction) for prediction in iter_track(predictor, video, **options)], []
    for step in dict.fromkeys(max(1, round(video.fps / rate)) for rate in RATES):
        kept = range(0, len(whole), step)
        runs = {
            ALONE: (predictor.predict(frame, **options) for frame in video.pick(kept)),
            LIVE: _live(predictor, zip(video.pick(kept), video.times[::step], strict=True), **options),
        }
        for name, predictions in runs.items():
            run = [MainHand.of(prediction) for prediction in predictions]
            rows.append([f"{name}, {video.fps / step:.0f} a second", *steadiness(run, whole[::step])])
    rows.append([f"{WHOLE}, {video.fps:.0f} a second", *steadiness(whole, whole)])
    return markdown(["", *_STEADINESS], rows)


def evaluate_sequences(predictor: Predictor, frames: Iterable[Frame], scorer: Scorer, **options: Any) -> str:
    """A Markdown table of errors in mm, and shares. `mug_22.jpg` is frame 22 of the video `mug`, at 30 a second."""
    scores: defaultdict[str, list[Scores]] = defaultdict(list)
    for sequence, times in sequences(frames):
        images = [frame.image for frame in sequence]
        told: dict[str, Any] = options | {"intrinsics": sequence[0].intrinsics}
        runs: dict[str, Iterable[Prediction]] = {
            ALONE: (predictor.predict(image, **told) for image in images),
            LIVE: _live(predictor, zip(images, times, strict=True), **told),
            WHOLE: iter_track(predictor, images, times=times, **told),
        }
        for name, predictions in runs.items():
            scores[name] += map(scorer.headline, sequence, predictions)
    shown = [error for error in _ERRORS if len(column(scores[ALONE], error))]
    rows = [[f"`{error}`", *(f"{column(run, error).mean():.3g}" for run in scores.values())] for error in shown]
    return markdown([f"{len(scores[ALONE])} frames", *scores], rows)


def sequences(frames: Iterable[Frame]) -> Iterator[tuple[list[Frame], Floats]]:
    """Each video's frames, in one camera, and their seconds (T,)."""
    videos: defaultdict[str, dict[int, Frame]] = defaultdict(dict)
    for frame in frames:
        if not (numbered := _NUMBERED.fullmatch(frame.name)):
            raise DataError(f"A frame of a video needs a number at the end of its name; got {frame.name}.")
        videos[numbered[1]][int(numbered[2])] = frame
    for video in videos.values():
        yield _in_one_camera([video[number] for number in sorted(video)]), np.array(sorted(video)) / DEFAULT_FPS


def _in_one_camera(frames: Sequence[Frame]) -> list[Frame]:
    """Labelled frames are often crops that move with the hand. Each is put back in its place on a common canvas."""
    focal = np.array(frames[0].intrinsics[:2])
    scales = [focal / frame.intrinsics[:2] for frame in frames]
    starts = [-scale * frame.intrinsics[2:] for scale, frame in zip(scales, frames, strict=True)]
    ends = [
        start + scale * frame.image.shape[1::-1] for start, scale, frame in zip(starts, scales, frames, strict=True)
    ]
    corner = np.min(starts, axis=0)
    size, intrinsics = np.ceil(np.max(ends, axis=0) - corner).astype(int).tolist(), (*focal, *-corner)
    placed = []
    for frame, scale, start in zip(frames, scales, starts, strict=True):
        to_canvas = np.column_stack([np.diag(scale), start - corner])
        image = cv2.warpAffine(frame.image, to_canvas, size, borderValue=(PADDING,) * 3)
        placed.append(replace(frame, image=np.asarray(image, np.uint8), intrinsics=intrinsics))
    return placed


def _live(predictor: Predictor, timed: Iterable[tuple[Pixels, float]], **options: Any) -> Iterator[Prediction]:
    tracker = Tracker(predictor, **options)
    return (tracker.update(frame, time) for frame, time in timed)


def _mean(values: Floats) -> float:
    """Of those that are numbers; infinite if none is."""
    finite = values[np.isfinite(values)]
    return float(finite.mean()) if len(finite) else np.inf
