"""The hand's rig: from joint angles and bone lengths to a mesh by linear blend skinning, and back."""

from dataclasses import dataclass, replace
from functools import cache

import cv2
import numpy as np

from handhold.arrays import Floats, Ints
from handhold.bundle.hand_model import HandModel
from handhold.bundle.manifest import HAND_FILE, shipped_folder
from handhold.geometry.skeleton import (
    BONE_JOINTS,
    BONE_PARENTS,
    MANO_BONES,
    MOVES_WITH,
    TIP_JOINTS,
    chained,
    wrist_rotation,
)
from handhold.geometry.transforms import MIRROR, MIRRORED_TURN, nearest_rotation, small_rotations
from handhold.geometry.vectors import cross_matrices, lengths, solve_positive
from handhold.results import Camera, Hand, Side

INFLUENCES = 4  # bones that move one vertex: as many as every reader of glTF supports
# How far a fit may plausibly leave each thing. The picture shows where a joint lies across the view, but not its depth.
ACROSS_ERROR, ALONG_ERROR = 0.002, 0.005  # metres, of a joint, across and along its line of sight
PINCH_ERROR = 0.001  # metres, of the gap between the thumb's tip and a fingertip that touches it
PINCH_REACH = 0.03  # metres of that gap, over which its weight fades
TURN_ERROR = 0.2  # radians, of a bone in one round; the first starts from where its own vertices point it
SIZE_ERROR, LENGTH_ERROR = 0.1, 0.05  # shares of the whole hand, and of one bone
FIT_ROUNDS = 3  # of Gauss–Newton, at most
SETTLED_MISS = 0.5  # of those errors; a mesh that came from the rig and was bent a little is this near at once
SETTLED_TURN = 0.1  # radians; a round that turns no bone by more is nearly linear, and leaves nothing for the next

_PARENTS = np.array(BONE_PARENTS)
_CHILDREN = np.eye(16)[:, _PARENTS]  # whether a column is a child of the row; the wrist is its own, at no offset
_JOINTS, _AXES = np.eye(21), np.eye(3)
# The 24 vectors that a fit keeps: from the wrist to each other joint, and from the thumb's tip to each fingertip.
_PINCHES = slice(20, 24)
_LANDMARKS = np.vstack([_JOINTS[1:], _JOINTS[list(TIP_JOINTS[1:])] - _JOINTS[TIP_JOINTS[0]]])
_DAMPING = np.diag(np.repeat([TURN_ERROR, SIZE_ERROR, LENGTH_ERROR], [48, 1, 15]) ** -2.0)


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

        # Skinning is linear in the bones' affine maps (16, 4, 3). So one matrix gives the mesh of any maps, and
        # another the maps that best explain any mesh.
        arms = np.concatenate([self.rest[:, None] - self.pivots, np.ones((len(weights), 16, 1))], axis=2)
        self._skin = (self.weights[..., None] * arms).reshape(-1, 64)
        self._unskin = np.linalg.pinv(self._skin)
        self._rest_lengths = lengths(self.offsets[1:])
        # A bone aims at its own vertices, as far as they follow it alone, and just as much at the next joint.
        shares = self.weights**3 / (self.weights**3).sum(0)
        self._moments = np.einsum("vb,vbi,vbj->bij", shares, arms, arms[..., :3])
        self._aims = self._moments[:, 3] + _CHILDREN @ self.offsets
        # A landmark is a sum over the bones: of its arm in each, and of the offsets that it is carried along by.
        self._landmarks = _LANDMARKS @ self.regressor
        of_maps = (self._landmarks @ self._skin).reshape(-1, 16, 4)
        self._arms = of_maps[..., :3].swapaxes(0, 1).copy()  # (16, 24, 3)
        self._carried = (of_maps[..., 3] @ MOVES_WITH).T[..., None] * self.offsets[:, None]  # (16, 24, 3)

    def fit(self, vertices: Floats, wrist: Floats, side: Side, bone_play: float = np.inf) -> HandParameters:
        """The parameters of the rig that looks most like `vertices` (778, 3), with its wrist at `wrist` (3,).

        Both are in the camera's frame. A posed rig gives back its own mesh. `bone_play` is the share by which a bone
        may differ from the rig's proportions: where a network is unsure it averages poses, which shortens fingers.
        """
        if side == "left":
            right = self.fit(vertices @ MIRROR, wrist @ MIRROR, "right", bone_play)
            return HandParameters(side, right.pose * MIRRORED_TURN, right.shape, wrist)
        own = vertices - wrist
        maps = (self._unskin @ own).reshape(16, 4, 3)
        pivots = maps[:, 3].copy()
        pivots[0] = 0
        reaches = lengths(pivots - pivots[_PARENTS])[1:]
        shape: Floats = np.empty(16)
        shape[0] = size = reaches.sum() / self._rest_lengths.sum()
        shape[1:] = (reaches / (size * self._rest_lengths)).clip(1 - bone_play, 1 + bone_play)

        covariances = maps.mT @ self._moments + (_CHILDREN[..., None] * pivots).mT @ self.offsets
        turns = nearest_rotation(covariances - pivots[..., None] * self._aims[:, None])
        turns, shape = self._aimed(turns, shape, self._landmarks @ own, wrist, bone_play)
        turns[1:] = turns[_PARENTS[1:]].mT @ turns[1:]
        pose: Floats = np.array([cv2.Rodrigues(turn)[0] for turn in turns], float)[..., 0]
        return HandParameters(side, pose, shape, wrist)

    def _aimed(
        self, turns: Floats, shape: Floats, goals: Floats, wrist: Floats, bone_play: float
    ) -> tuple[Floats, Floats]:
        """The bones' rotations (16, 3, 3) in the camera's frame and `shape`, with the landmarks near `goals` (24, 3).

        Bones of possible lengths seldom reach every joint. This leaves the miss along the line of sight.
        """
        sights = goals + wrist
        along = sights[:, :, None] * (sights / np.vecdot(sights, sights)[:, None])[:, None]
        weights = _AXES / ACROSS_ERROR + (1 / ALONG_ERROR - 1 / ACROSS_ERROR) * along  # (24, 3, 3)
        touching = np.exp(-np.vecdot(goals[_PINCHES], goals[_PINCHES]) / PINCH_REACH**2)
        weights[_PINCHES] = touching[:, None, None] * (_AXES / PINCH_ERROR)
        crossed = cross_matrices(weights)
        for _ in range(FIT_ROUNDS):
            carried = ((_CHILDREN * shape) @ self._carried.reshape(16, -1)).reshape(self._arms.shape)
            levers = (self._arms + carried) @ (shape[0] * turns.mT)  # each bone's share in each landmark
            places = levers.sum(0)
            misses = (weights @ (goals - places)[..., None]).ravel()
            if abs(misses).max() < SETTLED_MISS:
                break
            growths = self._carried @ (shape[0] * turns[_PARENTS].mT)  # of each landmark, with each value of `shape`
            growths[0] = places / shape[0]
            by_turn = (levers.swapaxes(0, 1)[:, None] @ crossed).reshape(-1, 48)
            slopes = np.concatenate([by_turn, (weights @ growths.transpose(1, 2, 0)).reshape(-1, 16)], 1)
            step = solve_positive(slopes.T @ slopes + _DAMPING, misses @ slopes)
            turns, shape = small_rotations(step[:48].reshape(16, 3)) @ turns, shape + step[48:]
            shape[1:] = shape[1:].clip(1 - bone_play, 1 + bone_play)
            if abs(step).max() < SETTLED_TURN:
                break
        return turns, shape

    def vertices(self, parameters: HandParameters) -> Floats:
        """The posed mesh (778, 3) in the camera's frame."""
        left, shape = parameters.side == "left", parameters.shape
        pose = parameters.pose * MIRRORED_TURN if left else parameters.pose
        linear: Floats = np.array([cv2.Rodrigues(turn)[0] for turn in pose], float)
        linear[0] = shape[0] * (MIRROR @ linear[0] if left else linear[0])
        linear = chained(linear)
        spans = linear[_PARENTS] @ (shape[:, None] * self.offsets)[..., None]
        pivots = MOVES_WITH @ spans[..., 0] + parameters.wrist
        posed: Floats = self._skin @ np.concatenate([linear.mT, pivots[:, None]], 1).reshape(64, 3)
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
