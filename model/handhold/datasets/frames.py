"""What every data set gives: frames with labels, in metres in OpenCV's camera frame."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from handhold.arrays import Floats, Pixels
from handhold.errors import DataError
from handhold.geometry.skeleton import TIP_JOINTS
from handhold.images import load_image
from handhold.results import Side

Split = Literal["train", "val", "test"]


@dataclass(frozen=True)
class BoxedHand:
    """One hand of an everyday photograph. Boxes are x0, y0, x1, y1 in pixels, and what is not labelled is None."""

    box: Floats
    side: Side | None = None
    holding: bool | None = None
    held_box: Floats | None = None  # around what it holds
    joints_2d: Floats | None = None  # (21, 2), NaN where a joint is hidden
    hard: bool = False  # tiny or mostly hidden: finding it is neither asked for nor false


@dataclass(frozen=True)
class BoxLabels:
    """The labels of an everyday photograph, whose camera and depths nobody knows."""

    hands: list[BoxedHand]
    complete: bool = True  # every hand in view is listed, so any other that is reported is false
    shows_known_object: bool = False  # something in view may rightly get a name


@dataclass(frozen=True)
class Frame:
    """A label that the data set does not give is None."""

    name: str
    image: Pixels  # (H, W, 3) RGB
    intrinsics: tuple[float, float, float, float]
    side: Side | None = None  # None when there is no hand
    object: str | None = None
    rotation: Floats | None = None
    translation: Floats | None = None
    wrist: Floats | None = None  # (3,), when it is known in absolute terms
    joints: Floats | None = None  # (21, 3)
    vertices: Floats | None = None  # (778, 3)
    hand_box: Floats | None = None  # (2, 2) pixels: left and top, then right and bottom
    tip_vertices: tuple[int, ...] = field(default=(), kw_only=True)  # the fingertips of `joints`, if they are not ours
    box: Floats | None = field(default=None, kw_only=True)  # x0, y0, x1, y1 to give as `box`, where labels fix it
    touching: bool | None = field(default=None, kw_only=True)  # whether the hand touches the object
    boxes: BoxLabels | None = field(default=None, kw_only=True)  # in place of all other labels; `intrinsics` is a guess
    file: Path | None = field(default=None, kw_only=True)  # that holds `image`, with its EXIF data
    distortion: tuple[float, ...] | None = field(default=None, kw_only=True)  # OpenCV's coefficients
    depth: Floats | None = field(default=None, kw_only=True)  # (H, W) metres, 0 where unknown

    def joints_as_labelled(self, joints: Floats, vertices: Floats) -> Floats:
        """A predicted hand's joints (21, 3) by this frame's definition of them, given its vertices (778, 3)."""
        return with_tips(joints, vertices, self.tip_vertices) if self.tip_vertices else joints


def with_tips(joints: Floats, vertices: Floats, tip_vertices: Sequence[int]) -> Floats:
    """A copy of `joints` (21, 3) whose fingertips, from the thumb on, are those five of `vertices` (778, 3)."""
    moved = joints.copy()
    moved[list(TIP_JOINTS)] = vertices[list(tip_vertices)]
    return moved


@dataclass(frozen=True)
class Dataset:
    """Frames are read when they are asked for, from any thread."""

    kind: Literal["ho3d_v2", "ho3d_v3", "dexycb", "photos"]
    split: Split
    readers: Sequence[Callable[[], Frame]]

    def __len__(self) -> int:
        return len(self.readers)

    def __getitem__(self, index: int) -> Frame:
        return self.readers[index]()

    def at_most(self, count: int) -> "Dataset":
        """With `count` of its frames, evenly spread, or all if there are no more."""
        count = min(count, len(self))
        return replace(self, readers=[self.readers[number * len(self) // count] for number in range(count)])


@contextmanager
def reading(path: Path, expected: str) -> Iterator[None]:
    """Report whatever goes wrong inside as a fault of the file at `path`."""
    try:
        yield
    except DataError:
        raise
    except Exception as error:  # Damaged pickles, archives and images raise nearly anything.
        raise DataError(f"Cannot read {path} as {expected} ({type(error).__name__}: {error}).") from error


def read_image(path: Path) -> Pixels:
    """Decoded as the server decodes it."""
    with reading(path, "an image"):
        return load_image(path.read_bytes())
