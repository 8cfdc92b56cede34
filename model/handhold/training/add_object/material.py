"""A new object's painted template, and the material for the scenes that measure it, made without any download."""

import json
import math
from pathlib import Path

import numpy as np
import trimesh
from PIL import Image

from handhold.arrays import Floats
from handhold.bundle.templates import Template
from handhold.errors import InputError
from handhold.synthetic.assets.material import generate_grasps, made_up_shape, projected_uv, save_shapes
from handhold.synthetic.scenes.grasps import Grasper
from handhold.synthetic.scenes.rig import RIG_FILE, Rig
from handhold.synthetic.scenes.textures import SIZE
from handhold.training.add_object.scan import Scan

MADE_UP_SHAPES = 8  # that lie around in the scenes


def painted(template: Template, scan: Scan) -> tuple[trimesh.Trimesh, Floats, Image.Image]:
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
    cells = np.resize(scan.colours_near(points.reshape(-1, 3)), (across, across, side, side, 3))
    pixels = cells.swapaxes(1, 2).reshape(across * side, across * side, 3).astype(np.uint8)
    texture = np.pad(pixels, [(0, SIZE - len(pixels))] * 2 + [(0, 0)], "wrap")
    mesh = trimesh.Trimesh(triangles.reshape(-1, 3), np.arange(3 * len(triangles)).reshape(-1, 3), process=False)
    return mesh, corners.reshape(-1, 2) / SIZE, Image.fromarray(texture)


def write_material(template: Template, scan: Scan, grasps: int, folder: Path) -> None:
    """What `Library` reads, for scenes of up to `grasps` grasps of `template`. It and `scan` are centred."""
    (folder / "textures").mkdir(parents=True, exist_ok=True)
    mesh, uv, texture = painted(template, scan)
    texture.save(folder / "textures" / f"{template.name}.jpg", quality=98, subsampling=0)
    (folder / "objects.json").write_text(json.dumps([template.name]))
    rng = np.random.default_rng(0)
    strangers = [made_up_shape(rng) for _ in range(MADE_UP_SHAPES)]
    save_shapes([mesh, *strangers], [uv, *map(projected_uv, strangers)], folder)
    found = generate_grasps(Grasper(Rig.load(RIG_FILE)), 0, template, grasps)
    if len(found) < grasps / 2:
        raise InputError("bad_mesh", f"One hand can hardly hold {template.name}. Check its size and --units.")
    found.save(folder / "grasps.npz")
