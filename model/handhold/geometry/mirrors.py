"""An object's pose as seen in a mirror, for a network that knows only right hands."""

from functools import lru_cache

import numpy as np
from scipy.spatial import KDTree

from handhold.arrays import Floats
from handhold.bundle.templates import Template
from handhold.geometry.triangles import area_vectors

MIRROR = np.diag([-1.0, 1.0, 1.0])  # of the camera's x axis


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
