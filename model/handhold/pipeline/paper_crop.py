"""The paper's crop, and its lixel space. A box is (2, 2): the left and top edges, then the right and bottom ones."""

import numpy as np

from handhold.arrays import Floats
from handhold.modeling.paper.config import ASPECT, DEPTH_REACH, LIXELS, SIZE
from handhold.pipeline.crops import Picture

LEAST_SIDE = 120 / 615  # at unit depth: 64 pixels of a squeezed frame of either data set


def whole_box(picture: Picture) -> Floats:
    return np.array([[-0.5, -0.5], picture.size - 0.5])


def box_around(places: Floats) -> Floats:
    return np.stack([places.min(0), places.max(0)])


def squared(box: Floats, picture: Picture, least: float = LEAST_SIDE) -> Floats:
    """The box that the squeeze makes a square: it starts at `box`'s top left, holds it, and is moved into the frame."""
    pixels = picture.matrix.diagonal()[:2] / (ASPECT, 1)  # across a square of unit height at unit depth
    extent = max(least, *(box[1] - box[0]) / pixels) * pixels
    first, last = whole_box(picture)
    corner = np.minimum(np.maximum(box[0], first), last - extent)
    return np.stack([corner, corner + extent])


def crop_matrix(box: Floats, picture: Picture, mirrored: bool) -> Floats:
    """The intrinsics (3, 3) of the crop that shows `box`. A `mirrored` one sees the camera's frame with x negated."""
    scale = SIZE / (box[1] - box[0])
    (fx, fy), (cx, cy) = scale * picture.matrix.diagonal()[:2], scale * (picture.matrix[:2, 2] - box[0]) - 0.5
    return np.array([[fx, 0, SIZE - 1 - cx if mirrored else cx], [0, fy, cy], [0, 0, 1]])


def from_lixels(lixels: Floats, matrix: Floats, wrist_depth: float) -> Floats:
    """Metres (N, 3) in the frame of the crop's camera."""
    depth = np.maximum(wrist_depth + (lixels[:, 2:] / (LIXELS / 2) - 1) * DEPTH_REACH, 1e-3)
    rays = (lixels[:, :2] * (SIZE / LIXELS) - matrix[:2, 2]) / matrix.diagonal()[:2]
    return np.hstack([rays * depth, depth])


def to_lixels(points: Floats, matrix: Floats, wrist_depth: float) -> Floats:
    pixels = points / points[:, 2:] @ matrix[:2].T
    return np.hstack([pixels * (LIXELS / SIZE), ((points[:, 2:] - wrist_depth) / DEPTH_REACH + 1) * (LIXELS / 2)])
