"""Build the folder of material that scenes are rendered from and that training starts from."""

import json
from itertools import cycle, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import trimesh
from PIL import Image
from safetensors.torch import save_file
from scipy import ndimage
from scipy.cluster.vq import kmeans2, vq
from scipy.special import expit
from torch.nn.utils.rnn import pad_sequence
from tqdm import tqdm

from handhold.arrays import Floats, Ints
from handhold.bundle.templates import Template
from handhold.errors import InputError
from handhold.geometry.contact import Surface
from handhold.images import load_image
from handhold.modeling.compact.config import PATCHES
from handhold.synthetic.assets.photos import label_photos
from handhold.synthetic.assets.pretrained import imagenet_encoder, landmark_verifier
from handhold.synthetic.scenes.grasps import DistanceField, Grasper, Grasps
from handhold.synthetic.scenes.rig import RIG_FILE, Rig
from handhold.synthetic.scenes.shapes import Shapes
from handhold.synthetic.scenes.textures import SIZE

MADE_UP_SHAPES, HOUSEHOLD_SHAPES = 48, 154
MOST_FACES = 16_384  # of an everyday shape: all shapes are padded to the largest, which sets the cost of rendering
LONGEST_HELD = 0.26  # metres; a larger everyday shape is shrunk to this


def _superquadric(around: float, along: float) -> tuple[Floats, Ints]:
    """Vertices (V, 3) that span ±1, and faces."""
    sphere = trimesh.creation.icosphere(4)
    x, y, z = np.abs(sphere.vertices.T)
    radii = ((x**around + y**around) ** (along / around) + z**along) ** (1 / along)
    return np.asarray(sphere.vertices / radii[:, None]), sphere.faces


def made_up_shape(rng: np.random.Generator) -> trimesh.Trimesh:
    """A tapered, bent superquadric of a size that a hand can hold."""
    points, faces = _superquadric(float(rng.choice([2, 2, 3, 12])), float(rng.choice([2, 4, 12, 12])))
    points[:, :2] *= 1 + rng.choice([0, 0, 0.3]) * np.sin(rng.uniform(0.5, 3) * points[:, 2:] + rng.uniform(0, 6))
    half = np.exp(rng.uniform(np.log([0.005, 0.012, 0.03]), np.log([0.045, 0.06, 0.12])))
    if rng.random() < 0.4:
        half[:2] = np.sqrt(half[0] * half[1])
    points *= half
    points[:, 0] += rng.choice([0, 0, 0, 2.0]) * points[:, 2] ** 2
    return trimesh.Trimesh(points, faces, process=False)


class _Kind(NamedTuple):
    """A family of superquadrics. An exponent of 2 is round, and one of 12 is nearly square."""

    around: float  # the exponent of the cross-section; a round one is a circle
    along: float
    least: tuple[float, float, float]  # extents in metres
    most: tuple[float, float, float]
    neck: float = 0.0  # how much of its width the top loses
    flare: float = 0.0  # how much wider the top is than the middle


_HOUSEHOLD = {
    "can": _Kind(2, 12, (0.05, 0.05, 0.07), (0.11, 0.11, 0.18)),
    "cup": _Kind(2, 12, (0.06, 0.06, 0.07), (0.095, 0.095, 0.14), flare=0.15),
    "bottle": _Kind(2, 12, (0.05, 0.05, 0.15), (0.09, 0.09, 0.28), neck=0.6),
    "carton": _Kind(12, 12, (0.03, 0.06, 0.08), (0.08, 0.16, 0.24)),
    "phone": _Kind(12, 12, (0.008, 0.055, 0.09), (0.02, 0.12, 0.19)),
    "fruit": _Kind(2, 2.2, (0.045, 0.045, 0.045), (0.11, 0.11, 0.11)),
    "tool": _Kind(2, 8, (0.009, 0.009, 0.12), (0.04, 0.04, 0.28)),
    "pen": _Kind(2, 12, (0.008, 0.008, 0.12), (0.014, 0.014, 0.2)),
    "pole": _Kind(2, 12, (0.015, 0.015, 0.25), (0.055, 0.055, 0.45)),
    "book": _Kind(12, 12, (0.006, 0.12, 0.17), (0.05, 0.24, 0.32)),
    "dish": _Kind(2, 4, (0.12, 0.12, 0.012), (0.28, 0.28, 0.08), flare=0.2),
}


def household_shape(rng: np.random.Generator, kind: _Kind) -> trimesh.Trimesh:
    half = np.exp(rng.uniform(np.log(kind.least), np.log(kind.most))) / 2
    if kind.around == 2:
        half[1] = half[0]
    points, faces = _superquadric(kind.around, kind.along)
    height = points[:, 2:]
    points[:, :2] *= 1 + kind.flare * height - kind.neck * expit(12 * (height - rng.uniform(0.3, 0.7)))
    return trimesh.Trimesh(points * half, faces, process=False)


def generated_shapes(rng: np.random.Generator) -> list[trimesh.Trimesh]:
    made_up = [made_up_shape(rng) for _ in range(MADE_UP_SHAPES)]
    return made_up + [household_shape(rng, kind) for kind in islice(cycle(_HOUSEHOLD.values()), HOUSEHOLD_SHAPES)]


def everyday_shapes(folder: Path) -> list[trimesh.Trimesh]:
    """The GLB meshes below `folder`, centred and of a size to hold. Scenes paint them, so their colours are dropped."""
    meshes = []
    for path in sorted(folder.rglob("*.glb")):
        loaded = trimesh.load_mesh(path)
        if len(loaded.faces) <= MOST_FACES:
            scale = min(1, LONGEST_HELD / loaded.extents.max())
            meshes.append(trimesh.Trimesh(scale * (loaded.vertices - loaded.bounds.mean(0)), loaded.faces))
    if not meshes:
        raise InputError("no_meshes", f"{folder} holds no GLB file of at most {MOST_FACES} faces.")
    return meshes


def projected_uv(mesh: trimesh.Trimesh) -> Floats:
    """Texture coordinates (V, 2) for a centred mesh that has none."""
    return np.asarray(0.5 + mesh.vertices @ [[1.9, 1.1], [-1.9, 1.1], [0, 2.4]])


def distance_field(template: Template, step: float = 0.003) -> DistanceField:
    half = np.abs(template.vertices).max(0) + 0.025
    z, y, x = np.meshgrid(*(np.linspace(-h, h, int(2 * h / step)) for h in half[::-1]), indexing="ij")
    values = Surface(template).query(np.stack([x, y, z], -1).reshape(-1, 3))[0].reshape(x.shape)
    return DistanceField(torch.tensor(values).float(), torch.tensor(half).float())


def _texture(scan: trimesh.Trimesh) -> Image.Image:
    """The scan's texture, with unused texels filled from their neighbours so that seams do not darken."""
    pixels = np.array(scan.visual.material.baseColorTexture.convert("RGB"))  # type: ignore[union-attr]
    unused = ndimage.binary_dilation(ndimage.binary_opening(pixels.max(2) < 6, iterations=2), iterations=2)
    nearest = ndimage.distance_transform_edt(unused, return_distances=False, return_indices=True)
    return Image.fromarray(pixels[tuple(nearest)]).resize((SIZE, SIZE), Image.Resampling.LANCZOS)


def save_shapes(meshes: list[trimesh.Trimesh], uvs: list[Floats], output: Path) -> None:
    """Write `meshes`, with texture coordinates (V, 2) and a division of each surface into patches."""
    rows = []
    for mesh, uv in zip(meshes, uvs, strict=True):
        centres, _ = kmeans2(trimesh.sample.sample_surface(mesh, 8000, seed=0)[0], PATCHES, 30, minit="++", seed=0)
        welded = mesh.copy()
        welded.merge_vertices(merge_tex=True, merge_norm=True)
        normals = welded.vertex_normals[welded.kdtree.query(mesh.vertices)[1]]
        rows.append(map(torch.tensor, (mesh.vertices, normals, uv, mesh.faces, vq(mesh.vertices, centres)[0], centres)))
    Shapes(*(pad_sequence(list(column), batch_first=True) for column in zip(*rows, strict=True))).save(
        output / "shapes.npz"
    )


def generate_grasps(grasper: Grasper, shape: int, solid: Template, wanted: int) -> Grasps:
    """Up to `wanted` grasps of `solid`, which is shape number `shape`."""
    mesh = trimesh.Trimesh(solid.vertices, solid.faces)
    points, faces = trimesh.sample.sample_surface(mesh, 4000, seed=0)[:2]
    surface, normals = torch.tensor(points).float(), torch.tensor(mesh.face_normals[faces]).float()
    field = distance_field(solid, 0.003 if solid.name else 0.005)
    found: list[Grasps] = []
    while sum(map(len, found)) < wanted and len(found) < 8 + wanted // 40:
        found.append(grasper.generate(shape, field, surface, normals, min(640, 2 * wanted + 16)))
    return Grasps.join(found)[:wanted]


def mostly_upright(grasps: Grasps) -> Grasps:
    """People hold a standing thing with the thumb's side towards its top, +z. Keeps a quarter of the opposite."""
    thumb_up = grasps.rotation[:, 2, 0] * (2 * grasps.left - 1)
    return grasps[(thumb_up > -0.3) | (torch.rand(len(grasps)) < 0.25)]


def build_shapes(
    scans: Path, templates: dict[str, Template], everyday: list[trimesh.Trimesh], grasps_each: int, output: Path
) -> None:
    """Write the shapes, their textures and up to `grasps_each` grasps of each known object."""
    rng = np.random.default_rng(0)
    torch.manual_seed(0)
    (output / "textures").mkdir(parents=True, exist_ok=True)
    known = [trimesh.load_mesh(scans / f"{name}.glb", process=False) for name in templates]
    for name, scan in zip(templates, known, strict=True):
        _texture(scan).save(output / "textures" / f"{name}.jpg", quality=92)
    unknown = generated_shapes(rng) + everyday
    uvs = [scan.visual.uv * [1, -1] + [0, 1] for scan in known]  # type: ignore[union-attr]
    uvs += map(projected_uv, unknown)
    save_shapes(known + unknown, uvs, output)
    (output / "objects.json").write_text(json.dumps(list(templates)))
    closed = [mesh if mesh.is_volume else mesh.convex_hull for mesh in unknown]  # signed distances need an inside
    solids = [*templates.values(), *(Template("", mesh.vertices, mesh.faces) for mesh in closed)]
    grasper = Grasper(Rig.load(RIG_FILE))
    grasps = [
        generate_grasps(grasper, shape, solid, grasps_each if solid.name else grasps_each // 14 + 1)
        for shape, solid in enumerate(tqdm(solids, "grasps"))
    ]
    mostly_upright(Grasps.join(grasps)).save(output / "grasps.npz")


def copy_backgrounds(folders: list[Path], output: Path) -> None:
    (output / "backgrounds").mkdir(exist_ok=True)
    paths = []
    for folder in folders:
        found = sorted(path for path in folder.iterdir() if path.suffix.lower() in (".jpg", ".jpeg", ".png"))
        if not found:
            raise InputError("no_images", f"{folder} holds no JPEG or PNG file.")
        paths += found
    for number, path in enumerate(paths):
        image = Image.fromarray(load_image(path))
        image.thumbnail((1024, 1024))
        image.save(output / "backgrounds" / f"{number:04}.jpg", quality=90)


def build_starting_points(hand_photos: Path, mediapipe_wheel: Path, output: Path) -> None:
    """Write the pretrained encoders and the model-labelled photographs."""
    teacher = landmark_verifier(mediapipe_wheel)
    label_photos(hand_photos, teacher, output)
    for name, encoder in [("hand", teacher.encoder), ("imagenet", imagenet_encoder())]:
        state = {key: value.half() if value.ndim == 4 else value for key, value in encoder.state_dict().items()}
        save_file(state, output / f"{name}_encoder.safetensors")
