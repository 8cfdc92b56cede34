"""Fit MANO's parameters to a hand's mesh, which is in MANO's vertex order."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy.spatial.transform import Rotation

from handhold.arrays import Floats
from handhold.errors import ModelError
from handhold.geometry.hand_rig import served_rig
from handhold.geometry.skeleton import BONE_PARENTS, MOVES_WITH
from handhold.geometry.transforms import MIRROR, MIRRORED_TURN, nearest_rotation
from handhold.geometry.vectors import cross_matrices
from handhold.mano import ManoModel
from handhold.results import ManoParameters, Side

BETAS = 10
ROUNDS = 3  # of Gauss–Newton; a fourth gains under 0.01 mm
VERTEX_STEP = 3  # only every third vertex is fitted, which still leaves about 16 for each bone
BETA_COST = 0.003  # metres at one vertex that are as bad as a beta of 1; it keeps the shape a likely one
_PARENTS = np.array(BONE_PARENTS)


class ManoFit:
    """For both sides, from MANO_RIGHT.pkl. A left hand gets the MANO_LEFT.pkl beside it, or else its mirror image.

    The two are not the same: the published left file has the right one's shape directions, unmirrored.
    """

    def __init__(self, right_file: Path) -> None:
        right, rest = ManoModel.load(right_file), served_rig().rest
        if np.linalg.det(right.v_template.T @ (rest - rest.mean(0))) < 0:
            raise ModelError(f"{right_file} is a left hand. Give MANO_RIGHT.pkl, and keep MANO_LEFT.pkl beside it.")
        left_file = right_file.with_stem("MANO_LEFT")
        has_left = left_file != right_file and left_file.is_file()
        self._right, self._left = _Solver(right), _Solver(ManoModel.load(left_file)) if has_left else None

    def __call__(self, vertices: Floats, side: Side) -> ManoParameters:
        """`vertices` (778, 3) are in the camera's frame, and so is the hand that the parameters give."""
        if side == "right":
            return self._right(vertices)
        if self._left:
            return self._left(vertices)
        mirrored = self._right(vertices @ MIRROR)
        return replace(
            mirrored,
            global_orient=mirrored.global_orient * MIRRORED_TURN,
            hand_pose=(mirrored.hand_pose.reshape(-1, 3) * MIRRORED_TURN).ravel(),
            transl=mirrored.transl @ MIRROR,
        )


class _Solver:
    """Gauss–Newton over each bone's rotation in the camera's frame, the betas and the translation."""

    def __init__(self, model: ManoModel) -> None:
        # Given the rotations, a mesh is linear in (1, betas). The last axis of these two arrays runs over that.
        shapes = np.concatenate([model.v_template[..., None], model.shapedirs[..., :BETAS]], axis=2)
        self._pivots = np.tensordot(model.J_regressor, shapes, 1)  # (16, 3, 11)
        self._shapes = shapes[::VERTEX_STEP].copy()  # (V, 3, 11)
        self._weights, self._posedirs = model.weights[::VERTEX_STEP].copy(), model.posedirs[::VERTEX_STEP].copy()
        self._follows = self._weights @ MOVES_WITH  # (V, 16) how much a vertex turns with each bone
        shares = (model.weights**3 / (model.weights**3).sum(0)).T  # the vertices that follow a bone alone
        self._arms = shares[..., None] * (model.v_template - (shares @ model.v_template)[:, None])
        self._costs = np.r_[np.zeros(48), np.full(BETAS, BETA_COST**2), np.zeros(3)] + 1e-10

    def __call__(self, vertices: Floats) -> ManoParameters:
        turns, target = nearest_rotation(vertices.T @ self._arms), vertices[::VERTEX_STEP]
        betas, translation = np.zeros(BETAS), np.zeros(3)
        for _ in range(ROUNDS):
            posed, slopes = self._posed(turns, betas)
            pull = (target - posed - translation).ravel() @ slopes
            pull[48:-3] -= BETA_COST**2 * betas
            step = np.linalg.solve(slopes.T @ slopes + np.diag(self._costs), pull)
            turns = Rotation.from_rotvec(MOVES_WITH @ step[:48].reshape(16, 3)).as_matrix() @ turns
            betas, translation = betas + step[48:-3], translation + step[-3:]
        pose = Rotation.from_matrix(_relative(turns)).as_rotvec()
        return ManoParameters(pose[0], pose[1:].ravel(), betas, translation)

    def _posed(self, turns: Floats, betas: Floats) -> tuple[Floats, Floats]:
        """The vertices (V, 3) without a translation, and their slopes (3V, 61), ignoring that of the pose blends."""
        shapes, amounts = self._shapes.copy(), np.r_[1, betas]
        shapes[..., 0] += self._posedirs @ (_relative(turns)[1:] - np.eye(3)).ravel()
        spans = turns[_PARENTS] @ (self._pivots - self._pivots[_PARENTS])
        places = self._pivots[0] + np.tensordot(MOVES_WITH, spans, 1)  # the wrist turns in place
        blended_turns = np.tensordot(self._weights, turns, 1)
        meshes = blended_turns @ shapes + np.tensordot(self._weights, places - turns @ self._pivots, 1)
        posed = meshes @ amounts
        levers = (posed[:, None] - places @ amounts) * self._follows[..., None]
        by_turn = -cross_matrices(levers).transpose(0, 2, 1, 3).reshape(len(posed), 3, 48)
        by_shift = np.broadcast_to(np.eye(3), (len(posed), 3, 3))
        return posed, np.concatenate([by_turn, meshes[..., 1:], by_shift], axis=2).reshape(posed.size, -1)


def _relative(turns: Floats) -> Floats:
    """From each bone's rotation (16, 3, 3) in the camera's frame to that in its parent's. The wrist's stays."""
    return np.concatenate([turns[:1], turns[_PARENTS[1:]].mT @ turns[1:]])
