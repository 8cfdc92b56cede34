"""Values drawn as colours on a prediction's meshes."""

import cv2
import numpy as np

from handhold.arrays import Floats, Pixels
from handhold.formats.viewpoints import grasp_axis, points_of, turned
from handhold.geometry.raster import rasterise
from handhold.geometry.triangles import vertex_normals
from handhold.results import Prediction

VIEWS = 4


def heat_colours(values: Floats) -> Floats:
    """RGB (N, 3) from 0 to 255: dark blue at the least of `values` (N,), through green, to red at the greatest."""
    levels = np.rint(255 * (values - values.min()) / max(float(np.ptp(values)), 1e-12)).astype(np.uint8)
    return np.asarray(cv2.applyColorMap(levels[:, None], cv2.COLORMAP_TURBO)[:, 0, ::-1], float)


def draw_around(prediction: Prediction, colours: Floats, marked: int, size: int) -> Pixels:
    """Four views (size, 4·size, 3) a quarter turn apart, the first along the camera's axis.

    `colours` (N, 3) and the `marked` vertex, which gets a ring even where it is hidden, follow `points_of`.
    """
    hand, held = prediction.hand, prediction.object
    offset = len(hand.vertices) if hand else 0
    faces = np.vstack([part.faces + start for part, start in [(hand, 0), (held, offset)] if part])
    tiles = []
    for view in (turned(prediction, 2 * np.pi * step / VIEWS * grasp_axis(prediction), size) for step in range(VIEWS)):
        points = points_of(view)
        pixels, lit = view.camera.project(points), colours * (0.5 + 0.5 * np.abs(vertex_normals(points, faces)[:, 2:]))
        raster = rasterise(pixels[faces], points[faces, 2], lit[faces], size, size)
        tile = np.ascontiguousarray(np.where(raster.face[..., None] < 0, 255, raster.values).clip(0, 255), np.uint8)
        tiles.append(cv2.circle(tile, np.rint(pixels[marked]).astype(int).tolist(), 5, (255, 0, 255), 2, cv2.LINE_AA))
    return np.hstack(tiles).astype(np.uint8)
