"""Live tracking: each frame is answered at once, from that frame and the earlier ones."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from numbers import Real
from typing import Any, Protocol, overload, runtime_checkable

import numpy as np

from handhold.bundle.manifest import Bundle, shipped_folder
from handhold.bundle.templates import Template
from handhold.errors import InputError
from handhold.geometry.hand_rig import served_rig
from handhold.images import ImageSource
from handhold.options import Box, Options, parse_options
from handhold.pipeline.config import PipelineConfig, load_config
from handhold.pipeline.crops import Circle, box_around
from handhold.pipeline.estimates import Search
from handhold.results import Camera, Hand, Prediction
from handhold.timeline import TrackedPrediction
from handhold.video.changes import TileSchedule, thumbnail
from handhold.video.grasps import ContactKeeper, GraspEvents
from handhold.video.smoothing import LiveSmoother
from handhold.video.tracks import Tracks

SKIN = 0.1  # of a hand's width: how far it reaches beyond its joints


class Model(Protocol):
    """What `Predictor` and `Client` have in common."""

    @property
    def objects(self) -> Mapping[str, Template]: ...
    @overload
    def predict(self, image: ImageSource, **options: Any) -> Prediction: ...
    @overload
    def predict(self, image: list[Any], **options: Any) -> list[Prediction]: ...


@runtime_checkable
class LocalModel(Protocol):
    """What `Predictor` has besides, and what lets it start from the last frame. Any other model searches each one."""

    @property
    def objects(self) -> Mapping[str, Template]: ...
    @property
    def config(self) -> PipelineConfig: ...
    def prepare(self, image: Any, **options: Any) -> Any: ...
    def run(self, jobs: Sequence[Any], /) -> Sequence[Prediction]: ...
    def rigged(self, hand: Hand, camera: Camera, /) -> Hand: ...


class Tracker:
    """Follows hands and objects through the frames of one camera. `options` are those of `predict`.

    `update` is `predict` and then `finish`. A server runs the job of `prepare` in a batch, in place of `predict`.
    """

    def __init__(self, model: Model | LocalModel, **options: object) -> None:
        self._model, self.options = model, parse_options(options, list(model.objects))
        is_local = isinstance(model, LocalModel)
        self.config = model.config if isinstance(model, LocalModel) else load_config(Bundle.open(shipped_folder()))
        rigged: Callable[[Hand, Camera], Hand] = model.rigged if isinstance(model, LocalModel) else served_rig().rigged
        interval = self.config.tracking.search_interval if is_local else 0
        self.tracks = Tracks(model.objects, self.options, self.config.tracking, interval)
        self._smooth = LiveSmoother(self.tracks, self.config.smoothing)
        self._keep_contact = ContactKeeper(model.objects, rigged, self.config)
        self._events = GraspEvents(self.config.tracking)
        self._schedule: TileSchedule | None = None
        self._prepared_schedule: TileSchedule | None = None  # which counts once its frame is finished

    def update(self, frame: ImageSource, time: float, **options: object) -> TrackedPrediction:
        """The answer for `frame`, taken at `time` seconds. `options` hold for this frame alone, as `depth` does.

        After an `InputError` the tracker is as it was, and can go on with the next frame.
        """
        return self.finish(self.predict(frame, time, **options), time, **options)

    def predict(self, frame: ImageSource, time: float, **options: object) -> Prediction:
        """The model's own answer for the next frame."""
        if isinstance(self._model, LocalModel):
            return self._model.run([self.prepare(frame, time, **options)])[0]
        self._check(time)
        return self.redirected(self._model.predict(frame, **self.search_options() | options), frame, time, **options)

    def prepare(self, frame: ImageSource, time: float, **options: object) -> Any:
        """The next frame as a job for `Predictor.run`, which knows where to expect each hand."""
        assert isinstance(self._model, LocalModel)
        self._check(time)
        job = self._model.prepare(frame, **self._frame_options() | options)
        job = replace(job, expected=self.tracks.expected(time), search=self.tracks.search(time))
        is_due = self.tracks.is_search_due(time)
        job, self._prepared_schedule = self._scheduled(job, time) if is_due else (job, self._schedule)
        return job

    def finish(self, answer: Prediction, time: float, **options: object) -> TrackedPrediction:
        """Take in the model's answer for the next frame, and smooth it."""
        self._schedule = self._prepared_schedule
        has_depth_image = options.pop("depth", None) is not None
        return self.complete(self._smooth(self.tracks.update(answer, time), time, has_depth_image), time, **options)

    def complete(self, smoothed: Prediction, time: float, **options: object) -> TrackedPrediction:
        """Give a smoothed frame its hands' parameters, its contacts and its events."""
        checked = parse_options(vars(self.options) | options, list(self._model.objects)) if options else self.options
        events = self._events(smoothed, float(time))  # by the contacts from before smoothing, which do not lag
        return TrackedPrediction(**vars(self._keep_contact(smoothed, checked)), events=events)

    def search_options(self) -> dict[str, object]:
        """For a model that searches each frame: more hands than are wanted, or a more confident one would take over."""
        return self._frame_options() | {"max_hands": max(self.options.max_hands, Options.max_hands)}

    def redirected(self, answer: Prediction, frame: ImageSource, time: float, **options: object) -> Prediction:
        """Such a model applies `object` and `wrist_depth` to its own main hand. If that is not ours, ask it again."""
        if not (self.options.wrist_depth or self.options.object in self._model.objects):
            return answer
        main = self.tracks.main_of(answer, time)
        if main is None or main is answer.hand:
            return answer
        return self.ask_about(frame, main, answer.camera, **self.search_options() | options | {"hand": main.side})

    def ask_about(self, frame: ImageSource, seen: Hand, camera: Camera, **options: object) -> Prediction:
        """Predict `frame` on its own, with `seen` as its main hand."""
        options["hand_box"] = _box_of(seen, camera, self.options.box)
        if isinstance(self._model, LocalModel):
            return self._model.run([self._model.prepare(frame, **options)])[0]
        return self._model.predict(frame, **options)

    def _scheduled(self, job: Any, time: float) -> tuple[Any, TileSchedule]:
        """A `job` that searches for new hands, narrowed to where the picture has changed."""
        x0, y0, x1, y1 = job.box
        size = x1 - x0, y1 - y0
        cells = thumbnail(job.image.pixels[y0:y1, x0:x1] if job.options.box else job.image.pixels, size)
        if job.search is Search.FULL or self._schedule is None or self._schedule.size != size:
            return replace(job, search=Search.FULL), TileSchedule.start(self.config, size, cells, time)
        hands = [Circle.around(job.camera.project(hand.joints) - (x0, y0)) for hand in job.expected]
        tiles, schedule = self._schedule.advance(cells, hands, time)
        is_needed = tiles or job.options.object != "none"  # an object may come into a hand with no change beside it
        return replace(job, search=Search.QUICK if is_needed else Search.NONE, tiles=tuple(tiles)), schedule

    def _frame_options(self) -> dict[str, object]:
        """`hand_box` refers to the first frame."""
        return vars(self.options) | ({"hand_box": None} if math.isfinite(self.tracks.time) else {})

    def _check(self, time: object) -> None:
        if not (isinstance(time, Real) and self.tracks.time < float(time) < math.inf):
            after = f" after the last frame's {self.tracks.time}" if math.isfinite(self.tracks.time) else ""
            raise InputError("invalid_option", f"`time` must be a number of seconds{after}; got {time!r}.", "time")


def _box_of(hand: Hand, camera: Camera, searched: Box | None) -> Box:
    """At least a pixel of it lies in the `searched` part of the frame."""
    low, high = box_around(hand.joints_2d)
    margin, size = SKIN * (high - low).max(), (camera.width, camera.height)
    first, last = np.clip(np.reshape(searched or (0, 0, *size), (2, 2)), 0, size)
    start = np.clip(np.floor(low - margin), first, last - 1)
    x0, y0, x1, y1 = np.r_[start, np.clip(np.ceil(high + margin), start + 1, last)].astype(int).tolist()
    return x0, y0, x1, y1
