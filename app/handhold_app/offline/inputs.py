"""The images and videos that a list of paths stands for."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from handhold.errors import HandholdError

IMAGE_SUFFIXES = {
    ".jpg",
    ".jpeg",
    ".png",
    ".webp",
    ".avif",
    ".heic",
    ".heif",
    ".tif",
    ".tiff",
    ".bmp",
    ".gif",
    ".ppm",
    ".pgm",
}
VIDEO_SUFFIXES = {".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg"}


@dataclass(frozen=True)
class Input:
    path: Path
    name: Path  # relative; its results are named after it

    @property
    def is_video(self) -> bool:
        return self.path.suffix.lower() in VIDEO_SUFFIXES


def find_inputs(paths: Sequence[Path], output: Path | None) -> list[Input]:
    """Each named file, and the images and videos under each folder, except hidden ones and those under `output`."""
    inputs = []
    for path in dict.fromkeys(paths):
        if path.is_dir():
            prefix = Path(path.resolve().name if len(paths) > 1 else "")
            inputs += [
                Input(file, prefix / file.relative_to(path)) for file in _walk(path, output and output.resolve())
            ]
        else:
            inputs.append(Input(path, Path(path.name)))
    if not inputs:
        raise HandholdError(f"There are no images or videos in {', '.join(map(str, paths))}.")
    return inputs


def _walk(folder: Path, skipped: Path | None) -> Iterator[Path]:
    for path in sorted(folder.glob("[!.]*"), key=_counting_order):
        if path.is_dir():
            if not path.is_symlink() and path.resolve() != skipped:
                yield from _walk(path, skipped)
        elif path.suffix.lower() in IMAGE_SUFFIXES | VIDEO_SUFFIXES:
            yield path


def _counting_order(path: Path) -> str:
    """Sorts 2.jpg before 10.jpg."""
    return re.sub(r"\d+", lambda number: number[0].zfill(20), path.name)
