"""Reading and writing video files, through OpenCV's FFmpeg."""

import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import cv2
import numpy as np

from handhold.arrays import Pixels
from handhold.errors import HandholdError, InputError

DEFAULT_FPS = 30.0
CODEC = cv2.VideoWriter.fourcc(*"mp4v")  # OpenCV's wheels have no H.264 encoder


class Video:
    """A file's upright RGB frames (H, W, 3). Each iteration decodes them again, so they never fill the memory."""

    def __init__(self, path: Path | str) -> None:
        self.path = Path(path)
        with self._open() as capture:
            fps = capture.get(cv2.CAP_PROP_FPS)
            self.fps = fps if 0 < fps < 10_000 else DEFAULT_FPS
            self.stated_frames = max(0, int(capture.get(cv2.CAP_PROP_FRAME_COUNT)))  # the header's estimate
            if not capture.grab():
                message = f"{self.path} is not a video that can be read, or it is damaged. Give MP4, MOV, WebM or AVI."
                raise InputError("unreadable_video", message)

    def __iter__(self) -> Iterator[Pixels]:
        with self._open() as capture:
            while (read := capture.read())[0]:
                yield np.asarray(cv2.cvtColor(read[1], cv2.COLOR_BGR2RGB), np.uint8)

    @contextmanager
    def _open(self) -> Iterator[cv2.VideoCapture]:
        # FFmpeg gets the open file: it would take some names for URLs.
        try:
            file = self.path.open("rb")
        except OSError as error:
            raise InputError("unreadable_file", f"Cannot read {self.path}: {error.strerror}.") from error
        with file:
            capture = cv2.VideoCapture(file, cv2.CAP_FFMPEG, [])  # type: ignore[call-overload]
            try:
                yield capture
            finally:
                capture.release()


def write_video(path: Path | str, frames: Iterable[Pixels], fps: float) -> None:
    """Write RGB frames of one size as MPEG-4. An odd last row or column is dropped."""
    writer = cv2.VideoWriter()
    with TemporaryDirectory() as folder:
        draft = f"{folder}/video.mp4"  # OpenCV crashes on names that are not UTF-8.
        try:
            for frame in frames:
                size = frame.shape[1], frame.shape[0]
                if not (writer.isOpened() or writer.open(draft, cv2.CAP_FFMPEG, CODEC, fps, size)):
                    raise HandholdError(f"Cannot write {path}: MPEG-4 cannot hold {size} pixels at {fps:g} a second.")
                writer.write(cv2.cvtColor(frame, cv2.COLOR_RGB2BGR))
        finally:
            writer.release()
        shutil.copyfile(draft, path)
