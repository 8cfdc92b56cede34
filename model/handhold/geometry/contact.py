"""Where, and how deeply, a hand touches an object."""

import numpy as np

from handhold.arrays import Floats, Ints
from handhold.geometry.surface import Surface
from handhold.geometry.triangles import area_vectors
from handhold.results import Contact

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
    rows, distances, _ = surface.within((hand_vertices - translation) @ rotation, threshold)
    touching = np.zeros(len(hand_vertices), np.int8)
    touching[rows] = distances <= threshold
    depths = np.where(distances < 0, -distances, 0)
    corners = touching[hand_faces[:, 0]] + touching[hand_faces[:, 1]] + touching[hand_faces[:, 2]]
    faces, vertices = np.flatnonzero(corners), np.flatnonzero(touching)
    areas = np.linalg.norm(area_vectors(hand_vertices, hand_faces[faces]), axis=1)
    counts = np.bincount(vertex_parts[vertices], minlength=len(PARTS))
    return Contact(
        in_contact=len(vertices) > 0,
        threshold=float(threshold),
        min_distance=max(0.0, float(distances.min())),
        max_penetration=float(depths.max()),
        mean_penetration=float(depths.sum() / len(hand_vertices)),
        area=float(areas @ corners[faces] / 3),
        hand_vertex_indices=vertices,
        parts={name: int(counts[number]) for name, number in PARTS.items()},
    )
