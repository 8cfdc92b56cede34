"""Read a user's scan, and paint its colours onto its template."""

import math
from pathlib import Path

import igl
import numpy as np
import trimesh
from PIL import Image
from trimesh.visual import TextureVisuals

from handhold.arrays import Floats, Ints
from handhold.bundle.templates import Template
from handhold.errors import InputError
from handhold.synthetic.scenes.textures import SIZE

METRES = {"m": 1.0, "cm": 0.01, "mm": 0.001, "in": 0.0254}
SHORTEST, LONGEST = 0.03, 0.5  # metres, of an object's longest side


def _has_colours(scan: trimesh.Trimesh) -> bool:
    if not isinstance(scan.visual, TextureVisuals):
        return bool(scan.visual and scan.visual.kind)
    material = scan.visual.material
    if not isinstance(material, trimesh.visual.material.SimpleMaterial) or scan.visual.uv is None:
        return True
    return material.image is not None and material.image.size != (2, 2)  # trimesh's stand-in for a missing texture


def read_scan(path: Path, units: str) -> trimesh.Trimesh:
    """The coloured mesh in a GLB, OBJ or PLY file, scaled from `units` to metres."""
    try:
        scan = trimesh.load_mesh(path, process=False)
    except Exception as error:  # trimesh's readers share no error type
        raise InputError("bad_mesh", f"Cannot read {path} as a GLB, OBJ or PLY mesh: {error}") from error
    if not (len(scan.faces) and np.isfinite(scan.vertices).all()):
        raise InputError("bad_mesh", f"{path} holds no surface. Give a mesh of triangles, not a point cloud.")
    length = float(scan.extents.max())
    fitting = [unit for unit, metres in METRES.items() if SHORTEST <= length * metres <= LONGEST]
    if units not in fitting:
        remedy = " or ".join(f"--units {unit} if it is {100 * length * METRES[unit]:.1f} cm long" for unit in fitting)
        raise InputError(
            "bad_mesh",
            f"{path} is {length:.4g} {units} long, but a held object is {100 * SHORTEST:g} to {100 * LONGEST:g} cm. "
            + (f"Give {remedy}." if fitting else "Scale it to its real size."),
        )
    if not _has_colours(scan):
        raise InputError(
            "bad_mesh",
            f"{path} has no colours, and the object could not be recognised without them. Give it a texture or "
            "vertex colours, and keep an OBJ's .mtl file and images beside it.",
        )
    scan.apply_scale(METRES[units])
    return scan


def _colours_near(scan: trimesh.Trimesh, points: Floats) -> Floats:
    """RGB (N, 3) from 0 to 255 of the scan's nearest points."""
    vertices, faces, visual = np.asarray(scan.vertices), np.asarray(scan.faces), scan.visual
    _, face, nearest = igl.point_mesh_squared_distance(points, vertices, faces)
    weights = np.nan_to_num(igl.barycentric_coordinates(nearest, *np.take(vertices, faces[face].T, 0)), nan=1 / 3)

    def blended(values: Floats | Ints) -> Floats:
        return np.asarray(np.einsum("nk,nkc->nc", weights, values[faces[face]]))

    if isinstance(visual, TextureVisuals):
        colours = None if visual.uv is None else visual.material.to_color(blended(visual.uv))
        colours = visual.material.main_color if colours is None else colours
    else:
        assert visual is not None
        colours = visual.face_colors[face] if visual.kind == "face" else blended(visual.vertex_colors)
    return np.broadcast_to(colours[..., :3], (len(points), 3))


def painted(template: Template, scan: trimesh.Trimesh) -> tuple[trimesh.Trimesh, Floats, Image.Image]:
    """The template as separate triangles, their texture coordinates (V, 2) with v down, and the texture.

    Each triangle has half of one square cell. The other half shows what lies past its edge, so no seam is visible.
    """
    triangles = template.vertices[template.faces].astype(float)
    across = math.isqrt(len(triangles) - 1) + 1
    side = SIZE // across
    rows, columns = np.divmod(np.arange(len(triangles)), across)
    corners = np.c_[columns, rows][:, None] * side + 0.5 + (side - 1) * np.array([[0, 0], [1, 0], [0, 1]])
    down, right = np.indices((side, side)).reshape(2, -1) / (side - 1)
    points = np.stack([1 - right - down, right, down], 1) @ triangles
    cells = np.resize(_colours_near(scan, points.reshape(-1, 3)), (across, across, side, side, 3))
    pixels = cells.swapaxes(1, 2).reshape(across * side, across * side, 3).astype(np.uint8)
    texture = np.pad(pixels, [(0, SIZE - len(pixels))] * 2 + [(0, 0)], "wrap")
    mesh = trimesh.Trimesh(triangles.reshape(-1, 3), np.arange(3 * len(triangles)).reshape(-1, 3), process=False)
    return mesh, corners.reshape(-1, 2) / SIZE, Image.fromarray(texture)
