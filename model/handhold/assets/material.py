"""Build the folder of material that scenes are rendered from and that training starts from."""

import json
import shutil
from pathlib import Path

import numpy as np
import torch
import trimesh
from PIL import Image
from safetensors.torch import save_file
from scipy import ndimage
from scipy.cluster.vq import kmeans2, vq
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from tqdm import tqdm

from handhold.assets.photos import label_photos
from handhold.assets.pretrained import LandmarkNetwork, imagenet_encoder
from handhold.network.config import PATCHES
from handhold.scenes.grasps import DistanceField, Grasper, Grasps
from handhold.scenes.rig import RIG_FILE, Rig
from handhold.scenes.shapes import Shapes
from handhold.scenes.textures import SIZE
from handhold.surface import Surface
from handhold.templates import Template

MADE_UP_SHAPES = 48


def made_up_shape(rng: np.random.Generator) -> trimesh.Trimesh:
    """A tapered, bent superquadric of a size that a hand can hold: boxes, cans, balls, phones, pens."""
    sphere = trimesh.creation.icosphere(4)
    x, y, z = np.abs(sphere.vertices.T)
    around, along = rng.choice([2, 2, 3, 12]), rng.choice([2, 4, 12, 12])
    points = sphere.vertices / (((x**around + y**around) ** (along / around) + z**along) ** (1 / along))[:, None]
    points[:, :2] *= 1 + rng.choice([0, 0, 0.3]) * np.sin(rng.uniform(0.5, 3) * points[:, 2:] + rng.uniform(0, 6))
    half = np.exp(rng.uniform(np.log([0.005, 0.012, 0.03]), np.log([0.045, 0.06, 0.12])))
    if rng.random() < 0.4:
        half[:2] = np.sqrt(half[0] * half[1])
    points *= half
    points[:, 0] += rng.choice([0, 0, 0, 2.0]) * points[:, 2] ** 2
    return trimesh.Trimesh(points, sphere.faces, process=False)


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


def _shape(mesh: trimesh.Trimesh, uv: Tensor) -> list[Tensor]:
    centres, _ = kmeans2(trimesh.sample.sample_surface(mesh, 8000, seed=0)[0], PATCHES, 30, minit="++", seed=0)
    welded = mesh.copy()
    welded.merge_vertices(merge_tex=True, merge_norm=True)
    normals = welded.vertex_normals[welded.kdtree.query(mesh.vertices)[1]]
    vertices, normals, faces, patches, centres = map(
        torch.tensor, (mesh.vertices, normals, mesh.faces, vq(mesh.vertices, centres)[0], centres)
    )
    return [vertices, normals, uv, faces, patches.long(), centres]


def build_shapes(scans: Path, templates: dict[str, Template], grasps_each: int, output: Path) -> None:
    """Write the shapes, their textures and about `grasps_each` grasps of each known object."""
    rng = np.random.default_rng(0)
    torch.manual_seed(0)
    (output / "textures").mkdir(parents=True, exist_ok=True)
    shapes, solids = [], list(templates.values())
    for name in templates:
        scan = trimesh.load_mesh(scans / f"{name}.glb", process=False)
        _texture(scan).save(output / "textures" / f"{name}.jpg", quality=92)
        shapes.append(_shape(scan, torch.tensor(scan.visual.uv * [1, -1] + [0, 1])))  # type: ignore[union-attr]
    for _ in range(MADE_UP_SHAPES):
        mesh = made_up_shape(rng)
        shapes.append(_shape(mesh, torch.tensor(0.5 + mesh.vertices @ [[1.9, 1.1], [-1.9, 1.1], [0, 2.4]])))
        solids.append(Template("", mesh.vertices, mesh.faces))
    Shapes(*(pad_sequence(list(column), batch_first=True) for column in zip(*shapes, strict=True))).save(
        output / "shapes.npz"
    )
    (output / "objects.json").write_text(json.dumps(list(templates)))

    grasper, grasps = Grasper(Rig.load(RIG_FILE)), []
    for index, solid in enumerate(tqdm(solids, "grasps")):
        mesh = trimesh.Trimesh(solid.vertices, solid.faces)
        points, faces = trimesh.sample.sample_surface(mesh, 4000, seed=0)[:2]
        surface = (torch.tensor(points).float(), torch.tensor(mesh.face_normals[faces]).float())
        field = distance_field(solid, 0.003 if solid.name else 0.005)
        wanted = grasps_each if solid.name else grasps_each // 14 + 1
        found: list[Grasps] = []
        while sum(map(len, found)) < wanted and len(found) < 8 + wanted // 40:
            found.append(grasper.generate(index, field, *surface, min(640, 2 * wanted + 16)))
        grasps.append(Grasps.join(found)[:wanted])
    Grasps.join(grasps).save(output / "grasps.npz")


def copy_backgrounds(panoramas: Path, output: Path) -> None:
    shutil.copytree(panoramas, output / "backgrounds", dirs_exist_ok=True, copy_function=shutil.copyfile)


def build_starting_points(hand_photos: Path, mediapipe_wheel: Path, output: Path) -> None:
    """Write the pretrained encoders and the model-labelled photographs."""
    teacher = LandmarkNetwork.from_wheel(mediapipe_wheel)
    label_photos(hand_photos, teacher, output)
    for name, encoder in [("hand", teacher.encoder), ("imagenet", imagenet_encoder())]:
        state = {key: value.half() if value.ndim == 4 else value for key, value in encoder.state_dict().items()}
        save_file(state, output / f"{name}_encoder.safetensors")
