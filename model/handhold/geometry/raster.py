"""A depth-buffered triangle rasteriser in NumPy."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from handhold.arrays import Floats, Ints
from handhold.results import Camera


@dataclass(frozen=True)
class Raster:
    """What is nearest at each pixel of an (H, W) image."""

    face: Ints  # (H, W); -1 where nothing is
    depth: Floats  # (H, W); infinite where nothing is
    values: Floats  # (H, W, C); 0 where nothing is


def depth_image(camera: Camera, meshes: Sequence[tuple[Floats, Ints]]) -> Floats:
    """The z (H, W) that `camera` sees of `meshes`, which are vertices and faces. Infinite where nothing is."""
    triangles = np.concatenate([np.empty((0, 3, 3)), *(vertices[faces] for vertices, faces in meshes)])
    nothing = np.empty((len(triangles), 3, 0))
    return rasterise(camera.project(triangles), triangles[..., 2], nothing, camera.width, camera.height).depth


def rasterise(corners: Floats, depths: Floats, values: Floats, width: int, height: int) -> Raster:
    """Draw triangles from their corners' pixels (F, 3, 2), positive depths (F, 3) and values (F, 3, C).

    Pixel centres lie at whole numbers. Depth is interpolated in perspective, the values linearly in the image.
    """
    planes = _planes(corners, np.concatenate([1 / depths[..., None], values], axis=2)).astype(np.float32)
    face, y, first, last = _spans(corners, width, height)
    span, x = _ranges(first, last)
    slope, rise, offset = planes[:, 0, face]
    nearness = slope[span] * x.astype(np.float32) + (rise * y + offset).astype(np.float32)[span]
    # Positive floats sort as their bits do, so one integer maximum finds both the depth and its face.
    keys = np.zeros(height * width, np.int64)
    np.maximum.at(keys, (y * width)[span] + x, nearness.view(np.int32).astype(np.int64) << 32 | (face + 1)[span])

    covered = np.flatnonzero(keys)
    faces = (keys & 0xFFFFFFFF) - 1
    rows, columns = (index.astype(np.float32) for index in np.divmod(covered, width))
    slopes, rises, offsets = np.take(planes, faces[covered], axis=2)
    layers = np.zeros((planes.shape[1], height, width), np.float32)
    for layer, found in zip(layers, slopes * columns + rises * rows + offsets, strict=True):
        layer.ravel()[covered] = found
    depth = np.divide(1, layers[0], out=np.full_like(layers[0], np.inf), where=layers[0] > 0)
    return Raster(faces.reshape(height, width), depth, layers[1:].transpose(1, 2, 0))


def _planes(corners: Floats, values: Floats) -> Floats:
    """Coefficients (3, C, F) of x, y and 1 that give each triangle's values at a pixel."""
    (x1, y1), (x2, y2) = (corners[:, 1:] - corners[:, :1]).transpose(1, 2, 0)
    v1, v2 = (values[:, 1:] - values[:, :1]).transpose(1, 2, 0)
    area = x1 * y2 - x2 * y1
    area = np.where(np.abs(area) < 1e-6, np.inf, area)
    slope, rise = (v1 * y2 - v2 * y1) / area, (v2 * x1 - v1 * x2) / area
    return np.stack([slope, rise, values[:, 0].T - slope * corners[:, 0, 0] - rise * corners[:, 0, 1]])


def _spans(corners: Floats, width: int, height: int) -> tuple[Ints, Ints, Ints, Ints]:
    """The face, row, first column and end column of each run of pixels that a triangle covers."""
    ordered = np.take_along_axis(corners, corners[..., 1:].argsort(axis=1), axis=1).transpose(1, 2, 0)
    face, y = _ranges(_pixel(ordered[0, 1], height), _pixel(ordered[2, 1], height))
    (x0, y0), (x1, y1), (x2, y2) = np.take(ordered, face, axis=2)
    long_side = x0 + (x2 - x0) * (y - y0) / (y2 - y0)
    other_x, other_y = np.where(y < y1, x0, x2), np.where(y < y1, y0, y2)
    short_side = x1 + (other_x - x1) * (y - y1) / (other_y - y1)
    return face, y, _pixel(np.minimum(long_side, short_side), width), _pixel(np.maximum(long_side, short_side), width)


def _pixel(coordinates: Floats, size: int) -> Ints:
    return np.ceil(coordinates).clip(0, size).astype(np.int64)


def _ranges(starts: Ints, ends: Ints) -> tuple[Ints, Ints]:
    """Every whole number of each range, ends excluded, after the index of the range that it belongs to."""
    counts = ends - starts
    owner = np.arange(len(counts)).repeat(counts)
    return owner, np.arange(len(owner)) + (ends - counts.cumsum())[owner]
