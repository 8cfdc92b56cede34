"""The closed surfaces of things without a name."""

import numpy as np
import pytest
import trimesh
from scipy.spatial.transform import Rotation

from handhold.bundle.templates import Template
from handhold.geometry.contact import Surface
from handhold.geometry.star_shapes import in_own_frame, sphere, wrap_solid

Y, X = (np.indices((48, 48)) + 0.5) / 24 - 1


def slab(rng):
    """The maps of a box that is turned about z, its centre, and its extents from the longest."""
    extents, centre, angle = (
        rng.uniform([0.8, 0.4, 0.08], [1.2, 0.6, 0.3]),
        rng.uniform(-0.2, 0.2, 3),
        rng.uniform(0, 7),
    )
    along, across = (np.dstack([X, Y]) - centre[:2]).dot(Rotation.from_euler("z", angle).as_matrix()[:2, :2]).T
    outline = ((abs(along) < extents[0] / 2) & (abs(across) < extents[1] / 2)).T
    return (outline, np.full(X.shape, centre[2]), np.full(X.shape, extents[2])), centre, extents


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("seed", range(5))
def test_a_wrapped_box_is_closed_wound_outward_and_of_its_size(seed, mirrored):
    maps, centre, extents = slab(np.random.default_rng(seed))
    flip = [-1 if mirrored else 1, 1, 1]
    vertices = wrap_solid(*maps, mirrored)[0] * flip
    mesh = trimesh.Trimesh(vertices, sphere().faces, process=False)
    assert mesh.is_watertight and mesh.volume == pytest.approx(extents.prod(), rel=0.2)
    own, rotation, translation = in_own_frame(vertices, sphere().faces)
    np.testing.assert_allclose(np.ptp(own, axis=0), extents, rtol=0.15)
    np.testing.assert_allclose(translation, centre * flip, atol=0.02)
    np.testing.assert_allclose(own @ rotation.T + translation, vertices, atol=1e-9)
    assert np.linalg.det(rotation) == pytest.approx(1)


@pytest.mark.parametrize("outline", [np.hypot(X - 0.02, Y - 0.02) < 0.01, abs(np.hypot(X, Y) - 0.7) < 0.05])
def test_a_single_cell_and_a_ring_still_give_a_solid(outline):
    vertices, _ = wrap_solid(outline, np.zeros(X.shape), np.full(X.shape, 0.01), False)
    assert trimesh.Trimesh(vertices, sphere().faces, process=False).volume > 0


@pytest.mark.parametrize("seed", range(5))
def test_pruning_by_the_box_keeps_every_near_point_and_the_nearest(seed):
    rng = np.random.default_rng(seed)
    surface = Surface(Template("", 0.1 * wrap_solid(*slab(rng)[0], False)[0], sphere().faces))
    points = rng.normal(0, 0.04, (400, 3)) + np.array([0, 0, 0.1 * seed])
    distances = surface.query(points)[0]
    rows, kept = surface.within(points, 0.005)
    assert {*np.flatnonzero(distances <= 0.005), distances.argmin()} <= set(rows) and len(rows) < len(points)
    np.testing.assert_allclose(kept, distances[rows])
