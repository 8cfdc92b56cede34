"""Frames from a webcam or a stream's URL, as they come."""

import re
import threading
import time
from collections.abc import Generator, Iterator
from contextlib import closing
from typing import NamedTuple
from urllib.parse import urlsplit

import av
import cv2
import numpy as np

from handhold.arrays import Pixels
from handhold.errors import InputError
from handhold.timeline import DEFAULT_FPS

SCHEMES = ("rtsp", "rtsps", "rtmp", "rtmps", "srt", "udp", "tcp", "http", "https")
PROTOCOLS = ",".join((*SCHEMES, "rtp", "tls", "crypto"))  # without `file`, which a playlist could ask for
PATIENCE = 10.0  # seconds that a stream may stay silent
UNSTAMPED = "mpjpeg"  # the format of many network cameras; FFmpeg makes up its times
_WEBCAM = re.compile(r"webcam(?::(\d{1,3}))?|/dev/video(\d{1,3})")


class LiveFrame(NamedTuple):
    number: int  # from 0; skipped frames count too
    time: float  # seconds from the first frame, rising strictly
    pixels: Pixels  # RGB (H, W, 3)


def is_live(source: str) -> bool:
    return bool(_WEBCAM.fullmatch(source)) or source.lower().startswith(tuple(f"{scheme}://" for scheme in SCHEMES))


class LiveVideo:
    """`source` is `webcam`, `webcam:1`, `/dev/video1`, or a URL such as `rtsp://…`.

    Iterate to get `LiveFrame`s. A reader that is slower than the source gets the newest frame each time. A URL of a
    file, which has an end, loses none.
    """

    def __init__(self, source: str) -> None:
        if not is_live(source):
            message = f"A live source is webcam, webcam:N, /dev/videoN, or a URL of {', '.join(SCHEMES)}."
            raise InputError("unreadable_video", message)
        self._source = source
        self._is_file = False
        parts = urlsplit(source)
        # For messages and results: a password may stand before the host or in the query.
        self.name = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}" if parts.netloc else source

    def __iter__(self) -> Generator[LiveFrame]:
        with closing(self._frames()) as frames:
            first = next(frames, None)
            if first is None:
                raise InputError("unreadable_video", f"{self.name} gives no frames.")
            if self._is_file:
                yield first
                yield from frames
            else:
                yield from _newest(first, frames)

    def _frames(self) -> Generator[LiveFrame]:
        webcam = _WEBCAM.fullmatch(self._source)
        stamped = self._from_webcam(int(webcam[1] or webcam[2] or 0)) if webcam else self._from_url()
        seconds, last_stamp = 0.0, None
        with closing(stamped):
            for number, (stamp, pixels) in enumerate(stamped):
                if last_stamp is not None:  # A stream's clock may stand or start again.
                    seconds += stamp - last_stamp if stamp > last_stamp else 1 / DEFAULT_FPS
                last_stamp = stamp
                yield LiveFrame(number, seconds, pixels)

    def _from_webcam(self, index: int) -> Generator[tuple[float, Pixels]]:
        capture = cv2.VideoCapture(index)
        try:
            if not capture.isOpened():
                message = f"Cannot open {self.name}. Check that it is connected, and that no other program uses it."
                raise InputError("unreadable_video", message)
            while (image := capture.read()[1]) is not None:
                yield time.monotonic(), np.asarray(cv2.cvtColor(image, cv2.COLOR_BGR2RGB), np.uint8)
            raise InputError("damaged_video", f"{self.name} has stopped giving frames.")
        finally:
            capture.release()

    def _from_url(self) -> Generator[tuple[float, Pixels]]:
        try:
            with av.open(self._source, options={"protocol_whitelist": PROTOCOLS}, timeout=PATIENCE) as container:
                self._is_file = bool(container.duration)
                for packet in container.demux(container.streams.video[:1]) if container.streams.video else ():
                    try:
                        frames = packet.decode()
                    except av.InvalidDataError:  # Networks lose packets, and the next key frame mends that.
                        continue
                    for frame in frames:
                        stamp = None if container.format.name == UNSTAMPED else frame.time
                        pixels = np.asarray(frame.to_ndarray(format="rgb24"), np.uint8)
                        yield time.monotonic() if stamp is None else stamp, pixels
        except av.FFmpegError as error:
            raise InputError("unreadable_video", f"Cannot read {self.name}: {error.strerror}.") from None


def _newest(first: LiveFrame, frames: Iterator[LiveFrame]) -> Iterator[LiveFrame]:
    """Reads on in a thread, so that no frame waits in a buffer of the driver or the network."""
    changed, stop = threading.Condition(), threading.Event()
    waiting: list[LiveFrame] = [first]
    ending: list[Exception | None] = []

    def read() -> None:
        failure = None
        try:
            for frame in frames:
                if stop.is_set():
                    break
                with changed:
                    waiting[:] = [frame]
                    changed.notify()
        except Exception as error:
            failure = error
        with changed:
            ending.append(failure)
            changed.notify()

    reader = threading.Thread(target=read, name="handhold-live", daemon=True)
    reader.start()
    try:
        while True:
            with changed:
                changed.wait_for(lambda: waiting or ending)
                if not waiting:
                    break
                frame = waiting.pop()
            yield frame
        if ending[0]:
            raise ending[0]
    finally:
        stop.set()
        reader.join()
