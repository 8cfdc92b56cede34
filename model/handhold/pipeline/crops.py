"""Crops as virtual cameras. Each looks straight at its subject, so the subject looks the same anywhere in an image."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import cv2
import numpy as np

from handhold.arrays import Floats, Pixels
from handhold.images import Photo
from handhold.lens import Distortion, lens_of
from handhold.modeling.compact.config import PADDING

NEVER_ZERO = 1e-9  # added to a direction or a length that may vanish
_NEAREST_SHARE = 0.2  # of the subject's depth; keeps a guess in a very wide view before the camera
_MESH_STEP = 8  # a crop's pixels between the rays that are traced through a lens; the rest are interpolated
_LEAST_FORWARD = 1e-3  # the z of a ray that points sideways or backwards, and so misses the picture
_ALIASING_STEP = 0.9  # source pixels for each of a crop's, from which to twice which no detail aliases
_TO_KNUCKLES = np.eye(21)[5::4].mean(0) - np.eye(21)[0]
_CORNERS = np.array([[0.0, 1, 0, 1], [0, 0, 1, 1], [0, 0, 0, 0]])  # of a unit square, as columns
_MOST_OF_A_PICTURE = 0.5  # of its area; for a crop that shows more, the whole is halved, which serves later crops too


@dataclass(frozen=True)
class Circle:
    """In pixels of a picture."""

    centre: Floats
    radius: float

    @staticmethod
    def around(places: Floats) -> "Circle":
        rows = places.T.copy()  # NumPy runs along two long rows much faster than across many short ones
        centre = (rows.min(1) + rows.max(1)) / 2
        x, y = rows - centre[:, None]
        return Circle(centre, math.sqrt((x * x + y * y).max()))

    def _common(self, other: "Circle") -> float:
        """A quarter of the area that the squares around them share."""
        reach, (x, y) = min(self.radius, other.radius), abs(self.centre - other.centre).tolist()
        return math.prod(max(0, min(reach, (self.radius + other.radius - gap) / 2)) for gap in (x, y))

    def overlap(self, other: "Circle") -> float:
        """The intersection over union of the squares around them."""
        return (common := self._common(other)) / (self.radius**2 + other.radius**2 - common)

    def nesting(self, other: "Circle") -> float:
        """The share of the smaller one's square that lies in the other's."""
        return self._common(other) / min(self.radius, other.radius) ** 2

    def distance(self, other: "Circle") -> float:
        """How unlike they are: the offset in radii, or the log ratio of the radii, whichever is larger."""
        return max(math.dist(self.centre, other.centre) / other.radius, abs(math.log(self.radius / other.radius)))


def box_around(places: Floats) -> Floats:
    """The box (2, 2) around `places` (N, 2): the left and top edges, then the right and bottom ones."""
    rows = places.T.copy()
    return np.array([rows.min(1), rows.max(1)])


def knuckle_direction(joints: Floats) -> Floats:
    """From the wrist to the mean of the fingers' knuckles, for joints (21, 2)."""
    direction: Floats = _TO_KNUCKLES @ joints
    return direction


@dataclass(frozen=True)
class View:
    rotation: Floats  # (3, 3) from the picture's camera to this one; a mirroring one has determinant −1
    tan: float  # of half the field of view

    @property
    def mirrored(self) -> bool:
        return cv2.determinant(self.rotation) < 0

    def depth_of(self, points: Floats) -> float:
        """The mean depth in this view of `points` (N, 3) in the picture's camera."""
        return float((points @ self.rotation[2]).sum()) / len(points)

    def to_crop(self, points: Floats, depth: float) -> Floats:
        """Crop coordinates (N, 3): x and y run from −1 to 1, and z, in the same unit at `depth`, counts from there."""
        own = points @ self.rotation.T
        return np.concatenate([own[:, :2] / own[:, 2:], own[:, 2:] / depth - 1], 1) / self.tan

    def from_crop(self, places: Floats, depth: float) -> Floats:
        """From crop coordinates (..., 3) to metres in this view's own frame."""
        depths = depth * np.maximum(1 + self.tan * places[..., 2:], _NEAREST_SHARE)
        return np.concatenate([self.tan * places[..., :2] * depths, depths], -1)


@cache
def _from_cells(size: int) -> Floats:
    """From the pixels of a square image to places from −1 to 1."""
    return np.array([[2 / size, 0, 1 / size - 1], [0, 2 / size, 1 / size - 1], [0, 0, 1]])


def _cross(a: Sequence[float], b: Sequence[float]) -> tuple[float, float, float]:
    return a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]


def _halve(pixels: Pixels) -> Pixels:
    even = pixels[: len(pixels) // 2 * 2, : pixels.shape[1] // 2 * 2]
    return np.asarray(cv2.resize(even, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA), np.uint8)


class Picture:
    """RGB pixels (H, W, 3) and their camera. Pixels are those of the image as sent; only crops are undistorted."""

    def __init__(
        self, image: Pixels | Photo, intrinsics: tuple[float, float, float, float], distortion: Distortion | None = None
    ) -> None:
        self._lens = lens_of(distortion) if distortion and any(distortion) else None
        fx, fy, cx, cy = intrinsics
        self.matrix = np.array([[fx, 0, cx], [0, fy, cy], [0, 0, 1]])
        self._focal, self._centre = self.matrix.diagonal()[:2].copy(), self.matrix[:2, 2].copy()
        self._photo = image if isinstance(image, Photo) else Photo(image)
        self.size = np.array(self._photo.size)
        self._levels = {self._photo.halvings: self._photo.pixels}
        self.uncropped: Picture | None = None  # the same camera's whole image, if this is a `box` of it

    @property
    def whole(self) -> Circle:
        """The circle inside the smallest square that holds the picture."""
        return Circle((self.size - 1) / 2, self.size.max() / 2)

    def unproject(self, view: View, places: Floats) -> Floats:
        """Our pixels (N, 2) of `places` (N, 2) from −1 to 1 across a crop through `view`."""
        return self.project(places @ (view.tan * view.rotation[:2]) + view.rotation[2])

    def project(self, points: Floats) -> Floats:
        """Our pixels (..., 2) of camera-frame `points` (..., 3)."""
        places = points[..., :2] / points[..., 2:]
        shown = self._lens.distort(places) if self._lens else places
        pixels: Floats = shown * self._focal + self._centre
        return pixels

    def undistorted(self, pixels: Floats) -> Floats:
        """Where a pinhole camera with the same intrinsics would show our `pixels` (..., 2)."""
        if not self._lens:
            return pixels
        ideal: Floats = self._lens.undistort((pixels - self._centre) / self._focal) * self._focal + self._centre
        return ideal

    def view_of(self, circle: Circle, margin: float, down: Floats | None = None, mirrored: bool = False) -> View:
        """A view that spans `margin` radii each way, turned so that the direction `down` (2,) points down."""
        if self._lens:  # which stretches the circle and turns the direction, by its slopes there
            centre, *beside = self.undistorted(circle.centre + np.eye(3, 2, -1))
            slopes = beside - centre
            circle = Circle(centre, circle.radius * abs(np.linalg.det(slopes)) ** 0.5)
            down = None if down is None else down @ slopes
        # Plain numbers: on three of them, each call of NumPy would cost more than all the arithmetic.
        right, below = ((circle.centre - self._centre) / self._focal).tolist()
        obliquity = math.hypot(right, below, 1)
        z = right / obliquity, below / obliquity, 1 / obliquity
        x = _cross((0, 1, 0) if down is None else (*(down / self._focal).tolist(), 0), z)
        x_length, y = math.hypot(*x), _cross(z, x)
        rotation = np.array([x, y, z]) / [[-x_length if mirrored else x_length], [x_length], [1]]
        # Off the axis, the image stretches things by the obliquity across and by its square along the radius.
        return View(rotation, float(margin * circle.radius / math.sqrt(math.prod(self._focal)) / obliquity**1.5))

    def crop(self, view: View, size: int) -> Pixels:
        return self._trace(view.rotation.T * (view.tan, view.tan, 1) @ _from_cells(size), size)

    def square(self, circle: Circle, size: int) -> Pixels:
        """The upright square around `circle`."""
        (x, y), radius = circle.centre, circle.radius
        return self._warp(np.array([[radius, 0, x], [0, radius, y], [0, 0, 1]]) @ _from_cells(size), size)

    def through(self, matrix: Floats, rotation: Floats, size: int) -> Pixels:
        """The square image of a camera with intrinsics `matrix` (3, 3), whose frame is ours after `rotation`."""
        return self._trace(rotation.T @ np.linalg.inv(matrix), size)

    def _halved(self, times: int) -> Pixels:
        if times not in self._levels:
            self._levels[times] = _halve(self._halved(times - 1)) if times else self._photo.full()
        return self._levels[times]

    def _level(self, step: float) -> int:
        """How often to halve the picture for a crop that takes one pixel for each `step` of ours."""
        return int(math.log2(max(1, min(step / _ALIASING_STEP, *self._photo.size))))

    def _trace(self, to_rays: Floats, size: int) -> Pixels:
        """Resample through a map (3, 3) from the result's pixels to rays in our camera's frame, and the lens."""
        if not self._lens:
            return self._warp(self.matrix @ to_rays, size)
        # One node more on each side, since enlarging does not extrapolate.
        nodes = (np.arange(-1, math.ceil(size / _MESH_STEP) + 1) + 0.5) * _MESH_STEP - 0.5
        rays = np.dstack([*np.meshgrid(nodes, nodes), np.ones((len(nodes),) * 2)]) @ to_rays.T
        rays[..., 2] = np.maximum(rays[..., 2], _LEAST_FORWARD)
        mesh, middle = self.project(rays), len(nodes) // 2
        cell = np.array([mesh[middle, middle - 1], mesh[middle - 1, middle]]) - mesh[middle, middle]
        level = self._level(abs(np.linalg.det(cell)) ** 0.5 / _MESH_STEP)
        coarse = ((mesh + 0.5) * 0.5**level - 0.5).astype(np.float32)
        inside = slice(_MESH_STEP, _MESH_STEP + size)
        places = cv2.resize(coarse, None, fx=_MESH_STEP, fy=_MESH_STEP)[inside, inside]
        x, y = cv2.split(places)
        return np.asarray(cv2.remap(self._halved(level), x, y, cv2.INTER_LINEAR, borderValue=(PADDING,) * 3), np.uint8)

    def _shown_part(self, homography: Floats, size: int, level: int) -> tuple[Pixels, int, int]:
        """Pixels halved `level` times that hold all that a crop shows, and their first column and row.

        A tracked hand may be all that is wanted of a large frame, and halving the rest would take longer than the crop.
        """
        finer = [times for times in self._levels if times <= level]
        if level in finer or not finer:
            return self._halved(level), 0, 0
        corners = homography @ (size * _CORNERS + [[-0.5], [-0.5], [1]])
        if corners[2].min() > 0:  # or the crop reaches beyond the horizon
            low, high = box_around((corners[:2] / corners[2]).T) / 2**level
            # With a pixel to spare for interpolation, and at least one in all.
            whole = self.size >> level
            low = np.minimum(np.maximum(low - 2, 0), whole - 1).astype(int)
            high = np.minimum(np.maximum(high + 2, low + 1), whole).astype(int)
            if math.prod(high - low) < _MOST_OF_A_PICTURE * math.prod(whole):
                halvings = level - max(finer)
                (x0, y0), (x1, y1) = (low << halvings).tolist(), (high << halvings).tolist()
                part = self._levels[max(finer)][y0:y1, x0:x1]
                for _ in range(halvings):
                    part = _halve(part)
                return part, x0 >> halvings, y0 >> halvings
        return self._halved(level), 0, 0

    def _warp(self, homography: Floats, size: int) -> Pixels:
        """Resample through a map from the result's pixels to ours, from a copy halved often enough not to alias."""
        tilt_x, tilt_y, at_origin = homography[2].tolist()
        middle = (tilt_x + tilt_y) * size / 2 + at_origin
        level = self._level(math.sqrt(abs(cv2.determinant(homography) / middle**3)))
        (pixels, left, top), scale = self._shown_part(homography, size, level), 0.5**level
        shrink = np.array([[scale, 0, (scale - 1) / 2 - left], [0, scale, (scale - 1) / 2 - top], [0, 0, 1]])
        to_pixels, flags = shrink @ homography, cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        if tilt_x or tilt_y:
            warped = cv2.warpPerspective(pixels, to_pixels, (size, size), flags=flags, borderValue=(PADDING,) * 3)
        else:  # up to twice as quick
            affine = to_pixels[:2] / at_origin
            warped = cv2.warpAffine(pixels, affine, (size, size), flags=flags, borderValue=(PADDING,) * 3)
        return np.asarray(warped, np.uint8)
