"""MANO's face table, read from the user's own copy."""

from pathlib import Path
from typing import Any

import numpy as np

from handhold.arrays import Ints
from handhold.errors import ModelError
from handhold.pickles import load_arrays

VERTICES, FACES, WRIST_EDGES = 778, 1538, 16
REMEDY = "Give MANO_RIGHT.pkl, or a mesh of a right hand in MANO's topology."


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


def _read_faces(path: Path) -> Any:
    with path.open("rb") as file:
        if path.suffix.lower() in (".pkl", ".pickle"):
            return load_arrays(file, ["f"])["f"]
        if path.suffix.lower() == ".npz":
            return np.load(file)["f"]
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
