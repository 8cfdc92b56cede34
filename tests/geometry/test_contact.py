import igl
import numpy as np
import pytest
import trimesh
from scipy.spatial.transform import Rotation

from handhold.bundle.templates import Template
from handhold.geometry.contact import Surface, measure_contact
from support.grasps import TEMPLATES, surface

HALF = np.array([0.03, 0.05, 0.02])


def surface_of(mesh):
    return Surface(Template("shape", mesh.vertices, mesh.faces))


@pytest.fixture
def box():
    return surface_of(trimesh.creation.box(2 * HALF))


def test_distances_and_directions_of_a_box_match_the_formula(box):
    points = np.random.default_rng(0).normal(size=(5000, 3)) * 0.04
    beyond = np.abs(points) - HALF
    inside = beyond.max(axis=1) < 0
    outward = np.where(inside[:, None], np.eye(3)[beyond.argmax(axis=1)], beyond.clip(0)) * np.sign(points)
    distances, directions = box.query(points)
    assert np.allclose(distances, np.where(inside, beyond.max(axis=1), np.linalg.norm(outward, axis=1)), atol=1e-12)
    assert np.allclose(directions, outward / np.linalg.norm(outward, axis=1, keepdims=True))


def test_points_on_a_face_an_edge_and_a_corner_still_get_a_direction(box):
    places = np.array([[1, 0, 0], [1, 1, 0], [1, 1, -1]])
    distances, directions = box.query(places * HALF)
    assert np.allclose(distances, 0)
    assert np.allclose(directions, places / np.linalg.norm(places, axis=1, keepdims=True))


def test_the_sign_is_right_around_a_needle():
    needle = trimesh.Trimesh([[0, 0, 1], [0.02, 0, 0], [-0.02, 0.002, 0], [-0.02, -0.002, 0]]).convex_hull
    points = np.random.default_rng(1).normal(size=(5000, 3)) * [0.01, 0.002, 0.6]
    inside = ((points[:, None] - needle.triangles_center) * needle.face_normals).sum(axis=2).max(axis=1) < 0
    assert inside.sum() > 50
    assert np.array_equal(surface_of(needle).query(points)[0] < 0, inside)


@pytest.mark.parametrize("name", TEMPLATES)
def test_the_sign_agrees_with_winding_numbers_on_each_template(name):
    template = TEMPLATES[name]
    points = template.vertices + np.random.default_rng(2).normal(size=(1000, 3)) * 0.004
    inside = igl.winding_number(template.vertices.astype(float), template.faces.astype(np.int64), points) > 0.5
    assert np.array_equal(surface(name).query(points)[0] < 0, inside)


@pytest.mark.parametrize("name", ["003_cracker_box", "024_bowl", "037_scissors"])
@pytest.mark.parametrize(("spread", "away"), [(0.02, 0), (0.1, 0), (0.05, 0.5)])
def test_leaving_out_far_points_loses_no_near_one(name, spread, away):
    points = away + spread * np.random.default_rng(3).normal(size=(800, 3))
    exact = surface(name).query(points)[0]
    rows, distances = surface(name).within(points, 0.005)
    assert {*np.flatnonzero(exact <= 0.005), exact.argmin()} <= set(rows)
    assert np.array_equal(distances, exact[rows])
    assert spread < 0.1 or len(rows) < 200


@pytest.mark.parametrize("name", ["003_cracker_box", "006_mustard_bottle", "024_bowl"])
@pytest.mark.parametrize("named", [True, False])
def test_tangent_planes_give_nearly_the_exact_distances(name, named):
    template = TEMPLATES[name]
    whole = surface(name) if named else Surface(Template("", template.vertices, template.faces))
    points = template.vertices + np.random.default_rng(4).normal(size=(1000, 3)) * 0.006
    exact, directions = whole.query(points)
    rows, distances, normals = whole.roughly_within(points, 0.005)
    assert set(np.flatnonzero(exact < 0)) <= set(rows)
    assert np.median(abs(distances - exact[rows])) < 0.0005
    assert np.median(np.vecdot(normals, directions[rows])) > 0.95


@pytest.mark.parametrize("seed", range(3))
def test_contact_of_a_known_patch_in_any_pose(box, seed):
    heights = np.array([-0.003, -0.001, 0.004, 0.006])
    patch = np.c_[[0, 0.01, 0.01, 0], [0, 0, 0.01, 0.01], HALF[2] + heights]
    faces = np.array([[0, 1, 2], [0, 2, 3]])
    areas = trimesh.Trimesh(patch, faces).area_faces
    rng = np.random.default_rng(seed)
    rotation, translation = Rotation.from_rotvec(rng.normal(size=3)).as_matrix(), rng.normal(size=3)
    posed = patch @ rotation.T + translation
    contact = measure_contact(posed, faces, np.array([0, 1, 1, 5]), box, rotation, translation, 0.005)
    assert contact.in_contact and contact.min_distance == 0
    assert (contact.max_penetration, contact.mean_penetration) == pytest.approx((0.003, 0.001))
    assert contact.area == pytest.approx(areas[0] + areas[1] * 2 / 3)
    assert contact.hand_vertex_indices.tolist() == [0, 1, 2]
    assert contact.parts == {"thumb": 2, "index": 0, "middle": 0, "ring": 0, "little": 0, "palm": 1}


def test_a_hand_that_is_clear_of_the_object(box):
    triangle = np.eye(3) * 0.1
    contact = measure_contact(triangle, np.array([[0, 1, 2]]), np.arange(3), box, np.eye(3), np.zeros(3), 0.005)
    assert not contact.in_contact and not len(contact.hand_vertex_indices)
    assert contact.min_distance == pytest.approx(0.05)
    assert contact.area == contact.max_penetration == contact.mean_penetration == 0
