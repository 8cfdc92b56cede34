"""Where, and how deeply, a hand touches an object."""

import numpy as np

from handhold.arrays import Floats, Ints
from handhold.results import Contact
from handhold.surface import Surface
from handhold.triangles import area_vectors

__all__ = ["PARTS", "Surface", "measure_contact"]

PARTS = {"thumb": 1, "index": 2, "middle": 3, "ring": 4, "little": 5, "palm": 0}


def measure_contact(
    hand_vertices: Floats,
    hand_faces: Ints,
    vertex_parts: Ints,
    surface: Surface,
    rotation: Floats,
    translation: Floats,
    threshold: float,
) -> Contact:
    """Contact of a hand (camera frame, metres) with `surface`, posed as `rotation @ point + translation`.

    `vertex_parts` (V,) holds the numbers of `PARTS`. A vertex touches if it is inside, or within `threshold` of the
    surface, and then adds a third of each of its faces to the area.
    """
    distances, _ = surface.query((hand_vertices - translation) @ rotation)
    touching = distances <= threshold
    depths = np.where(distances < 0, -distances, 0)
    corners = touching[hand_faces].sum(axis=1)
    areas = np.linalg.norm(area_vectors(hand_vertices, hand_faces[corners > 0]), axis=1)
    counts = np.bincount(vertex_parts[touching], minlength=len(PARTS))
    return Contact(
        in_contact=bool(touching.any()),
        threshold=float(threshold),
        min_distance=max(0.0, float(distances.min())),
        max_penetration=float(depths.max()),
        mean_penetration=float(depths.mean()),
        area=float(areas @ corners[corners > 0] / 3),
        hand_vertex_indices=np.flatnonzero(touching),
        parts={name: int(counts[number]) for name, number in PARTS.items()},
    )
