"""MANO (Romero et al. 2017), read from the user's own copy: its faces, and the model that poses them."""

from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np
from scipy.spatial.transform import Rotation

from handhold.arrays import Floats, Ints
from handhold.errors import ModelError
from handhold.geometry.skeleton import BONE_PARENTS, FROM_MANO_ORDER, TIP_VERTICES
from handhold.pickles import load_arrays

VERTICES, FACES, WRIST_EDGES = 778, 1538, 16
ARRAY_SUFFIXES = (".pkl", ".pickle", ".npz")
REMEDY = "Give MANO_RIGHT.pkl, or a mesh of a right hand in MANO's topology."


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
        """From MANO's pickle, none of whose code is run, or from an npz file with its keys."""
        try:
            arrays = _read_arrays(path, [field.name for field in fields(ManoModel)])
            model = ManoModel(**{key: np.asarray(values, float) for key, values in arrays.items()})
            model.mesh(model.from_components(np.zeros(48)), np.zeros(10), np.zeros(3))  # checks the shapes
        except Exception as error:  # Damaged pickles raise nearly anything.
            raise ModelError(f"Cannot read {path} as MANO_RIGHT.pkl ({type(error).__name__}: {error}).") from error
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


def is_model_file(path: Path) -> bool:
    """Whether a file that `load_mano_faces` accepts holds the model too, and not only a mesh."""
    return path.suffix.lower() in ARRAY_SUFFIXES and bool(_read_arrays(path, ["posedirs"]))


def load_mano_faces(path: Path | str) -> Ints:
    """The faces (1538, 3) of MANO_RIGHT.pkl, of an npz file with its keys, or of a mesh in that topology.

    A pickle is read as data: nothing that it names is imported or called. The faces are returned as they are wound.
    """
    path = Path(path)
    try:
        faces = np.asarray(_read_faces(path))
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error.strerror or error}. {REMEDY}") from error
    except Exception as error:  # Damaged pickles and meshes raise nearly anything.
        raise ModelError(f"Found no faces in {path}. {REMEDY}") from error
    if faces.shape != (FACES, 3) or faces.dtype.kind not in "iu":
        raise ModelError(f"{path} has faces of shape {faces.shape}, not {FACES} triangles. {REMEDY}")
    if not _is_one_open_hand(faces):
        raise ModelError(f"The faces in {path} do not join {VERTICES} vertices into a hand open at the wrist. {REMEDY}")
    return faces.astype(np.int32)


def _read_arrays(path: Path, keys: list[str]) -> dict[str, Any]:
    """Those of `keys` that the file has."""
    with path.open("rb") as file:
        if path.suffix.lower() != ".npz":
            return load_arrays(file, keys)
        arrays = np.load(file)
        return {key: arrays[key] for key in keys if key in arrays}


def _read_faces(path: Path) -> Any:
    if path.suffix.lower() in ARRAY_SUFFIXES:
        return _read_arrays(path, ["f"])["f"]
    with path.open("rb") as file:
        if path.suffix.lower() == ".obj":  # By hand: loaders split vertices along texture seams.
            lines = (line.split() for line in file)
            return [[int(corner.split(b"/")[0]) - 1 for corner in words[1:]] for words in lines if words[:1] == [b"f"]]
        import trimesh  # slow to import

        return trimesh.load_mesh(file, path.suffix[1:].lower(), process=False, fix_texture=False).faces


def _is_one_open_hand(faces: Ints) -> bool:
    edges = {(face[i - 1], face[i]) for face in faces.tolist() for i in range(3)}
    return (
        np.array_equal(np.unique(faces), np.arange(VERTICES))
        and len(edges) == 3 * FACES
        and sum((b, a) not in edges for a, b in edges) == WRIST_EDGES
    )
