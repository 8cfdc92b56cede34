"""Labelled pictures, whether rendered or photographed, and the folder that caches them.

The folder holds one file for each picture, in a subfolder named after its source.
"""

from collections.abc import Collection
from dataclasses import dataclass, fields, replace
from pathlib import Path

import cv2
import numpy as np
import torch
from safetensors.numpy import load_file, save_file
from torch import Tensor
from tqdm import tqdm

from handhold.arrays import Floats, Ints, Pixels
from handhold.cameras import assumed_intrinsics
from handhold.pipeline.crops import Circle, Picture, knuckle_direction
from handhold.synthetic.scenes import parts as scene_parts
from handhold.synthetic.scenes.chance import log_uniform
from handhold.synthetic.scenes.layout import BARE, GRASP, lay_out
from handhold.synthetic.scenes.library import Library
from handhold.synthetic.scenes.raster import on_plane
from handhold.synthetic.scenes.render import Scenes, render

BACKGROUND, DOUBTFUL, ARM, HELD, FIRST_HAND = range(5)  # what a pixel shows; hand i has FIRST_HAND + i
FREE = 0.04  # the most of an area that may show a hand, for it to count as showing none
MIDDLE = 0.7  # radii each way: the square inside a circle
CORNER = np.full(2, -0.5)  # a picture's top left corner, since pixels have their centres at whole numbers
NO_JOINTS = np.full((21, 2), np.nan)
RENDERS = "renders"  # the source of rendered scenes
RENDER_SIZE, RENDER_CHUNK = 288, 8  # pixels; scenes rendered at once
VARIETY = 1024
RENDER_MIX = (0.68, 0.06, 0.2, 0.06)  # grasps, reaching hands, bare hands, things alone
KNOWN_WEIGHT = 0.2  # of a known object's grasps, beside 1 for the others, from which alone shapes are learnt
WIDEST = 1.5  # times the usual field of view, so that the shape stage's wide crop is not mostly padding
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
class SceneTruth:
    """What a render knows beyond its pixels, in metres in the camera's frame. See `render.Scenes`."""

    tan: Floats  # (1,)
    kind: Ints  # (1,)
    joints: Floats  # (21, 3)
    vertices: Floats  # (778, 3)
    shape: Ints  # (1,) of the handled thing, whose pose follows
    rotation: Floats  # (3, 3)
    translation: Floats  # (3,)


@dataclass(frozen=True)
class LabelledPicture:
    pixels: Pixels  # (H, W, 3)
    parts: Pixels  # (H, W)
    hands: list[HandLabel]
    truth: SceneTruth | None = None  # of a render as it was rendered

    @property
    def size(self) -> Floats:
        return np.array(self.parts.shape[::-1], float)

    @property
    def intrinsics(self) -> tuple[float, float, float, float]:
        """A render's own, or those that serving would guess."""
        height, width = self.parts.shape
        fx, fy, cx, cy = assumed_intrinsics(width, height)
        return (focal := width / 2 / float(self.truth.tan[0]), focal, cx, cy) if self.truth else (fx, fy, cx, cy)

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
        arrays |= vars(self.truth) if self.truth else {}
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
        truth = SceneTruth(*(arrays[field.name] for field in fields(SceneTruth))) if "tan" in arrays else None
        return LabelledPicture(arrays["pixels"], arrays["parts"], hands, truth)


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
    known = scene.tan[None], scene.kind[None], scene.joints, scene.vertices
    handled = scene.shape[:1], scene.rotation[0], scene.translation[0]
    pixels, parts, *truth = (t.cpu().numpy() for t in (scene.image.permute(1, 2, 0), scene.labels[0], *known, *handled))
    return LabelledPicture(pixels, meanings[parts], hands, SceneTruth(*truth))


def cache_renders(material: Path, count: int, folder: Path, device: torch.device) -> None:
    """Render whichever of the first `count` scenes `folder` lacks."""
    paths = [folder / RENDERS / f"{number:06}.safetensors" for number in range(count)]
    if not (missing := [path for path in paths if not path.exists()]):
        return
    torch.manual_seed(paths.index(missing[0]))
    library = Library(material, device, min(VARIETY, 8 + count), paths.index(missing[0]))
    weights = torch.where(library.grasps.shape < len(library.names), KNOWN_WEIGHT, 1.0)
    for start in tqdm(range(0, len(missing), RENDER_CHUNK), "renders", mininterval=10):
        grasps = library.grasps[torch.multinomial(weights, RENDER_CHUNK, replacement=True)]
        layout, widening = (
            lay_out(library, RENDER_CHUNK, RENDER_MIX, grasps),
            log_uniform(1, WIDEST, (RENDER_CHUNK,), device),
        )
        scenes = render(library, replace(layout, tan=layout.tan * widening), RENDER_SIZE)
        for row, path in enumerate(missing[start : start + RENDER_CHUNK]):
            labelled_scene(scenes[row]).save(path)


def as_images(pixels: list[Pixels]) -> Tensor:
    """RGB (B, 3, H, W) from 0 to 1, channels last."""
    return torch.from_numpy(np.stack(pixels)).permute(0, 3, 1, 2) / 255
