"""`handhold predict` on a webcam or a stream's URL: a JSON line for each frame, as soon as it is answered."""

import sys
from contextlib import closing, nullcontext, suppress
from itertools import chain
from pathlib import Path

from handhold.camera_files import CameraCalibration
from handhold.errors import HandholdError
from handhold.options import Options
from handhold.video import LiveVideo, Model, Tracker
from handhold_app.cli.predict.outputs import FORMATS_BY_SUFFIX, Format
from handhold_app.cli.predict.run import json_line


def check_live(sources: list[str], output: Path | None, formats: list[Format], overwrite: bool) -> None:
    if len(sources) > 1:
        raise HandholdError("A webcam or a stream has no end, so it must be the only input.")
    if set(formats) - {Format.jsonl} or (output and FORMATS_BY_SUFFIX.get(output.suffix.lower()) is not Format.jsonl):
        raise HandholdError("A webcam or a stream gives only JSON Lines. Leave out -o, or give it a .jsonl file.")
    if output and output.exists() and not overwrite:
        raise HandholdError(f"{output} exists. Give -o another place, or add --overwrite.")


def predict_live(
    model: Model,
    source: str,
    output: Path | None,
    options: Options,
    tracking: bool,
    mesh: bool,
    calibration: CameraCalibration | None,
) -> None:
    """Until the source ends, or Ctrl-C. `output` is opened only once the source has given a frame."""
    video, tracker = LiveVideo(source), Tracker(model, **vars(options))
    with suppress(KeyboardInterrupt), closing(iter(video)) as frames:
        first = next(frames)
        if calibration:
            calibration.check_size(first.pixels.shape[1], first.pixels.shape[0])
        try:
            if output:
                output.parent.mkdir(parents=True, exist_ok=True)
            with output.open("wb") if output else nullcontext(sys.stdout.buffer) as file:
                for number, time, pixels in chain([first], frames):
                    prediction = tracker.update(pixels, time) if tracking else model.predict(pixels, **vars(options))
                    file.write(json_line(video.name, {"frame": number, "time": round(time, 6)}, prediction, mesh))
                    file.flush()
        except BrokenPipeError:
            raise  # As after `| head`; typer ends quietly.
        except OSError as error:
            raise HandholdError(f"Cannot write {error.filename or 'the results'}: {error.strerror}.") from error
