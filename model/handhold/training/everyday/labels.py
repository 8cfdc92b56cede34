"""Labelled pictures, whether rendered or photographed, and the folder that caches them.

The folder holds one file for each picture, in a subfolder named after its source.
"""

from collections.abc import Collection
from dataclasses import dataclass, fields, replace
from pathlib import Path

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from safetensors.numpy import load_file, save_file
from torch import Tensor
from tqdm import tqdm

from handhold.arrays import Floats, Pixels
from handhold.cameras import assumed_intrinsics
from handhold.geometry.skeleton import PARENTS
from handhold.pipeline.crops import Circle, Picture, knuckle_direction
from handhold.synthetic.scenes import parts as scene_parts
from handhold.synthetic.scenes.layout import BARE, GRASP, lay_out
from handhold.synthetic.scenes.library import Library
from handhold.synthetic.scenes.raster import on_plane
from handhold.synthetic.scenes.render import Scenes, render
from handhold.training.optimizer import batch_size

BACKGROUND, DOUBTFUL, ARM, HELD, FIRST_HAND = range(5)  # what a pixel shows; hand i has FIRST_HAND + i
FREE = 0.04  # the most of an area that may show a hand, for it to count as showing none
MIDDLE = 0.7  # radii each way: the square inside a circle
CORNER = np.full(2, -0.5)  # a picture's top left corner, since pixels have their centres at whole numbers
NO_JOINTS = np.full((21, 2), np.nan)
RENDERS = "renders"  # the source of rendered scenes
RENDER_SIZE = 288  # pixels
VARIETY = 1024
RENDER_MIX = (0.68, 0.06, 0.2, 0.06)  # grasps, reaching hands, bare hands, things alone
WIDEST = 1.5  # times the usual field of view
LEAST_VISIBLE = 0.004  # share of a scene; a hand that shows less is doubtful


@dataclass(frozen=True)
class HandLabel:
    """In pixels of its picture."""

    circle: Circle  # around the joints, hidden ones too
    direction: Floats  # (2,) from the wrist to the knuckles, in radii
    joints: Floats  # (21, 2), or NaN
    right: float  # 1 or 0, or NaN

    @staticmethod
    def of_joints(joints: Floats, right: float) -> "HandLabel":
        circle = Circle.around(joints)
        return HandLabel(circle, knuckle_direction(joints) / circle.radius, joints, right)

    @property
    def posed(self) -> bool:
        return bool(np.isfinite(self.joints).all())

    @property
    def bones(self) -> list[NDArray[np.int32]]:
        """Their ends (2, 2), for drawing."""
        return list(np.stack([self.joints, self.joints[list(PARENTS)]], 1).round().astype(np.int32))

    def upright(self, size: int, margin: float, turn: float = 0.0, mirrored: bool = False) -> Floats:
        """The similarity (2, 3) to a square crop of `margin` radii each way, in which the hand points down."""
        angle = np.arctan2(-self.direction[0] if mirrored else self.direction[0], self.direction[1])
        scale = size / 2 / margin / max(self.circle.radius, 1)
        return similarity(self.circle.centre, np.full(2, (size - 1) / 2), scale, angle + turn, mirrored)

    def moved(self, matrix: Floats) -> "HandLabel":
        """Under a similarity (2, 3), which may mirror."""
        linear, shift, area = matrix[:, :2], matrix[:, 2], float(np.linalg.det(matrix[:, :2]))
        scale = abs(area) ** 0.5
        circle = Circle(linear @ self.circle.centre + shift, scale * self.circle.radius)
        right = self.right if area > 0 else 1 - self.right
        return HandLabel(circle, linear @ self.direction / scale, self.joints @ linear.T + shift, right)


@dataclass(frozen=True)
class Teaching:
    """What the large model makes of a photograph's N hands."""

    points: Floats  # (N, 799, 3) the joints and then the vertices, in metres in the camera's frame
    held: Floats  # (N,) the chance that each holds anything
    outlines: Pixels  # (H, W) bit i is set within the outline of what hand i holds, hidden parts too


@dataclass(frozen=True)
class LabelledPicture:
    pixels: Pixels  # (H, W, 3)
    parts: Pixels  # (H, W)
    hands: list[HandLabel]
    teaching: Teaching | None = None  # of a photograph as it was labelled

    @property
    def size(self) -> Floats:
        return np.array(self.parts.shape[::-1], float)

    @property
    def intrinsics(self) -> tuple[float, float, float, float]:
        """Those that serving would guess."""
        return assumed_intrinsics(self.parts.shape[1], len(self.parts))

    def warped_pixels(self, matrix: Floats, width: int, height: int) -> Pixels:
        """Resampled as serving resamples: to a camera of unit intrinsics, `matrix` (2, 3) is just another camera's."""
        square = Picture(self.pixels, (1, 1, 0, 0)).through(
            np.vstack([matrix, [0, 0, 1]]), np.eye(3), max(width, height)
        )
        return np.ascontiguousarray(square[:height, :width])

    def scaled_pixels(self, scale: float, multiple: int) -> Pixels:
        """The whole picture, scaled about its `CORNER`, and padded until its sides are multiples of `multiple`."""
        width, height = (multiple * np.ceil(scale * self.size / multiple - 1e-6)).astype(int).tolist()
        return self.warped_pixels(similarity(CORNER, CORNER, scale), width, height)

    def warped(self, matrix: Floats, width: int, height: int) -> "LabelledPicture":
        """Under a similarity (2, 3), and black where there was no picture."""
        return LabelledPicture(
            self.warped_pixels(matrix, width, height),
            np.asarray(cv2.warpAffine(self.parts, matrix, (width, height), flags=cv2.INTER_NEAREST), np.uint8),
            [hand.moved(matrix) for hand in self.hands],
        )

    def is_free(self, circle: Circle) -> bool:
        """Whether `circle` is surely not around a hand: its middle shows next to none, sure or doubtful."""
        (x0, y0), (x1, y1) = (circle.centre + MIDDLE * circle.radius * np.array([[-1], [1]])).clip(0).astype(int)
        shown = np.bincount(self.parts[y0 : y1 + 1, x0 : x1 + 1].ravel(), minlength=FIRST_HAND)
        return bool(shown[DOUBTFUL] + shown[FIRST_HAND:].sum() < FREE * shown.sum())

    def showing(self, pixels: Pixels) -> "LabelledPicture":
        return replace(self, pixels=pixels)

    def save(self, path: Path) -> None:
        rows = [[*h.circle.centre, h.circle.radius, *h.direction, h.right, *h.joints.ravel()] for h in self.hands]
        arrays = {"pixels": self.pixels, "parts": self.parts, "hands": np.array(rows, np.float32).reshape(-1, 48)}
        arrays |= vars(self.teaching) if self.teaching else {}
        path.parent.mkdir(parents=True, exist_ok=True)
        save_file({name: np.ascontiguousarray(array) for name, array in arrays.items()}, path.with_suffix(".partial"))
        path.with_suffix(".partial").replace(path)

    @staticmethod
    def load(path: Path) -> "LabelledPicture":
        arrays = load_file(path)
        hands = [
            HandLabel(Circle(row[:2], float(row[2])), row[3:5], row[6:].reshape(21, 2), float(row[5]))
            for row in arrays["hands"].astype(float)
        ]
        teaching = Teaching(*(arrays[field.name] for field in fields(Teaching))) if "held" in arrays else None
        return LabelledPicture(arrays["pixels"], arrays["parts"], hands, teaching)


def similarity(source: Floats, target: Floats, scale: float, angle: float = 0.0, mirrored: bool = False) -> Floats:
    """The matrix (2, 3) that mirrors, turns and scales about the point `source`, and takes it to `target`."""
    cos, sin = scale * np.cos(angle), scale * np.sin(angle)
    linear = np.array([[cos, -sin], [sin, cos]]) * [-1 if mirrored else 1, 1]
    return np.column_stack([linear, target - linear @ source])


def split(folder: Path, held_out: Collection[str]) -> tuple[list[Path], list[Path]]:
    """The pictures to train on, and those of the sources that have one of `held_out` in their path."""
    training: list[Path] = []
    kept_back: list[Path] = []
    for path in sorted(folder.glob("*/**/*.safetensors")):
        (kept_back if set(held_out) & set(path.relative_to(folder).parts) else training).append(path)
    return training, kept_back


def labelled_scene(scene: Scenes) -> LabelledPicture:
    """Of one scene, without the batch axis."""
    visible = bool(scene.kind <= BARE and scene.visible[0] > LEAST_VISIBLE)
    meanings = np.full(256, BACKGROUND, np.uint8)
    meanings[scene_parts.HAND], meanings[scene_parts.ARM] = FIRST_HAND if visible else DOUBTFUL, ARM
    meanings[scene_parts.FIRST_THING] = HELD if scene.kind == GRASP else BACKGROUND
    joints = (on_plane(scene.joints) / scene.tan + 1) * scene.image.shape[-1] / 2 - 0.5
    hands = [HandLabel.of_joints(joints.cpu().numpy(), float(~scene.left))] if visible else []
    pixels, parts = scene.image.permute(1, 2, 0).cpu().numpy(), scene.labels[0].cpu().numpy()
    return LabelledPicture(pixels, meanings[parts], hands)


def cache_renders(material: Path, count: int, folder: Path, device: torch.device) -> None:
    """Render whichever of the first `count` scenes `folder` lacks."""
    paths = [folder / RENDERS / f"{number:06}.safetensors" for number in range(count)]
    if not (missing := [path for path in paths if not path.exists()]):
        return
    torch.manual_seed(paths.index(missing[0]))
    library = Library(material, device, min(VARIETY, 8 + count), paths.index(missing[0]))
    chunk = batch_size(device, 8)
    for start in tqdm(range(0, len(missing), chunk), "renders", mininterval=10):
        scenes = render(library, lay_out(library, chunk, RENDER_MIX, widest=WIDEST), RENDER_SIZE)
        scenes = Scenes(*(tensor.cpu() for tensor in scenes.tensors()))
        for row, path in enumerate(missing[start : start + chunk]):
            labelled_scene(scenes[row]).save(path)


def as_images(pixels: list[Pixels]) -> Tensor:
    """RGB (B, 3, H, W) from 0 to 1, channels last."""
    return torch.from_numpy(np.stack(pixels)).permute(0, 3, 1, 2) / 255
