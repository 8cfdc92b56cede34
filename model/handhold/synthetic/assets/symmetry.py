"""Find the turns that leave a shape unchanged."""

import igl
import numpy as np
import trimesh

from handhold.arrays import Floats
from handhold.bundle.templates import Symmetry, turns

TOLERANCE = 0.02  # of the root of the area: how far a turned surface may lie from the original
OUTLIERS = 0.015  # the share of the surface that may lie further


def find_symmetries(mesh: trimesh.Trimesh) -> tuple[Symmetry, ...]:
    """The axis of highest order, then a half turn across it if there is one. Shape only: texture is not read."""
    vertices, faces = np.asarray(mesh.vertices), np.asarray(mesh.faces)
    hull = mesh.convex_hull
    centre = hull.center_mass
    limit = TOLERANCE * np.sqrt(mesh.area)
    samples = trimesh.sample.sample_surface(mesh, 1000, seed=0)[0]

    def describe(axis: Floats, order: int | None) -> Symmetry:
        unit = axis / np.linalg.norm(axis) * np.sign(axis[np.abs(axis).argmax()])
        return {"axis": unit.round(6).tolist(), "point": centre.round(6).tolist(), "order": order}

    def error(symmetry: Symmetry) -> float:
        moved = np.concatenate([trimesh.transform_points(samples, turn) for turn in turns(symmetry, 13)[1:]])
        squared = igl.point_mesh_squared_distance(moved, vertices, faces)[0].reshape(-1, len(samples))
        return float(np.sqrt(np.quantile(squared, 1 - OUTLIERS, axis=1).max()))

    def best(axes: Floats, order: int | None) -> list[Symmetry]:
        fitting = [(error(symmetry), symmetry) for symmetry in (describe(axis, order) for axis in axes)]
        return [symmetry for found, symmetry in sorted(fitting, key=lambda pair: pair[0]) if found < limit][:1]

    # Inertia leaves the axes of a square prism open, and the tightest box those of a lumpy shape.
    axes = np.concatenate([hull.principal_inertia_vectors, trimesh.bounds.oriented_bounds(hull)[0][:3, :3]])
    for order in (None, 8, 6, 5, 4, 3, 2):
        for main in best(axes, order):
            along = axes @ main["axis"]
            across = (axes - np.outer(along, main["axis"]))[np.abs(along) < 0.2]
            return (main, *best(across, 2))
    return ()
