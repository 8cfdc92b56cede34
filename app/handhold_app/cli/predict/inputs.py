"""The images and videos that a list of paths stands for. A file's content says which it is."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from PIL import Image

from handhold.errors import HandholdError, InputError
from handhold.images import FORMATS
from handhold.video import Video
from handhold_app.cli.predict.outputs import IMAGE_SUFFIXES, OVERLAY_MARK, UNFINISHED_NOTE, VIDEO_SUFFIXES, Input

DEPTH_NEEDS_IMAGES = (
    "--depth goes with images. For a sequence, pass each frame's `depth` to `Tracker.update` in Python."
)


def find_inputs(paths: Sequence[Path], output: Path | None, skip: Callable[[Path, str], object]) -> list[Input]:
    """Each named file, and the images and videos under each folder. `skip` is told what is left out, and why.

    A file that cannot be read is kept, to be reported as an error, if it is named or its suffix promises more.
    """
    inputs = []
    for path in dict.fromkeys(paths):
        prefix = Path(path.resolve().name if len(paths) > 1 else "")
        for file in _walk(path, output and output.resolve(), skip) if path.is_dir() else [path]:
            name = Path(path.name) if file == path else prefix / file.relative_to(path)
            source, maker = _identify(Input(file, name, file.suffix.lower() in VIDEO_SUFFIXES))
            if maker == OVERLAY_MARK:
                skip(file, "an overlay that handhold drew")
            elif source.pixels or file == path or file.suffix.lower() in IMAGE_SUFFIXES | VIDEO_SUFFIXES:
                inputs.append(source)
            else:
                skip(file, "not an image or a video that can be read")
    if not inputs:
        raise HandholdError(f"There are no images or videos in {', '.join(map(str, paths))}.")
    return inputs


def with_depth(inputs: Sequence[Input], depth: Path) -> list[Input]:
    """`depth` is one image's depth image, or a folder in which each has its image's name and any suffix."""
    if any(source.is_video for source in inputs):
        raise HandholdError(DEPTH_NEEDS_IMAGES)
    if not depth.is_dir():
        if len(inputs) > 1:
            raise HandholdError(f"{depth} is one depth image, but there are {len(inputs)} inputs. Give a folder.")
        return [replace(inputs[0], depth=depth)]
    files = {path.relative_to(depth).with_suffix(""): path for path in depth.rglob("*") if path.is_file()}
    paired = []
    for source in inputs:
        if not source.path.resolve().is_relative_to(depth.resolve()):  # the folder may lie among the pictures
            if (name := source.name.with_suffix("")) not in files:
                raise HandholdError(f"{source.path} has no depth image, such as {depth / name}.png.")
            paired.append(replace(source, depth=files[name]))
    if not paired:
        raise HandholdError(f"All the inputs lie in {depth}. Keep the depth images in a folder of their own.")
    return paired


def _identify(source: Input) -> tuple[Input, object]:
    """`source` as its header describes it, with the program that it says made it."""
    if source.path.is_file():  # A pipe can be read only once.
        # The readers answer bad headers with a dozen unrelated exception types.
        with suppress(Exception), Image.open(source.path, formats=FORMATS) as image:
            return replace(source, is_video=False, pixels=image.width * image.height), image.info.get("Software")
        with suppress(InputError):
            video = Video(source.path)
            return replace(source, is_video=True, pixels=video.size[0] * video.size[1]), video.comment
    return source, None


def _walk(folder: Path, output: Path | None, skip: Callable[[Path, str], object]) -> Iterator[Path]:
    try:
        paths = sorted(folder.iterdir(), key=_counting_order)
    except OSError as error:
        skip(folder, f"a folder that cannot be read: {error.strerror}")
        return
    for path in paths:
        if path.name.startswith("."):
            skip(path, "hidden")
        elif not path.is_dir():
            yield path
        elif path.is_symlink():
            skip(path, "a link to a folder")
        elif path.resolve() == output or any(path.glob(UNFINISHED_NOTE)):
            skip(path, "a folder of results")
        else:
            yield from _walk(path, output, skip)


def _counting_order(path: Path) -> str:
    """Sorts 2.jpg before 10.jpg."""
    return re.sub(r"\d+", lambda number: number[0].zfill(20), path.name)
