"""Closed surfaces of one fixed topology, for things that have no mesh: a sphere with a radius for each vertex.

Such a surface is star-shaped, so it never passes through itself. It has no holes and no handles.
"""

from functools import cache
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array
from scipy.spatial import ConvexHull

from handhold.arrays import Floats, Ints
from handhold.geometry.triangles import area_vectors
from handhold.geometry.vectors import lengths

VERTICES = 1000  # as many as a template has
# Along a ray, in standard deviations of the solid. A box's corner lies at 3, and a ball's surface at 2.2.
LONGEST_RAY, LEAST_RADIUS, SOFT_EDGE = 3.2, 0.7, 0.3
RAY_STEPS = 14
BLUR_ROUNDS = 3  # over the radii; they remove the steps of the cells and of the rays


class Sphere(NamedTuple):
    directions: Floats  # (1000, 3) unit vectors
    faces: Ints  # (1996, 3) wound outward
    blur: csr_array  # (1000, 1000) takes the mean over each vertex and its neighbours


@cache
def sphere() -> Sphere:
    """A Fibonacci sphere, whose vertices are evenly spread."""
    steps = np.arange(VERTICES) + 0.5
    heights, angles = 1 - 2 * steps / VERTICES, np.pi * (3 - 5**0.5) * steps
    widths = np.sqrt(1 - heights**2)
    directions = np.column_stack([widths * np.cos(angles), widths * np.sin(angles), heights])
    faces = ConvexHull(directions).simplices
    outward = (area_vectors(directions, faces) * directions[faces[:, 0]]).sum(1, keepdims=True) > 0
    faces = np.where(outward, faces, faces[:, ::-1])
    own = np.arange(VERTICES)
    rows, columns = np.r_[faces.ravel(), own], np.r_[np.roll(faces, 1, axis=1).ravel(), own]
    return Sphere(directions, faces, csr_array((1 / np.bincount(rows)[rows], (rows, columns))))


def principal_axes(
    points: Floats, weights: Floats, own_variance: Floats | float = 0.0
) -> tuple[Floats, Floats, Floats]:
    """The weighted mean (3,) of `points` (N, 3), their axes (3, 3) as columns, and their deviations (3,) along those.

    The longest axis comes first, and the three make a rotation. `own_variance` (3,) is the points' own, along x, y, z.
    """
    shares = weights / weights.sum()
    offsets = points - (centre := shares @ points)
    variances, axes = np.linalg.eigh((offsets.T * shares) @ offsets + own_variance * np.eye(3))
    axes = axes[:, ::-1] * np.where(axes[:, ::-1].sum(0) < 0, -1, 1)  # an axis has no sign of its own
    axes[:, 2] *= np.sign(cv2.determinant(axes))
    return centre, axes, np.sqrt(variances[::-1].clip(0))


def in_own_frame(vertices: Floats, faces: Ints) -> tuple[Floats, Floats, Floats]:
    """A surface's vertices along its principal axes, about the middle of its box, and the pose that puts them back."""
    a, b, c = vertices.take(faces.T, 0)
    _, rotation, _ = principal_axes((a + b + c) / 3, lengths(area_vectors(vertices, faces)))
    turned = rotation.T @ vertices.T
    middle = (turned.min(1) + turned.max(1)) / 2
    return turned.T - middle, rotation, rotation @ middle


def wrap_solid(outline: NDArray[np.bool_], middle: Floats, thickness: Floats, mirrored: bool) -> tuple[Floats, Floats]:
    """The vertices (1000, 3) of a surface around a solid, and the centre (3,) about which it is star-shaped.

    The solid is given by square maps (S, S) whose x and y run from −1 to 1: in each cell of `outline` it has
    `thickness` along z, about `middle`. A vertex's radius is how much of its ray lies inside the solid.
    `mirrored` maps give a surface that is wound outward once it is mirrored back.
    """
    cell, (rows, columns) = 2 / len(outline), np.nonzero(outline)
    depths = thickness[rows, columns]
    points = np.column_stack([(columns + 0.5) * cell - 1, (rows + 0.5) * cell - 1, middle[rows, columns]])
    own_variance = np.array([cell**2, cell**2, (depths**3).sum() / depths.sum()]) / 12
    centre, axes, deviations = principal_axes(points, depths, own_variance)
    rays = (
        sphere().directions * deviations * [1, 1, -1 if mirrored else 1]
    ) @ axes.T  # stretched, so that a thin thing's vertices spread evenly too
    step = LONGEST_RAY / RAY_STEPS
    x, y, z = (centre[:, None, None] + rays.T[:, None] * step * (np.arange(RAY_STEPS)[:, None] + 0.5)).astype(
        np.float32
    )
    maps = np.dstack([outline, middle, thickness]).astype(np.float32)
    sampled = cv2.remap(maps, (x + 1) / cell - 0.5, (y + 1) / cell - 0.5, cv2.INTER_LINEAR)
    within, middles, thicknesses = sampled.transpose(2, 0, 1)
    between = np.clip(0.5 + (thicknesses / 2 - abs(z - middles)) / (SOFT_EDGE * deviations[2]), 0, 1)
    radii = np.maximum(step * (within * between).sum(0), LEAST_RADIUS)
    for _ in range(BLUR_ROUNDS):
        radii = sphere().blur @ radii
    return centre + rays * radii[:, None], centre
