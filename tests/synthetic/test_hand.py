"""The hand mesh, its rig, and the steps that keep a predicted hand a possible one."""

import numpy as np
import pytest
import torch
import trimesh
from scipy.spatial.transform import Rotation

from handhold.bundle.hand_model import HandModel
from handhold.bundle.manifest import HAND_FILE, shipped_folder
from handhold.bundle.templates import Template
from handhold.geometry.contact import Surface
from handhold.geometry.hand_rig import served_rig
from handhold.geometry.skeleton import PARENTS, TIP_JOINTS, TIP_VERTICES, wrist_rotation
from handhold.pipeline.collision import CollisionSolver
from handhold.pipeline.config import CollisionConfig, HandConfig
from handhold.pipeline.estimates import ObjectEstimate
from handhold.synthetic.scenes.poses import free_poses, grasp_poses, random_builds
from handhold.synthetic.scenes.rig import RIG_FILE, Build, Rig
from support import SHARED

REFERENCES = SHARED / "hand"
HAND, RIG = HandModel.load(shipped_folder() / HAND_FILE), Rig.load(RIG_FILE)


def posed_hands(count):
    torch.manual_seed(0)
    angles = torch.cat([poses(count // 2, "cpu") for poses in (free_poses, grasp_poses)])
    return RIG.skin(angles, random_builds(count, "cpu"), RIG.mesh_indices)[0].double().numpy()


def bones(vertices):
    joints = HAND.regressor @ vertices
    return np.linalg.norm(joints - joints[list(PARENTS)], axis=1)[1:]


def test_the_mesh_is_one_outward_sheet_that_is_open_only_at_the_wrist():
    mesh = trimesh.Trimesh(HAND.vertices, HAND.faces, process=False)
    rim = mesh.edges[trimesh.grouping.group_rows(mesh.edges_sorted, require_count=1)]
    assert (HAND.vertices.shape, HAND.faces.shape, len(rim), mesh.euler_number) == ((778, 3), (1538, 3), 16, 1)
    assert mesh.is_winding_consistent
    assert 2.5e-4 < mesh.volume < 5e-4
    assert HAND.vertices[rim, 1].max() < 0.01


def test_the_rig_and_the_served_hand_are_the_same_hand():
    np.testing.assert_array_equal(RIG.vertices[RIG.mesh_indices], HAND.vertices)
    np.testing.assert_array_equal(RIG.regressor, HAND.regressor)
    assert HAND.regressor[list(TIP_JOINTS)].argmax(1).tolist() == list(TIP_VERTICES)
    assert HAND.parts[list(TIP_VERTICES)].tolist() == [1, 2, 3, 4, 5]


@pytest.mark.skipif(not REFERENCES.is_dir(), reason="needs the references in ../shared/hand")
def test_joints_and_vertex_order_agree_with_mano():
    regressor = np.load(REFERENCES / "joint_regressor.npy")
    assert np.linalg.norm((regressor - HAND.regressor) @ posed_hands(200), axis=-1).mean() < 0.003
    flat = trimesh.load_mesh(REFERENCES / "mano_order_right.obj", process=False, maintain_order=True).vertices
    joints = regressor @ flat
    assert np.linalg.norm((flat - joints[0]) @ wrist_rotation(joints, "right") - HAND.vertices, axis=1).mean() < 0.002


@pytest.mark.parametrize(("side", "mirror"), [("right", 1), ("left", -1)])
def test_z_leaves_the_back_of_either_hand(side, mirror):
    nails = RIG.normals[(RIG.nails > 0.9) & (RIG.vertices[:, 1] > 0.12)].mean(0).numpy()
    turn = Rotation.random(random_state=3).as_matrix() * [mirror, 1, 1]
    rotation = wrist_rotation(HAND.regressor @ HAND.vertices @ turn.T, side)
    assert np.linalg.det(rotation) == pytest.approx(1)
    assert rotation[:, 2] @ turn @ nails > 0.8 * np.linalg.norm(nails)


def test_the_served_rig_can_take_the_poses_of_the_scenes_hands():
    rig = served_rig()
    for vertices in posed_hands(10):
        fitted = rig.vertices(rig.fit(vertices, rig.regressor[0] @ vertices, "right", HandConfig.bone_play))
        assert np.linalg.norm(HAND.regressor @ (fitted - vertices), axis=1).mean() < 0.004


def settle(vertices, template, sight, touching):
    """In the object's frame, seen from far away along `sight`."""
    place = 100 * np.array(sight)
    moved, pose = CollisionSolver(HAND)(vertices + place, ObjectEstimate(template, 1, np.eye(3), place), touching)
    return moved - place, pose.translation - place


def test_bones_keep_their_length_as_the_rig_bends():
    angles = grasp_poses(100, torch.device("cpu"))
    plain = Build(torch.zeros(100, len(RIG.vertex_blends)), torch.ones_like(angles))
    lengths = np.mean([bones(hand) for hand in RIG.skin(angles, plain, RIG.mesh_indices)[0].numpy()], axis=0)
    np.testing.assert_allclose(lengths, bones(HAND.vertices), rtol=0.04)


@pytest.mark.parametrize(
    ("gap", "touching", "least", "most"),
    [
        (-0.015, 5, -0.004, 0.002),
        (0.012, 5, -0.002, 0.003),
        (0.012, 1.5, 0.0119, 0.0121),
        (0, -5, 0.004, CollisionConfig.clearance),
    ],
    ids=["pushed out", "pulled in", "unsure: left alone", "kept clear"],
)
def test_settling_over_a_table(gap, touching, least, most):
    box = trimesh.creation.box(bounds=[[-1, -1, -1], [1, 1, 0]])
    vertices = HAND.vertices.astype(float) + np.array([0, 0, gap - HAND.vertices[:, 2].min()])
    moved, shift = settle(vertices, Template("table", box.vertices, box.faces), [0, 0, -1.0], touching)
    assert least < (moved - shift)[:, 2].min() < most
    np.testing.assert_allclose(bones(moved), bones(vertices), rtol=0.05)


def test_settling_leaves_the_object_where_the_image_shows_it():
    ball = trimesh.creation.icosphere(3, 0.03)
    vertices = HAND.vertices - HAND.vertices[444] + np.array([0, 0, 0.022])  # the middle fingertip, 8 mm deep
    template = Template("ball", ball.vertices, ball.faces)
    moved, shift = settle(vertices, template, [1.0, 0, 0], 5)
    assert Surface(template).query(moved - shift)[0].min() > -0.005
    assert np.linalg.norm(shift[1:]) < 0.001
