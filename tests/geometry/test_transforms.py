"""Seeded properties of alignment, mirrors, frames and depth fusion."""

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from handhold.bundle.manifest import OBJECTS_FILE, shipped_folder
from handhold.bundle.templates import load_templates
from handhold.geometry.depth import fuse_depths
from handhold.geometry.skeleton import skinned, wrist_rotation
from handhold.geometry.transforms import MIRROR, mirrored_pose, nearest_rotation, procrustes, small_rotations
from handhold.geometry.vectors import cross_matrices, normal_matrix, solve_positive

TEMPLATES = list(load_templates(shipped_folder() / OBJECTS_FILE).values())


@pytest.fixture(params=range(5))
def rng(request):
    return np.random.default_rng(request.param)


def any_rotation(rng):
    return Rotation.from_quat(rng.normal(size=4)).as_matrix()


def test_the_nearest_rotation_is_scipys_best_alignment_and_never_a_mirror(rng):
    points, targets = rng.normal(size=(2, 8, 10, 3))
    expected = [Rotation.align_vectors(b, a)[0].as_matrix() for a, b in zip(points, targets, strict=True)]
    np.testing.assert_allclose(nearest_rotation(targets.mT @ points), expected, atol=1e-9)


def test_procrustes_undoes_a_similarity_but_not_a_mirror(rng):
    target = rng.normal(size=(21, 3))
    moved = rng.uniform(0.2, 5) * target @ any_rotation(rng) + rng.normal(size=3)
    np.testing.assert_allclose(procrustes(moved, target), target, atol=1e-9)
    assert np.abs(procrustes(moved @ MIRROR, target) - target).mean() > 0.1


def test_a_mirrored_pose_is_rigid_and_its_own_inverse(rng):
    template, pose = TEMPLATES[rng.integers(len(TEMPLATES))], (any_rotation(rng), rng.normal(size=3))
    mirrored = mirrored_pose(template, *pose)
    assert np.linalg.det(mirrored[0]) == pytest.approx(1)
    ours, seen = (rotation @ template.centre + translation for rotation, translation in (mirrored, pose))
    assert np.linalg.norm(ours - seen * [-1, 1, 1]) < 0.3 * template.size.max()
    for back, start in zip(mirrored_pose(template, *mirrored), pose, strict=True):
        np.testing.assert_allclose(back, start, atol=1e-6)


@pytest.mark.parametrize(("side", "little_finger_x"), [("right", 1), ("left", -1)])
def test_the_wrists_frame_has_y_to_the_fingers_and_z_out_of_the_back(rng, side, little_finger_x):
    """Seen from its back with the fingers up, a right hand has its little finger on the right."""
    joints, rotation = np.zeros((21, 3)), any_rotation(rng)
    joints[[5, 9, 17]] = [[-0.02 * little_finger_x, 0.09, 0], [0, 0.09, 0], [0.04 * little_finger_x, 0.08, 0]]
    np.testing.assert_allclose(wrist_rotation(joints @ rotation.T + rng.normal(size=3), side), rotation, atol=1e-9)


def test_skinning_blends_affine_maps_and_cross_matrices_cross(rng):
    points, weights, maps = rng.normal(size=(9, 3)), rng.random((9, 4)), rng.normal(size=(4, 3, 4))
    expected = np.einsum("vk,kij,vj->vi", weights, maps, np.c_[points, np.ones(9)])
    np.testing.assert_allclose(skinned(points, weights, maps), expected)
    np.testing.assert_allclose(cross_matrices(points[1:]) @ points[0], np.cross(points[1:], points[0]))


def test_depth_fusion_closes_the_gap_and_moves_the_less_certain_depth_more(rng):
    ratio, reach, tan, hand_error = rng.uniform([0.5, -1, 0.05, -4], [2, 1, 0.3, -2])
    errors = hand_error, hand_error - np.log(2), -20  # the object is twice as certain, and the reach exact
    fused = fuse_depths(np, ratio, reach, tan, *errors)
    again = fuse_depths(np, ratio * fused.object_factor / fused.hand_factor, reach, tan, *errors)
    assert again.gap == pytest.approx(0, abs=1e-9)
    assert np.log(fused.hand_factor) == pytest.approx(-4 * np.log(fused.object_factor))


def test_small_rotations_are_exact_rotations_that_match_small_rotation_vectors(rng):
    turns = rng.normal(size=(20, 3))
    large = small_rotations(turns)
    np.testing.assert_allclose(large, nearest_rotation(large), atol=1e-12)
    np.testing.assert_allclose(small_rotations(0.02 * turns), Rotation.from_rotvec(0.02 * turns).as_matrix(), atol=1e-4)


@pytest.mark.parametrize("rows", [0, 5, 96, 500])
def test_normal_equations_give_damped_least_squares(rng, rows):
    slopes, wanted = rng.normal(size=(rows, 8)), rng.normal(size=rows)
    expected = np.linalg.lstsq(np.vstack([slopes, np.eye(8)]), np.r_[wanted, np.zeros(8)])[0]
    np.testing.assert_allclose(solve_positive(normal_matrix(slopes) + np.eye(8), wanted @ slopes), expected, atol=1e-9)
