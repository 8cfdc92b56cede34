"""Procrustes alignment, and poses as seen in a mirror."""

from functools import lru_cache

import numpy as np
from scipy.spatial import KDTree

from handhold.arrays import Floats
from handhold.bundle.templates import Template
from handhold.geometry.triangles import area_vectors
from handhold.geometry.vectors import cross_matrices

MIRROR = np.diag([-1.0, 1.0, 1.0])  # of the camera's x axis
MIRRORED_TURN = -MIRROR.diagonal()  # the factors that take a rotation vector to its image in that mirror
_IDENTITY = np.eye(3)


def nearest_rotation(matrices: Floats) -> Floats:
    """The rotations (..., 3, 3) nearest to `matrices`, never mirrors: the special orthogonal Procrustes problem.

    For the sum of b aᵀ over pairs of centred points, it is the rotation that best takes each a to its b.
    SciPy's `Rotation.align_vectors` agrees but takes no batch: 1.4 ms of CPU time for a hand's 16 bones, against 0.05
    here (SciPy 1.17). Its `from_matrix` refuses a matrix with a negative determinant.
    """
    u, _, vt = np.linalg.svd(matrices)
    u[..., 2] *= np.linalg.det(u @ vt)[..., None]
    rotations: Floats = u @ vt
    return rotations


def small_rotations(turns: Floats) -> Floats:
    """Exact rotations (..., 3, 3) that match the rotation vectors `turns` (..., 3) while those are small.

    This is the Cayley transform, which takes far fewer array operations than Rodrigues' formula.
    """
    crossed = cross_matrices(turns)
    shares = 1 / (1 + np.vecdot(turns, turns) / 4)
    rotations: Floats = _IDENTITY + shares[..., None, None] * (crossed + crossed @ crossed / 2)
    return rotations


def procrustes(points: Floats, target: Floats) -> Floats:
    """`points` (N, 3) after the rotation, scaling and shift that best fit `target` (N, 3). It never mirrors."""
    centred, middle = points - points.mean(0), target.mean(0)
    covariance = (target - middle).T @ centred
    rotation = nearest_rotation(covariance)
    scale = np.sum(rotation * covariance) / np.square(centred).sum()
    return np.asarray(scale * centred @ rotation.T + middle)


@lru_cache(maxsize=256)
def _own_reflection(template: Template) -> tuple[Floats, Floats]:
    """The reflection `matrix @ point + shift`, in a principal or coordinate plane, that best keeps the shape."""
    points = template.vertices[template.faces].mean(1).astype(float)
    areas = np.linalg.norm(area_vectors(template.vertices, template.faces), axis=1)
    centre = np.average(points, 0, areas)
    normals = [*np.linalg.eigh(np.cov(points.T, aweights=areas))[1].T, *np.eye(3)]
    tree = KDTree(points - centre)
    reflections = (np.eye(3) - 2 * np.outer(normal, normal) for normal in normals)
    matrix = min(reflections, key=lambda reflection: tree.query(tree.data @ reflection)[0].mean())
    return matrix, centre - matrix @ centre


def mirrored_pose(template: Template, rotation: Floats, translation: Floats) -> tuple[Floats, Floats]:
    """The rigid pose that puts `template` nearest to its image under `MIRROR`. Applied twice, it changes nothing."""
    matrix, shift = _own_reflection(template)
    return MIRROR @ rotation @ matrix, MIRROR @ (rotation @ shift + translation)
