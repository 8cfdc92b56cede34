"""The meshes of the objects that a model knows, and the file that holds them."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import TypedDict
from zipfile import BadZipFile

import numpy as np
from scipy.spatial.transform import Rotation

from handhold.arrays import Floats, Ints
from handhold.errors import ModelError


class Symmetry(TypedDict):
    """Turns about a line in the model frame that leave the shape unchanged. Colour and print are not considered."""

    axis: list[float]  # unit direction
    point: list[float]  # on the line, metres
    order: int | None  # equal turns in a full circle; None for any angle


def turns(symmetry: Symmetry, steps: int) -> Floats:
    """The transforms (K, 4, 4) of one symmetry, identity first. A round one is cut into `steps` turns."""
    count = symmetry["order"] or steps
    rotations = Rotation.from_rotvec(np.outer(np.arange(count) * 2 * np.pi / count, symmetry["axis"])).as_matrix()
    transforms = np.tile(np.eye(4), (count, 1, 1))
    transforms[:, :3, :3] = rotations
    transforms[:, :3, 3] = symmetry["point"] - rotations @ symmetry["point"]
    return transforms


def box_corners(points: Floats) -> Floats:
    """The corners (8, 3) of the box around `points` (N, 3), along their axes."""
    return np.array(list(product(*zip(points.min(0), points.max(0), strict=True))))


@dataclass(frozen=True, eq=False)
class Template:
    """A watertight mesh in the object's model frame, which for YCB objects is YCB-Video's."""

    name: str  # empty for the estimated surface of a thing without a name
    vertices: Floats  # (1000, 3), metres
    faces: Ints  # (F, 3), wound outward; F is 1996, and 4 more for each through hole
    symmetries: tuple[Symmetry, ...] = ()

    @property
    def size(self) -> Floats:
        """Extents (3,) along the model frame's axes, in metres."""
        extents: Floats = np.ptp(self.vertices, axis=0)
        return extents

    @property
    def centre(self) -> Floats:
        """The middle (3,) of the box along the model frame's axes."""
        middle: Floats = (self.vertices.min(0) + self.vertices.max(0)) / 2
        return middle

    @property
    def radius(self) -> float:
        """Of the smallest ball about `centre` that holds it, in metres."""
        return float(np.linalg.norm(self.vertices - self.centre, axis=1).max())

    def centred(self) -> "Template":
        """The same mesh, without symmetries, in a frame whose origin is `centre`."""
        return Template(self.name, self.vertices - self.centre, self.faces)

    @property
    def corners(self) -> Floats:
        """The corners (8, 3) of the box along the model frame's axes."""
        return box_corners(self.vertices)

    def symmetry_transforms(self, steps: int = 72) -> Floats:
        """Transforms (K, 4, 4) of the model frame that map the shape onto itself, identity first.

        `pose @ transform` puts the same shape in the same place as `pose`. A round axis gives `steps` turns.
        """
        transforms: Floats = np.eye(4)[None]
        for symmetry in self.symmetries:
            transforms = (turns(symmetry, steps)[:, None] @ transforms).reshape(-1, 4, 4)
        return transforms


def save_templates(path: Path | str, templates: Mapping[str, Template] | Iterable[Template]) -> None:
    """Write one pickle-free npz file. A network knows its objects by their order in it."""
    ordered = list(templates.values() if isinstance(templates, Mapping) else templates)
    with Path(path).open("wb") as file:
        np.savez_compressed(
            file,
            names=np.array([t.name for t in ordered]),
            vertices=np.stack([t.vertices for t in ordered]).astype(np.float32),
            faces=np.concatenate([t.faces for t in ordered]).astype(np.int32),
            face_counts=np.array([len(t.faces) for t in ordered]),
            symmetries=np.array([json.dumps(t.symmetries) for t in ordered]),
        )


def load_templates(path: Path | str) -> dict[str, Template]:
    """Read what `save_templates` wrote: float32 vertices and int32 faces."""
    try:
        with Path(path).open("rb") as file, np.load(file) as data:
            all_faces = np.split(data["faces"], np.cumsum(data["face_counts"])[:-1])
            rows = zip(data["names"].tolist(), data["vertices"], all_faces, data["symmetries"].tolist(), strict=True)
            return {
                name: Template(name, vertices, faces, tuple(json.loads(symmetries)))
                for name, vertices, faces, symmetries in rows
            }
    except (OSError, EOFError, ValueError, KeyError, BadZipFile) as error:
        raise ModelError(f"Cannot read the object templates in {path}: {error}") from error
