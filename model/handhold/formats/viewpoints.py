"""A prediction's main hand and its object, as a camera would see them after walking around them."""

from dataclasses import replace

import numpy as np
from scipy.spatial.transform import Rotation

from handhold.arrays import Floats
from handhold.geometry.triangles import unit
from handhold.results import Camera, Prediction

DISTANCE = 4.0  # from the new camera to the meshes' middle, in radii of the meshes


def points_of(prediction: Prediction) -> Floats:
    """The vertices (N, 3) of the hand, then of the object, as far as they are present."""
    return np.vstack([np.empty((0, 3)), *(part.vertices for part in (prediction.hand, prediction.object) if part)])


def grasp_axis(prediction: Prediction) -> Floats:
    """A unit vector in the image's plane, from the hand to the object: turning about it keeps them side by side."""
    if not (prediction.hand and prediction.object):
        return np.array([0.0, 1.0, 0.0])
    return unit((prediction.object.vertices.mean(0) - prediction.hand.vertices.mean(0)) * (1, 1, 0))


def turned(prediction: Prediction, turn: Floats, size: int) -> Prediction:
    """Turned about its middle by the rotation vector `turn` (3,), to fill a square image of `size` pixels.

    The other hands are left out.
    """
    points = points_of(prediction)
    middle = (points.min(0) + points.max(0)) / 2
    rotation = Rotation.from_rotvec(turn).as_matrix()
    shift = (0, 0, DISTANCE * np.linalg.norm(points - middle, axis=1).max()) - rotation @ middle
    focal = size / 2 * (DISTANCE**2 - 1) ** 0.5
    camera = Camera(size, size, (focal, focal, (size - 1) / 2, (size - 1) / 2), assumed=False, source="given")
    hand, held = prediction.hand, prediction.object
    if hand:
        joints, vertices = hand.joints @ rotation.T + shift, hand.vertices @ rotation.T + shift
        frame = rotation @ hand.wrist_rotation
        hand = replace(hand, joints=joints, joints_2d=camera.project(joints), vertices=vertices, wrist_rotation=frame)
    if held:
        vertices, translation = held.vertices @ rotation.T + shift, rotation @ held.translation + shift
        held = replace(held, vertices=vertices, rotation=rotation @ held.rotation, translation=translation)
    return replace(prediction, camera=camera, hand=hand, object=held, others=[])
