"""Labelled pictures, whether rendered or photographed, and the folder that caches them.

The folder holds one file for each picture, in a subfolder named after its source.
"""

from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path

import cv2
import numpy as np
from safetensors.numpy import load_file, save_file

from handhold.arrays import Floats, Pixels
from handhold.pipeline.crops import Circle, knuckle_direction

BACKGROUND, DOUBTFUL, ARM, HELD, FIRST_HAND = range(5)  # what a pixel shows; hand i has FIRST_HAND + i
FREE = 0.04  # the most of an area that may show a hand, for it to count as showing none
RENDERS = "renders"  # the source of rendered scenes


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
class LabelledPicture:
    pixels: Pixels  # (H, W, 3)
    parts: Pixels  # (H, W)
    hands: list[HandLabel]

    @property
    def size(self) -> Floats:
        return np.array(self.parts.shape[::-1], float)

    def warped(self, matrix: Floats, width: int, height: int) -> "LabelledPicture":
        """Under a similarity (2, 3), and black where there was no picture."""
        pixels, own = self.pixels, matrix
        while abs(np.linalg.det(own[:, :2])) < 0.3 and min(pixels.shape[:2]) > 1:  # it would alias
            pixels, own = np.asarray(cv2.pyrDown(pixels), np.uint8), own * [2, 2, 1]
        return LabelledPicture(
            np.asarray(cv2.warpAffine(pixels, own, (width, height)), np.uint8),
            np.asarray(cv2.warpAffine(self.parts, matrix, (width, height), flags=cv2.INTER_NEAREST), np.uint8),
            [hand.moved(matrix) for hand in self.hands],
        )

    def is_free(self, circle: Circle) -> bool:
        """Whether `circle` is surely not around a hand: its middle shows next to none, sure or doubtful."""
        (x0, y0), (x1, y1) = (circle.centre + 0.7 * circle.radius * np.array([[-1], [1]])).clip(0).astype(int)
        shown = np.bincount(self.parts[y0 : y1 + 1, x0 : x1 + 1].ravel(), minlength=FIRST_HAND)
        return bool(shown[DOUBTFUL] + shown[FIRST_HAND:].sum() < FREE * shown.sum())

    def showing(self, pixels: Pixels) -> "LabelledPicture":
        return replace(self, pixels=pixels)

    def save(self, path: Path) -> None:
        rows = [[*h.circle.centre, h.circle.radius, *h.direction, h.right, *h.joints.ravel()] for h in self.hands]
        arrays = {"pixels": self.pixels, "parts": self.parts, "hands": np.array(rows, np.float32).reshape(-1, 48)}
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
        return LabelledPicture(arrays["pixels"], arrays["parts"], hands)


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
