"""Training material for one new object, made without any download."""

import json
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import trimesh
from PIL import Image

from handhold.arrays import Floats
from handhold.bundle.templates import Template
from handhold.errors import InputError
from handhold.synthetic.assets.material import generate_grasps, made_up_shape, projected_uv, save_shapes
from handhold.synthetic.scenes.grasps import Grasper, Grasps
from handhold.synthetic.scenes.rig import RIG_FILE, Rig
from handhold.synthetic.scenes.textures import SIZE
from handhold.training.add_object.scan import Scan

MADE_UP_SHAPES = 8
OTHERS_SHARE = 0.25  # grasps of other things, for each grasp of the object
HELD_OUT_FILE = "held_out.npz"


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


def write_material(
    template: Template, scan: Scan, others: Sequence[Template], grasps: int, held_out: int, folder: Path
) -> None:
    """What `Library` reads, for scenes whose only known object is `template`, and `held_out` more grasps of it.

    `template` and `scan` are centred. The shapes of `others` appear too, in made-up colours, as what it is not.
    """
    (folder / "textures").mkdir(parents=True)
    mesh, uv, texture = painted(template, scan)
    texture.save(folder / "textures" / f"{template.name}.jpg", quality=98, subsampling=0)
    (folder / "objects.json").write_text(json.dumps([template.name]))
    rng = np.random.default_rng(0)
    strangers = [trimesh.Trimesh(other.centred().vertices, other.faces) for other in others]
    strangers += [made_up_shape(rng) for _ in range(MADE_UP_SHAPES)]
    save_shapes([mesh, *strangers], [uv, *map(projected_uv, strangers)], folder)

    grasper = Grasper(Rig.load(RIG_FILE))
    own = generate_grasps(grasper, 0, template, grasps + held_out)
    if len(own) < 2 * held_out:
        raise InputError("bad_mesh", f"One hand can hardly hold {template.name}. Check its size and --units.")
    own[:held_out].save(folder / HELD_OUT_FILE)
    each = int(OTHERS_SHARE * len(own) / len(strangers)) + 1
    rest = [
        generate_grasps(grasper, shape, Template("", stranger.vertices, stranger.faces), each)
        for shape, stranger in enumerate(strangers, 1)
    ]
    Grasps.join([own[held_out:], *rest]).save(folder / "grasps.npz")
