"""MANO (Romero et al. 2017), from the user's own file: the data sets label hands by its parameters."""

from dataclasses import dataclass, fields
from pathlib import Path

import numpy as np
from scipy.spatial.transform import Rotation

from handhold.arrays import Floats
from handhold.datasets.frames import reading
from handhold.geometry.skeleton import BONE_PARENTS, FROM_MANO_ORDER, TIP_VERTICES
from handhold.pickles import load_arrays


@dataclass(frozen=True)
class ManoModel:
    """The fields have the names of the file's keys."""

    v_template: Floats  # (778, 3)
    shapedirs: Floats  # (778, 3, 10)
    posedirs: Floats  # (778, 3, 135)
    J_regressor: Floats  # (16, 778)
    weights: Floats  # (778, 16)
    hands_components: Floats  # (45, 45)
    hands_mean: Floats  # (45,)

    @staticmethod
    def load(path: Path) -> "ManoModel":
        """No pickled code is run."""
        with reading(path, "MANO_RIGHT.pkl"), path.open("rb") as file:
            model = ManoModel(**load_arrays(file, [field.name for field in fields(ManoModel)]))
            model.mesh(model.from_components(np.zeros(48)), np.zeros(10), np.zeros(3))  # checks the shapes
        return model

    @property
    def regressor(self) -> Floats:
        """From vertices to our 21 joints, (21, 778)."""
        return np.vstack([self.J_regressor, np.eye(778)[list(TIP_VERTICES)]])[FROM_MANO_ORDER].astype(np.float32)

    def from_components(self, pose: Floats) -> Floats:
        """The pose (48,) of a wrist's rotation vector and 45 principal components."""
        return np.concatenate([pose[:3], self.hands_mean + pose[3:] @ self.hands_components])

    def mesh(self, pose: Floats, shape: Floats, translation: Floats) -> Floats:
        """Vertices (778, 3) for 16 rotation vectors (48,), which are zero for a flat hand, and `shape` (10,)."""
        rest = self.v_template + self.shapedirs[..., :10] @ shape
        pivots = self.J_regressor @ rest
        turns = Rotation.from_rotvec(np.array(pose, float).reshape(16, 3)).as_matrix()
        rest = rest + self.posedirs @ (turns[1:] - np.eye(3)).ravel()
        moves = np.tile(np.eye(4), (16, 1, 1))
        moves[:, :3, :3], moves[:, :3, 3] = turns, pivots - np.einsum("jab,jb->ja", turns, pivots)
        for joint, parent in enumerate(BONE_PARENTS[1:], 1):
            moves[joint] = moves[parent] @ moves[joint]
        blended = np.tensordot(self.weights, moves[:, :3], 1)
        vertices: Floats = np.einsum("vab,vb->va", blended[..., :3], rest) + blended[..., 3] + translation
        return vertices
