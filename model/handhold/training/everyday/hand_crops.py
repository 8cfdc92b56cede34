"""Crops around one labelled hand, cut by serving's own virtual camera, and as varied as users' pictures are."""

from dataclasses import dataclass

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from handhold.arrays import Floats, Pixels
from handhold.pipeline.crops import NEVER_ZERO, Circle, Picture, View
from handhold.training.augmentation import LEAST_HAND_RADIUS, degraded, log_uniform, recoloured
from handhold.training.everyday.collages import Pool
from handhold.training.everyday.labels import HandLabel, LabelledPicture, similarity

Mask = NDArray[np.bool_]
RESOLUTIONS = (70, 600)  # pixels that a crop spans in a user's picture; above its own size, nothing is lost
DEGRADED_SHARE = 0.6


@dataclass(frozen=True)
class Aim:
    """Where a crop looks, in pixels of the picture."""

    circle: Circle
    direction: Floats  # (2,) that points down in the crop

    @staticmethod
    def at(hand: HandLabel, picture: LabelledPicture) -> "Aim":
        least = LEAST_HAND_RADIUS * picture.intrinsics[0] / picture.truth.joints[:, 2].mean() if picture.truth else 0
        return Aim(Circle(hand.circle.centre, max(hand.circle.radius, float(least))), hand.direction)

    def jittered(self, rng: Generator, error: float, turn: float) -> "Aim":
        """`error` is the deviation of its centre in radii, and about that of its log radius; `turn` is in radians."""
        centre = self.circle.centre + error * self.circle.radius * rng.standard_normal(2)
        turned = similarity(np.zeros(2), np.zeros(2), 1, rng.normal(0, turn))[:, :2] @ self.direction
        return Aim(Circle(centre, self.circle.radius * np.exp(1.2 * error * rng.standard_normal())), turned)


class HandCrop:
    """`pixels` (S, S, 3) start as the plain crop. The other methods change them in place."""

    def __init__(self, picture: LabelledPicture, aim: Aim, margin: float, mirrored: bool, size: int) -> None:
        self.source, self.camera, self.size = picture, Picture(picture.pixels, picture.intrinsics), size
        self.view = self.camera.view_of(aim.circle, margin, aim.direction + NEVER_ZERO, mirrored)
        self.pixels = self.camera.crop(self.view, size)

    def mask(self, of_picture: Mask) -> Mask:
        return Picture(of_picture * np.uint8(255), self.source.intrinsics).crop(self.view, self.size) > 127

    def resampled(self, image: Pixels, view: View) -> Pixels:
        """What this crop sees of `image`, which is another crop of the same picture through `view`."""
        focal, middle = len(image) / 2 / view.tan, (len(image) - 1) / 2
        relative = View(self.view.rotation @ view.rotation.T, self.view.tan)
        return Picture(image, (focal, focal, middle, middle)).crop(relative, self.size)

    def show_through(self, rng: Generator, kept: Mask, photographs: Pool) -> None:
        """Replace all but `kept` by a piece of one of `photographs`."""
        other, size = photographs.draw(rng), self.size
        scale, focus = (
            size / float(other.size.min()) * log_uniform(rng, 1.1, 2.5),
            other.size * rng.uniform(0.35, 0.65, 2),
        )
        matrix = similarity(focus, np.full(2, size / 2), scale, rng.uniform(-np.pi, np.pi), rng.random() < 0.5)
        piece = cv2.warpAffine(other.pixels, matrix, (size, size), borderMode=cv2.BORDER_REFLECT)
        opacity = cv2.GaussianBlur(kept.astype(np.float32), (0, 0), log_uniform(rng, 0.5, 1.2))
        self.pixels = np.asarray(cv2.blendLinear(self.pixels, piece, opacity, 1 - opacity), np.uint8)

    def cut_off(self, rng: Generator, sides: int, distances: tuple[float, float]) -> None:
        """Black beyond `sides` edges of an imagined picture, at `distances` from the middle in half sides."""
        for angle in rng.uniform(-np.pi, np.pi) + np.arange(sides) * np.pi / 2:
            outward, along = self.size * np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
            edge = (self.size + outward * rng.uniform(*distances)) / 2
            corners = edge + np.array([along, -along, outward - along, outward + along])
            cv2.fillConvexPoly(self.pixels, corners.astype(np.int32), (0, 0, 0))

    def photograph(self, rng: Generator) -> None:
        """As another camera would see it: in other colours, and often coarse, blurred or compressed."""
        pixels, side = recoloured(rng, self.pixels, 0.8), int(log_uniform(rng, *RESOLUTIONS))
        if side < self.size:
            pixels = np.asarray(cv2.resize(pixels, (side, side), interpolation=cv2.INTER_AREA), np.uint8)
        pixels = degraded(rng, pixels) if rng.random() < DEGRADED_SHARE else pixels
        self.pixels = np.asarray(cv2.resize(pixels, (self.size, self.size)), np.uint8)
