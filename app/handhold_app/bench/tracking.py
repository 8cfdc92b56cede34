"""Live tracking of a video's frames: `Tracker` beside MediaPipe's video mode, `WS /track`, and a long stream."""

import io
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from itertools import count, cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from PIL import Image
from websockets.sync.client import connect

from handhold import Predictor
from handhold.arrays import Pixels
from handhold.bundle.manifest import Bundle
from handhold.errors import ModelError
from handhold.images import load_image
from handhold.markdown import markdown
from handhold.video import Tracker, Video
from handhold_app.bench.harness import HANG_SECONDS, HOST, TURN, Served, handhold_server, mediapipe_peer, timed

STREAM_SIZE = (640, 480)
JPEG_QUALITY = 90
PERIODS = 5  # into which a long stream is cut
MOST_FRAMES = 1000  # of the video; later ones are not used
_FIGURES = ["Frames", "Mean, ms", "Median, ms", "p99, ms", "Frames a second"]


def as_jpeg(pixels: Pixels, size: tuple[int, int] | None = None) -> bytes:
    image, file = Image.fromarray(pixels), io.BytesIO()
    image.thumbnail(size or image.size)
    image.save(file, "JPEG", quality=JPEG_QUALITY)
    return file.getvalue()


def _figures(seconds: Sequence[float]) -> list[object]:
    """The mean counts here, since the frames that search the whole picture are few and slow."""
    ms = 1000 * np.array(seconds)
    return [len(ms), *(f"{value:.1f}" for value in (ms.mean(), np.median(ms), np.percentile(ms, 99), 1000 / ms.mean()))]


def _in_process(predictor: Predictor, fps: float, **options: object) -> Callable[[Path], float]:
    tracker, numbers = Tracker(predictor, **options), count()
    return timed(load_image, lambda pixels: tracker.update(pixels, next(numbers) / fps))


def streamed(stack: ExitStack, served: Served, query: str) -> Callable[[bytes], None]:
    socket = stack.enter_context(connect(f"ws://{HOST}:{served.port}/track?{query}", proxy=None, max_size=None))

    def ask(jpeg: bytes) -> None:
        socket.send(jpeg)
        if b'"error"' in (answer := socket.recv(HANG_SECONDS, decode=False))[:32]:
            raise ModelError(f"The stream failed: {answer!r}")

    return ask


def _small_jpeg(path: Path) -> bytes:
    return as_jpeg(load_image(path), STREAM_SIZE)


def tracking(bundle: Bundle, path: Path, mediapipe: Path | None) -> Iterator[str]:
    """Every contestant sees each frame once, in order. They take turns, so a slow spell of the machine hits all."""
    video, predictor = Video(path), Predictor(bundle.folder, device="cpu")
    predictor.warm_up()
    with ExitStack() as stack:
        folder, frames = Path(stack.enter_context(TemporaryDirectory())), []
        for number, pixels in enumerate(islice(video, MOST_FRAMES)):
            frames.append(folder / f"{number}.jpg")
            frames[-1].write_bytes(as_jpeg(pixels))
        served, query = stack.enter_context(handhold_server(bundle.folder)), f"fps={video.fps}"
        entries = {
            "`Tracker`, `object=none`, `max_hands=2`": _in_process(predictor, video.fps, object="none", max_hands=2),
            "`Tracker`": _in_process(predictor, video.fps),
            "`WS /track`, JPEG within 640×480": timed(_small_jpeg, streamed(stack, served, query)),
            "The same, `mesh=false`": timed(_small_jpeg, streamed(stack, served, f"{query}&mesh=false")),
        }
        if mediapipe:
            entries["MediaPipe Hands, video mode, two hands"] = stack.enter_context(mediapipe_peer(mediapipe, "video"))
        seconds: dict[str, list[float]] = {name: [] for name in entries}
        for start in range(0, len(frames), TURN):
            for name, contestant in entries.items():
                seconds[name] += map(contestant, frames[start : start + TURN])
    yield markdown(["What", *_FIGURES], [[name, *_figures(own)] for name, own in seconds.items()])


def endurance(bundle: Bundle, path: Path, frames: int) -> Iterator[str]:
    """One stream that plays the video again and again. Periods compare best if each is a whole number of plays."""
    video, rows = Video(path), []
    jpegs = cycle([as_jpeg(pixels, STREAM_SIZE) for pixels in islice(video, MOST_FRAMES)])
    with ExitStack() as stack:
        served = stack.enter_context(handhold_server(bundle.folder))
        ask = streamed(stack, served, f"fps={video.fps}")
        for period in range(1, PERIODS + 1):
            seconds, cpu_before = [], served.metric("process_cpu_seconds_total")
            for jpeg in islice(jpegs, max(1, frames // PERIODS)):
                start = time.perf_counter()
                ask(jpeg)
                seconds.append(time.perf_counter() - start)
            cpu = 1000 * (served.metric("process_cpu_seconds_total") - cpu_before) / len(seconds)
            megabytes = served.metric("process_resident_memory_bytes") / 1e6
            rows.append([period, *_figures(seconds), f"{cpu:.1f}", f"{megabytes:.0f}"])
    yield markdown(["Period", *_FIGURES, "Server's CPU, ms a frame", "Resident, MB"], rows)
