"""Frames as an MP4 file that browsers play."""

from collections.abc import Iterable
from fractions import Fraction
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory

import av
import numpy as np
from av.video.reformatter import ColorRange, Colorspace
from numpy.typing import ArrayLike

from handhold.arrays import Pixels
from handhold.errors import HandholdError
from handhold.timeline import frame_times

TICK = Fraction(1, 90_000)  # seconds; MPEG's clock
# No B-frames: with uneven times they make the file's stated duration wrong.
ENCODING = {"preset": "veryfast", "crf": "18", "bf": "0"}
# All four, because Chromium disregards a matrix that comes without primaries and a transfer curve.
COLOUR_TAGS = {"colorspace": "bt709", "color_primaries": "bt709", "color_trc": "bt709", "color_range": "tv"}


def write_video(
    path: Path | str,
    frames: Iterable[Pixels],
    fps: float | None = None,
    *,
    times: ArrayLike | None = None,
    comment: str = "",
) -> None:
    """Write RGB frames (H, W, 3) of one size as H.264, evenly spaced at `fps` or at `times` (T,) in seconds.

    An odd last row or column is doubled. `path` changes only once the file is whole.
    """
    path, remaining = Path(path), iter(frames)
    first = next(remaining, None)
    if first is None:
        raise HandholdError(f"Cannot write {path}: there are no frames.")
    seconds = frame_times(2 if times is None else np.size(times), fps, times)
    interval = float(np.diff(seconds)[-1]) if len(seconds) > 1 else 1 / (fps or 1)  # the last frame lasts as long
    padding = (0, first.shape[0] % 2), (0, first.shape[1] % 2), (0, 0)
    try:
        with TemporaryDirectory(prefix=".", dir=path.parent) as folder:
            draft = Path(folder, "video.mp4")
            with av.open(draft, "w", container_options={"movflags": "faststart"}) as container:
                container.metadata["comment"] = comment
                rate = Fraction(1 / interval).limit_denominator(1001)
                stream = container.add_stream("libx264", rate, ENCODING | COLOUR_TAGS)
                encoder = stream.codec_context
                encoder.height, encoder.width = (side + side % 2 for side in first.shape[:2])
                encoder.pix_fmt, encoder.time_base = "yuv420p", TICK
                for index, pixels in enumerate(chain([first], remaining)):
                    frame = av.VideoFrame.from_ndarray(np.pad(pixels, padding, "edge"), "rgb24").reformat(
                        format="yuv420p", dst_colorspace=Colorspace.ITU709, dst_color_range=ColorRange.MPEG
                    )
                    frame.pts = round((index * interval if times is None else seconds[index]) / TICK)
                    frame.time_base, frame.duration = TICK, round(interval / TICK)
                    container.mux(stream.encode(frame))
                container.mux(stream.encode(None))
            draft.replace(path)
    except (OSError, av.FFmpegError) as error:
        raise HandholdError(f"Cannot write {path}: {error.strerror}.") from error
