"""Predict each input of a plan and write its results. A bad file is reported, and the rest go on."""

import io
import json
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import asdict, dataclass, field
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

from PIL.PngImagePlugin import putchunk
from tqdm import tqdm

from handhold import formats
from handhold.arrays import Floats, Pixels
from handhold.camera_files import CameraCalibration
from handhold.errors import HandholdError, InputError
from handhold.formats.npz import write_npz
from handhold.images import load_image
from handhold.options import Options
from handhold.results import Prediction
from handhold.video import Model, Video, batches, iter_track, write_video
from handhold.video.prediction_file import PredictionFile
from handhold_app.cli.predict.outputs import OVERLAY_MARK, Format, Input, Outcome, Partial, Plan
from handhold_app.engine.settings import MAX_DECODED_PIXELS

PNG_HEADER = 33  # bytes of the signature and the first chunk


@dataclass
class Run:
    model: Model
    plan: Plan
    options: Options
    batch_size: int
    tracking: bool
    mesh: bool
    model_settings: object  # whatever tells this model's answers from another's
    calibration: CameraCalibration | None = None  # whose numbers are in `options`
    outcomes: dict[Input, Outcome] = field(default_factory=dict, init=False)
    _partial: Partial | None = field(default=None, init=False)

    def start(self) -> None:
        try:
            if self.plan.partial:
                settings = self.options, self.tracking, self.mesh, self.model_settings
                self._partial = Partial(self.plan.partial, self.plan, settings)
            remaining = [source for source in self.plan.files if not self._is_finished(source)]
            if self.outcomes:
                tqdm.write(f"Resuming: {len(self.outcomes)} of {len(self.plan.files)} files are done.", sys.stderr)
            with tqdm(total=len(self.plan.files), initial=len(self.outcomes), unit="file", disable=None) as bar:
                for batch in _batches(remaining, self.batch_size):
                    self._attempt(batch)
                    bar.update(len(batch))
            if self._partial:
                self._partial.publish({source for source, outcome in self.outcomes.items() if outcome.predicted})
        except BrokenPipeError:
            raise  # As after `| head`; typer ends quietly.
        except OSError as error:
            raise HandholdError(f"Cannot write {error.filename or 'the results'}: {error.strerror}.") from error
        finally:
            if self._partial and self.plan.partial and self.plan.partial.exists():
                tqdm.write(f"The work so far is in {self.plan.partial}. The same command resumes it.", sys.stderr)

    def _is_finished(self, source: Input) -> bool:
        """Whether an earlier run has finished it. If so, its outcome is noted."""
        outcome = self._partial.outcome(source) if self._partial else None
        if outcome:
            self._note(source, outcome)
        return outcome is not None

    def _attempt(self, batch: Sequence[Input]) -> None:
        """If the batch fails, each of its unfinished inputs is tried alone."""
        try:
            if batch[0].is_video:
                return self._video(batch[0])
            paths, depths = [source.path for source in batch], [source.depth for source in batch]
            predictions = self.model.predict(paths, depth=depths, **asdict(self.options))
            for source, prediction in zip(batch, predictions, strict=True):
                if self.calibration:
                    self.calibration.check_size(prediction.camera.width, prediction.camera.height)
                self._write_image(source, prediction)
            return
        except InputError as error:
            failure = error.with_traceback(None)  # Its frames hold the batch's pixels.
        except MemoryError:
            failure = InputError("out_of_memory", "There is not enough memory for this file. Scale it down.")
        if len(batch) == 1:
            return self._finish(batch[0], (), failure, predicted=False)
        for source in batch:
            if source not in self.outcomes:
                self._attempt([source])

    def _write_image(self, source: Input, prediction: Prediction) -> None:
        for kind, path in self._drafts(source):
            if kind is Format.overlay:
                path.write_bytes(_marked(formats.to_png(prediction, load_image(source.path))))
            elif kind is Format.rrd:
                _write_rrd(path, [prediction], [load_image(source.path)])
            else:
                path.write_bytes(formats.to_glb(prediction) if kind is Format.glb else formats.to_npz(prediction))
        self._finish(source, [({}, prediction)])

    def _video(self, source: Input) -> None:
        video = Video(source.path)
        if self.calibration:
            self.calibration.check_size(*video.size)
        with self._predictions(source, video) as predictions:
            times = video.times
            for kind, path in self._drafts(source):
                if kind is Format.overlay:
                    drawn = map(formats.draw_overlay, _progress("drawing", predictions), video)
                    write_video(path, drawn, video.fps, times=times, comment=OVERLAY_MARK)
                elif kind is Format.rrd:
                    _write_rrd(path, _progress("recording", predictions), video, times)
                elif kind is Format.glb:
                    path.write_bytes(formats.to_animated_glb(predictions, times=times))
                else:
                    write_npz(path, predictions, times=times, numbers=video.numbers)
            heads = ({"frame": int(n), "time": round(t, 6)} for n, t in zip(video.numbers, times, strict=True))
            self._finish(source, zip(heads, predictions, strict=True), video.loss)

    @contextmanager
    def _predictions(self, source: Input, video: Video) -> Iterator[Sequence[Prediction]]:
        """A video's predictions, on disk. What the model has answered stays there if the run is interrupted."""
        batch_size = max(1, min(self.batch_size, MAX_DECODED_PIXELS // (video.size[0] * video.size[1])))
        with ExitStack() as stack:
            folder = self._partial.place(source) if self._partial else Path(stack.enter_context(TemporaryDirectory()))
            seen, tracked = folder / "seen.predictions", folder / "tracked.predictions"
            tracked.unlink(missing_ok=True)
            predictions = stack.enter_context(PredictionFile(tracked if self.tracking else seen))
            with _progress("predicting", total=video.stated_frames or None) as bar:
                if self.tracking:
                    options = asdict(self.options)
                    steady = iter_track(self.model, video, None, batch_size, bar.update, progress_file=seen, **options)
                    predictions.extend(_progress("smoothing", steady, video.stated_frames or None))
                else:
                    bar.update(len(predictions))
                    for batch in batches(islice(video, len(predictions), None), batch_size):
                        predictions.extend(self.model.predict(batch, **asdict(self.options)))
                        bar.update(len(batch))
            yield predictions
        for path in (seen, tracked):
            path.unlink(missing_ok=True)

    def _drafts(self, source: Input) -> list[tuple[Format, Path]]:
        return [(kind, self._partial.draft(source, kind)) for kind in self.plan.files[source] if self._partial]

    def _finish(
        self,
        source: Input,
        predictions: Iterable[tuple[Mapping[str, object], Prediction]],
        error: InputError | None = None,
        predicted: bool = True,
    ) -> None:
        """Write the input's JSON Lines, each of which begins with its further fields, and note how it went."""
        if self.plan.lines or not self._partial:
            draft = self._partial.draft(source, Format.jsonl) if self._partial else None
            with draft.open("wb") if draft else nullcontext(sys.stdout.buffer) as file:
                for head, prediction in predictions:
                    file.write(json_line(source.path, head, prediction, self.mesh))
                if error:
                    file.write(_line(source.path, {"error": error.to_dict()}) + b"\n")
                file.flush()
        outcome = Outcome(predicted, str(error) if error else None)
        if self._partial:
            self._partial.finish(source, outcome)
        self._note(source, outcome)

    def _note(self, source: Input, outcome: Outcome) -> None:
        self.outcomes[source] = outcome
        if outcome.problem:
            tqdm.write(f"{source.path}: {outcome.problem}", sys.stderr)


def _batches(sources: Iterable[Input], size: int) -> Iterator[list[Input]]:
    """Each video alone, and images together as far as `size` and MAX_DECODED_PIXELS allow."""
    batch: list[Input] = []
    for source in sources:
        is_full = len(batch) == size or sum(one.pixels for one in [*batch, source]) > MAX_DECODED_PIXELS
        if batch and (is_full or source.is_video or batch[0].is_video):
            yield batch
            batch = []
        batch.append(source)
    if batch:
        yield batch


def _write_rrd(
    path: Path, predictions: Iterable[Prediction], images: Iterable[Pixels], times: Floats | None = None
) -> None:
    from handhold.formats.rrd import write_rrd  # Rerun is optional

    write_rrd(path, predictions, images, times)


def _progress(step: str, frames: Iterable[Prediction] | None = None, total: int | None = None) -> tqdm:
    return tqdm(frames, step, total, unit="frame", leave=False, disable=None)


def json_line(source: Path | str, head: Mapping[str, object], prediction: Prediction, mesh: bool) -> bytes:
    """It begins with `source` and the fields of `head`."""
    return _line(source, head)[:-1] + b"," + formats.to_json(prediction, mesh)[1:] + b"\n"


def _line(source: Path | str, fields: Mapping[str, object]) -> bytes:
    """Not by orjson, which refuses file names that are not UTF-8."""
    return json.dumps({"source": str(source), **fields}, separators=(",", ":")).encode()


def _marked(png: bytes) -> bytes:
    chunk = io.BytesIO()
    putchunk(chunk, b"tEXt", b"Software\0" + OVERLAY_MARK.encode())
    return png[:PNG_HEADER] + chunk.getvalue() + png[PNG_HEADER:]
