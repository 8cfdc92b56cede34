"""The inputs that cost the most or the least, each through Python, HTTP and the command line.

All are made from the given images.
"""

import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TypeVar

import cv2
import numpy as np

from handhold import Prediction, Predictor
from handhold.arrays import Pixels
from handhold.bundle.manifest import Bundle
from handhold.geometry.raster import depth_image
from handhold.images import load_image
from handhold.markdown import markdown
from handhold.video import Tracker, write_video
from handhold_app.bench.harness import Served, handhold_server
from handhold_app.bench.tracking import as_jpeg, streamed

T = TypeVar("T")

PICTURES, FRAMES = 8, 24  # of each kind, at most, and of the video
FPS = 30
WEBCAM_SIZE, PHOTO_SIZE, VIDEO_SIZE = (1280, 720), (4000, 3000), (3840, 2160)
TILE_SIDE = 360  # pixels for each of eight hands
SUBJECT_SHARE = 0.5  # of a larger picture's height, that the given image fills
BLURRED_SIDE = 4  # pixels; nothing of a hand is left in an image that was this small
NOISE_LEVELS = 8  # of 255; without a sensor's noise, an enlarged picture would decode too quickly
DRIFT = 6  # pixels a frame
WALL = 2.0  # metres


def _resized(pixels: Pixels, size: tuple[int, int], interpolation: int = cv2.INTER_LINEAR) -> Pixels:
    return np.asarray(cv2.resize(pixels, size, interpolation=interpolation), np.uint8)


def _backdrop(pixels: Pixels, size: tuple[int, int]) -> Pixels:
    return _resized(_resized(pixels, (BLURRED_SIDE, BLURRED_SIDE), cv2.INTER_AREA), size)


def _in_a_scene(pixels: Pixels, size: tuple[int, int], shift: int = 0) -> Pixels:
    """A picture of `size` with `pixels` in it, `shift` pixels to the right of its middle."""
    scene, scale = _backdrop(pixels, size), SUBJECT_SHARE * size[1] / max(pixels.shape[:2])
    width, height = round(scale * pixels.shape[1]), round(scale * len(pixels))
    left, top = (size[0] - width) // 2 + shift, (size[1] - height) // 2
    scene[top : top + height, left : left + width] = _resized(pixels, (width, height))
    return scene


def _photograph(images: Sequence[Pixels]) -> Pixels:
    scene = _in_a_scene(images[0], PHOTO_SIZE)
    noise = np.random.default_rng(0).integers(0, NOISE_LEVELS, scene.shape, np.uint8)
    return np.asarray(cv2.add(scene, noise), np.uint8)


def _eight_together(images: Sequence[Pixels]) -> Pixels:
    tiles = [_resized(pixels, (TILE_SIDE, TILE_SIDE)) for pixels in islice(cycle(images), 8)]
    return np.vstack([np.hstack(tiles[:4]), np.hstack(tiles[4:])])


@dataclass(frozen=True)
class Feature:
    name: str
    make: Callable[[Sequence[Pixels]], Pixels]  # a picture from the first of the images, or from several
    options: Mapping[str, str] = field(default_factory=dict)
    has_depth: bool = False


FEATURES = [
    Feature("As given", lambda images: images[0]),
    Feature("A thing without a name", lambda images: images[0], {"object": "unknown"}),
    Feature("With a depth image", lambda images: images[0], has_depth=True),
    Feature("No hand, 1280×720", lambda images: _backdrop(images[0], WEBCAM_SIZE)),
    Feature("Eight images in one, `max_hands=8`", _eight_together, {"max_hands": "8"}),
    Feature("12 megapixels", _photograph),
]


def _depth_png(prediction: Prediction) -> bytes:
    """In millimetres: what was predicted, before a wall."""
    meshes = [(hand.vertices, hand.faces) for hand in prediction.hands]
    meshes += [(held.vertices, held.faces) for held in prediction.objects]
    metres = np.minimum(depth_image(prediction.camera, meshes), WALL)
    return cv2.imencode(".png", (1000 * metres).astype(np.uint16))[1].tobytes()


def _milliseconds(work: Callable[[T], object], inputs: Sequence[T], average: Callable[..., float] = np.median) -> str:
    seconds = []
    for given in inputs:
        start = time.perf_counter()
        work(given)
        seconds.append(time.perf_counter() - start)
    return f"{1000 * average(seconds):.1f}"


def _command_seconds(*arguments: object) -> str:
    start = time.perf_counter()
    subprocess.run([sys.executable, "-m", "handhold_app", *map(str, arguments)], check=True, capture_output=True)
    return f"{time.perf_counter() - start:.2f}"


class _Interfaces:
    """Times one model in each of the three ways. Each row of the table is one method's answer."""

    def __init__(self, bundle: Bundle, served: Served) -> None:
        self._predictor, self._served = Predictor(bundle.folder, device="cpu"), served
        self._predictor.warm_up()
        self.command = ("predict", "--model", bundle.folder, "--device", "cpu")

    def stills(self, feature: Feature, images: list[Pixels], folder: Path) -> list[object]:
        forms = [{"image": as_jpeg(feature.make(images[first:] + images[:first]))} for first in range(len(images))]
        flags: list[object] = [f"--{name.replace('_', '-')}={value}" for name, value in feature.options.items()]
        if feature.has_depth:
            forms = [form | {"depth": _depth_png(self._predictor.predict(form["image"]))} for form in forms]
            flags += ["--depth", folder / "depth"]
        for number, form in enumerate(forms):
            for part, content in form.items():
                (folder / part).mkdir(parents=True, exist_ok=True)
                (folder / part / f"{number}.{'jpg' if part == 'image' else 'png'}").write_bytes(content)

        def in_python(form: Mapping[str, bytes]) -> Prediction:
            return self._predictor.predict(form["image"], depth=form.get("depth"), **feature.options)

        def through_http(form: Mapping[str, bytes]) -> None:
            if feature.has_depth:
                self._served.client.post("/predict", params=feature.options, files=form).raise_for_status()
            else:
                self._served.post("json", **feature.options)(form["image"])

        for form in forms:  # Untimed, here and in Python: an object's first contact builds its grid of distances.
            through_http(form)
        hands = np.mean([len(in_python(form).hands) for form in forms])
        times = _milliseconds(in_python, forms), _milliseconds(through_http, forms)
        seconds = _command_seconds(*self.command, folder / "image", *flags)
        return [feature.name, len(forms), *times, seconds, f"{hands:.1f}"]

    def video(self, image: Pixels, path: Path) -> list[object]:
        """The mean counts here, since the frames that search the whole picture are few and slow."""
        tracker, seconds, hands, jpegs = Tracker(self._predictor), 0.0, 0, []

        def frames() -> Iterator[Pixels]:
            return (_in_a_scene(image, VIDEO_SIZE, DRIFT * number) for number in range(FRAMES))

        for number, frame in enumerate(frames()):
            start = time.perf_counter()
            hands += len(tracker.update(frame, number / FPS).hands)
            seconds += time.perf_counter() - start
            jpegs.append(as_jpeg(frame))
        with ExitStack() as stack:
            through_http = _milliseconds(streamed(stack, self._served, f"fps={FPS}"), jpegs, np.mean)
        write_video(path, frames(), FPS)
        times = f"{1000 * seconds / FRAMES:.1f}", through_http, _command_seconds(*self.command, path)
        return ["4K video, mean: arrays, JPEGs to `WS /track`, H.264", FRAMES, *times, f"{hands / FRAMES:.1f}"]


def features(bundle: Bundle, paths: Sequence[Path]) -> Iterator[str]:
    images = [load_image(path) for path in paths[:: len(paths) // PICTURES or 1][:PICTURES]]
    with TemporaryDirectory() as temporary, handhold_server(bundle.folder) as served:
        folder, interfaces = Path(temporary), _Interfaces(bundle, served)
        rows = [interfaces.stills(feature, images, folder / str(number)) for number, feature in enumerate(FEATURES)]
        rows.append(interfaces.video(images[0], folder / "video.mp4"))
    heads = ["What", "n", "Python, median ms", "HTTP, median ms", "Command line, s for all", "Hands found in each"]
    yield markdown(heads, rows)
    shown, predicted = _command_seconds("--help"), _command_seconds(*interfaces.command, paths[0])
    yield f"From start to exit, `handhold --help` took {shown} s, and `handhold predict` on one image {predicted} s."
