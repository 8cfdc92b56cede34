"""Normals and areas of a triangle mesh: vertices (V, 3) and outward-wound faces (F, 3)."""

import numpy as np

from handhold.arrays import Floats, Ints


def unit(vectors: Floats) -> Floats:
    """Vectors (..., 3) scaled to length 1. A zero vector becomes +z, so that no NaN spreads."""
    lengths = np.sqrt(np.einsum("...i,...i", vectors, vectors))[..., None]
    return np.where(lengths > 1e-30, vectors / np.maximum(lengths, 1e-30), (0.0, 0.0, 1.0))


def area_vectors(vertices: Floats, faces: Ints) -> Floats:
    """Each face's outward normal (F, 3), as long as the face's area."""
    a, b, c = np.take(vertices, faces.T, axis=0)
    (ux, uy, uz), (vx, vy, vz) = (b - a).T, (c - a).T
    areas: Floats = np.array([uy * vz - uz * vy, uz * vx - ux * vz, ux * vy - uy * vx]).T / 2
    return areas


def sum_at(indices: Ints, vectors: Floats, count: int) -> Floats:
    """Add each of `vectors` (N, 3) to the row of a (count, 3) result that `indices` (N,) names."""
    return np.stack([np.bincount(indices, column, count) for column in vectors.T], axis=1).astype(np.float64)


def vertex_normals(vertices: Floats, faces: Ints) -> Floats:
    """Unit normals (V, 3), weighted by the faces' areas."""
    return unit(sum_at(faces.ravel(), area_vectors(vertices, faces).repeat(3, axis=0), len(vertices)))
