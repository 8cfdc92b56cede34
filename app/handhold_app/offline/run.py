"""Predict each input of a plan and write its results. A bad file is reported, and the rest go on."""

import json
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import Any, BinaryIO

from tqdm import tqdm

from handhold import formats
from handhold.errors import HandholdError, InputError
from handhold.images import load_image
from handhold.results import Prediction
from handhold.video import Model, Video, batches, track, write_video
from handhold_app.offline.inputs import Input
from handhold_app.offline.outputs import Format, Plan


@dataclass
class Run:
    model: Model
    plan: Plan
    options: Mapping[str, Any]
    batch_size: int
    tracking: bool
    mesh: bool
    failures: int = field(default=0, init=False)
    _lines: BinaryIO | None = field(default=None, init=False)

    def start(self) -> None:
        try:
            with (
                _open_lines(self.plan) as self._lines,
                tqdm(total=len(self.plan.files), unit="file", disable=None) as bar,
            ):
                for is_video, sources in groupby(self.plan.files, key=lambda source: source.is_video):
                    for batch in batches(sources, 1 if is_video else self.batch_size):
                        self._attempt(batch)
                        bar.update(len(batch))
        except BrokenPipeError:
            raise  # As after `| head`; typer ends quietly.
        except OSError as error:
            raise HandholdError(f"Cannot write {error.filename or 'the results'}: {error.strerror}.") from error

    def _attempt(self, batch: Sequence[Input]) -> None:
        try:
            if batch[0].is_video:
                return self._video(batch[0])
            predictions = self.model.predict([source.path for source in batch], **self.options)
        except InputError as error:
            if len(batch) == 1:
                return self._report(batch[0], error)
            for source in batch:
                self._attempt([source])
        else:
            for source, prediction in zip(batch, predictions, strict=True):
                self._write_image(source, prediction)

    def _write_image(self, source: Input, prediction: Prediction) -> None:
        self._write_line({"source": str(source.path)}, prediction)
        for kind, path in self._files(source):
            if kind is Format.overlay:
                path.write_bytes(formats.to_png(prediction, load_image(source.path)))
            else:
                path.write_bytes(formats.to_glb(prediction) if kind is Format.glb else formats.to_npz(prediction))

    def _video(self, source: Input) -> None:
        video = Video(source.path)
        predictions: list[Prediction] = []
        with tqdm(desc="predicting", total=video.stated_frames or None, unit="frame", leave=False, disable=None) as bar:
            if self.tracking:
                predictions = track(self.model, video, video.fps, self.batch_size, bar.update, **self.options)
            else:
                for batch in batches(video, self.batch_size):
                    predictions += self.model.predict(batch, **self.options)
                    bar.update(len(batch))
        if len(predictions) < 0.9 * video.stated_frames:
            tqdm.write(
                f"{source.path}: only {len(predictions)} of {video.stated_frames} frames could be read.", sys.stderr
            )
        for index, prediction in enumerate(predictions):
            self._write_line(
                {"source": str(source.path), "frame": index, "time": round(index / video.fps, 6)}, prediction
            )
        for kind, path in self._files(source):
            if kind is Format.overlay:
                shown = tqdm(predictions, desc="drawing", unit="frame", leave=False, disable=None)
                write_video(path, map(formats.draw_overlay, shown, video), video.fps)
            elif kind is Format.glb:
                path.write_bytes(formats.to_animated_glb(predictions, video.fps))
            else:
                path.write_bytes(formats.to_npz(predictions))

    def _report(self, source: Input, error: InputError) -> None:
        self.failures += 1
        tqdm.write(f"{source.path}: {error}", sys.stderr)
        details = {"code": error.code, "message": str(error), "field": error.field}
        self._write_line({"source": str(source.path), "error": details})

    def _write_line(self, head: Mapping[str, object], prediction: Prediction | None = None) -> None:
        if self._lines:
            line = json.dumps(head, separators=(",", ":")).encode()  # Unlike orjson, it takes any file name.
            if prediction:
                line = line[:-1] + b"," + formats.to_json(prediction, self.mesh)[1:]
            self._lines.write(line + b"\n")
            self._lines.flush()

    def _files(self, source: Input) -> Iterator[tuple[Format, Path]]:
        for kind, path in self.plan.files[source].items():
            path.parent.mkdir(parents=True, exist_ok=True)
            yield kind, path


@contextmanager
def _open_lines(plan: Plan) -> Iterator[BinaryIO | None]:
    if plan.lines:
        plan.lines.parent.mkdir(parents=True, exist_ok=True)
        with plan.lines.open("wb") as file:
            yield file
    else:
        yield sys.stdout.buffer if plan.to_stdout else None
