import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from handhold.geometry.hand_rig import HandParameters, served_rig
from handhold.geometry.skeleton import PARENTS, wrist_rotation
from support.grasps import HAND, random_parameters

RIG = served_rig()


def bones(vertices):
    joints = RIG.regressor @ vertices
    return np.linalg.norm(joints - joints[list(PARENTS)], axis=1)[1:]


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("seed", range(5))
def test_a_posed_rig_gives_back_its_parameters(side, seed):
    posed = random_parameters(seed, side)
    vertices = RIG.vertices(posed)
    fitted = RIG.fit(vertices, posed.wrist, side)
    assert np.abs(RIG.vertices(fitted) - vertices).max() < 1e-4
    np.testing.assert_allclose(fitted.pose, posed.pose, atol=2e-3)
    np.testing.assert_allclose(fitted.shape, posed.shape, atol=0.02)


@pytest.mark.parametrize("side", ["right", "left"])
def test_the_first_row_of_a_flat_hands_pose_is_its_wrist_rotation(side):
    turn, pose = Rotation.random(random_state=2), np.zeros((16, 3))
    pose[0] = turn.as_rotvec()
    joints = RIG.regressor @ RIG.vertices(HandParameters(side, pose, np.ones(16), np.array([0, 0, 0.5])))
    np.testing.assert_allclose(wrist_rotation(joints, side), turn.as_matrix(), atol=0.02)


@pytest.mark.parametrize(("row", "tip"), [(1, 8), (4, 12), (7, 20), (10, 16), (13, 4)])
def test_joints_are_in_manos_order_and_a_negative_turn_about_x_bends_towards_the_palm(row, tip):
    pose = np.zeros((16, 3))
    pose[row, 0] = -0.5
    moves = RIG.regressor @ (RIG.vertices(HandParameters("right", pose, np.ones(16), np.zeros(3))) - RIG.rest)
    assert [joint for joint in (4, 8, 12, 16, 20) if moves[joint, 2] < -0.01] == [tip]


def test_the_fit_mends_a_broken_hand():
    broken, finger = RIG.rest.copy(), RIG.weights[:, 4:7].sum(1) > 0.5
    broken[finger] = broken[finger] * [1, 0.5, 1] + [0, 0.048, 0]
    broken[100] += 0.04
    mended = RIG.vertices(RIG.fit(broken, np.zeros(3), "right", bone_play=0.08))
    mirrored = RIG.vertices(RIG.fit(broken * [-1, 1, 1], np.zeros(3), "left", bone_play=0.08))
    np.testing.assert_allclose(mirrored, mended * [-1, 1, 1], atol=1e-9)
    assert (bones(broken) / bones(RIG.rest)).min() < 0.6
    np.testing.assert_allclose(bones(mended) / bones(RIG.rest), 1, atol=0.21)
    assert np.linalg.norm(mended[100] - RIG.rest[100]) < 0.01


def with_short_fingers(seed, side):
    """A hand as an unsure network gives it: pressed flat along the view, so that no possible hand has its joints."""
    posed = random_parameters(seed, side)
    vertices = RIG.vertices(posed)
    depths = posed.wrist[2] + 0.5 * (vertices[:, 2:] - posed.wrist[2])
    return vertices * depths / vertices[:, 2:], posed.wrist


@pytest.mark.parametrize("side", ["right", "left"])
def test_joints_that_cannot_all_be_reached_keep_their_places_in_the_picture(side):
    misses = []
    for seed in range(10):
        vertices, wrist = with_short_fingers(seed, side)
        given, fitted = RIG.regressor @ vertices, RIG.regressor @ RIG.vertices(RIG.fit(vertices, wrist, side, 0.08))
        across = given[:, 2:] * (fitted / fitted[:, 2:] - given / given[:, 2:])
        misses.append([np.linalg.norm(across, axis=1).mean(), abs(fitted - given)[:, 2].mean()])
    across, along = np.mean(misses, 0)
    assert across < 0.003 and along > 1.3 * across


@pytest.mark.parametrize("seed", range(5))
def test_fingertips_that_touch_stay_touching(seed):
    posed = random_parameters(seed, "right")
    vertices = RIG.vertices(posed)
    joints = RIG.regressor @ vertices
    moves = np.zeros((21, 3))
    moves[1:5] = np.outer([0.1, 0.2, 0.35, 0.5], joints[8] - joints[4])
    moves[5:9] = np.outer([0, 0.15, 0.3, 0.45], joints[4] - joints[8])
    fitted = RIG.regressor @ RIG.vertices(RIG.fit(vertices + HAND.joint_spread @ moves, posed.wrist, "right", 0.08))
    assert np.linalg.norm(fitted[8] - fitted[4]) < 0.012
