"""The hand's rig: from joint angles and bone lengths to a mesh by linear blend skinning, and back."""

from dataclasses import dataclass, replace
from functools import cache

import cv2
import numpy as np

from handhold.arrays import Floats, Ints
from handhold.bundle.hand_model import HandModel
from handhold.bundle.manifest import HAND_FILE, shipped_folder
from handhold.geometry.skeleton import BONE_JOINTS, BONE_PARENTS, MANO_BONES, skinned, wrist_rotation
from handhold.geometry.transforms import MIRROR, MIRRORED_TURN, nearest_rotation
from handhold.geometry.vectors import lengths
from handhold.results import Camera, Hand, Side

INFLUENCES = 4  # bones that move one vertex: as many as every reader of glTF supports
_PARENTS = np.array(BONE_PARENTS)
_LINKS = tuple(slice(first, 16, 3) for first in (1, 2, 3))  # every finger's first bone, its second, and its third


@dataclass(frozen=True)
class HandParameters:
    """Joints are in MANO's order. A left hand poses the mirror image of the right hand's rig."""

    side: Side
    pose: Floats  # (16, 3) rotation vectors: the wrist's in the camera's frame, then each joint's in its parent's
    shape: Floats  # (16,) the factor on the whole hand, then the factor on each joint's offset from its parent
    wrist: Floats  # (3,) in the camera's frame


class HandRig:
    """Its attributes describe the flat right hand in the wrist's frame, in metres. No joint is turned at rest."""

    def __init__(self, model: HandModel) -> None:
        self.regressor, self.faces = model.regressor.astype(float), model.faces
        self.rest = model.vertices - self.regressor[0] @ model.vertices  # (778, 3)
        self.pivots = self.regressor[np.take(BONE_JOINTS, MANO_BONES)] @ self.rest  # (16, 3)
        self.offsets = self.pivots - self.pivots[_PARENTS]  # (16, 3) from each joint's parent
        weights = model.weights[:, MANO_BONES].astype(float)
        self.influences: Ints = np.argsort(-weights, axis=1)[:, :INFLUENCES]  # (778, 4) bones
        self.weights = np.zeros_like(weights)  # (778, 16)
        np.put_along_axis(self.weights, self.influences, np.take_along_axis(weights, self.influences, 1), 1)
        self.weights /= self.weights.sum(1, keepdims=True)

        # Skinning is linear in the bones' affine maps, so one matrix gives those that best explain any mesh.
        arms = np.concatenate([self.rest[:, None] - self.pivots, np.ones((len(weights), 16, 1))], axis=2)
        self._unskin = np.linalg.pinv((self.weights[..., None] * arms).reshape(-1, 64))
        # A bone aims at its own vertices, as far as they follow it alone, and just as much at the next joint.
        shares = self.weights**3 / (self.weights**3).sum(0)
        self._moments = np.einsum("vb,vbi,vbj->bij", shares, arms, arms[..., :3])
        self._children = np.eye(16)[:, _PARENTS]  # the wrist counts as its own child, at an offset of zero

    def fit(self, vertices: Floats, wrist: Floats, side: Side, bone_play: float = np.inf) -> HandParameters:
        """The parameters of the rig that is nearest to `vertices` (778, 3), with its wrist at `wrist` (3,).

        A posed rig gives back its own mesh. `bone_play` is the share by which a bone may differ from the rig's
        proportions: where a network is unsure it averages poses, which shortens fingers.
        """
        own = vertices - wrist
        maps = (self._unskin @ (own @ MIRROR if side == "left" else own)).reshape(16, 4, 3)
        targets = maps[:, 3].copy()  # where each joint should be
        targets[0] = 0
        reaches = lengths(targets - targets[_PARENTS])[1:]
        rest_lengths = lengths(self.offsets[1:])
        shape = np.ones(16)
        shape[0] = size = reaches.sum() / rest_lengths.sum()
        shape[1:] = np.clip(reaches / (size * rest_lengths), 1 - bone_play, 1 + bone_play)

        # Each bone turns about the place where its parent has left it, so errors do not add up along a finger.
        covariances = maps.mT @ self._moments + (self._children[..., None] * targets).mT @ self.offsets
        levers = self._moments[:, 3] + self._children @ self.offsets
        spans = (size * shape[:, None] * self.offsets)[..., None]
        turns, places = np.empty((16, 3, 3)), np.zeros((16, 3, 1))
        turns[0] = nearest_rotation(covariances[0])
        for link in _LINKS:
            places[link] = places[_PARENTS[link]] + turns[_PARENTS[link]] @ spans[link]
            turns[link] = nearest_rotation(covariances[link] - places[link] * levers[link, None])
        turns[1:] = turns[_PARENTS[1:]].mT @ turns[1:]
        pose: Floats = np.array([cv2.Rodrigues(turn)[0][:, 0] for turn in turns], float)
        return HandParameters(side, pose * MIRRORED_TURN if side == "left" else pose, shape, wrist)

    def vertices(self, parameters: HandParameters) -> Floats:
        """The posed mesh (778, 3) in the camera's frame."""
        left, shape = parameters.side == "left", parameters.shape
        pose = parameters.pose * MIRRORED_TURN if left else parameters.pose
        linear = np.array([cv2.Rodrigues(turn)[0] for turn in pose])
        linear[0] *= shape[0]
        spans, places = (shape[:, None] * self.offsets)[..., None], np.zeros((16, 3, 1))
        for link in _LINKS:
            parents = linear[_PARENTS[link]]
            places[link], linear[link] = places[_PARENTS[link]] + parents @ spans[link], parents @ linear[link]
        own = skinned(self.rest, self.weights, np.concatenate([linear, places - linear @ self.pivots[..., None]], 2))
        posed: Floats = (own @ MIRROR if left else own) + parameters.wrist
        return posed

    def rigged(self, hand: Hand, camera: Camera, parameters: HandParameters | None = None) -> Hand:
        """`hand` in the pose of `parameters`, by default those that fit its mesh, with every field in agreement.

        Call it after any change to `vertices` and `joints`, such as smoothing. `mano` would be stale, and is dropped.
        """
        parameters = parameters or self.fit(hand.vertices, hand.joints[0], hand.side)
        vertices = self.vertices(parameters)
        joints = hand.joints + self.regressor @ (vertices - hand.vertices)  # a model may have its own regressor
        joints[0] = parameters.wrist
        return replace(
            hand,
            joints=joints,
            joints_2d=camera.project(joints),
            wrist_rotation=wrist_rotation(joints, hand.side),
            vertices=vertices,
            pose=parameters.pose,
            shape=parameters.shape,
            mano=None,
        )


@cache
def shipped_hand() -> HandModel:
    """Every model's hand is in MANO's vertex order, so this one's bones and parts fit any."""
    return HandModel.load(shipped_folder() / HAND_FILE)


@cache
def served_rig() -> HandRig:
    """The rig behind `hand.pose` and `hand.shape`."""
    return HandRig(shipped_hand())
