"""The right arm of the Anny body model, as a rig in Anny's own rest pose."""

from importlib.resources import files

import numpy as np
import torch
import trimesh
from PIL import Image
from scipy import sparse
from torch import Tensor

from handhold.arrays import Floats, Ints
from handhold.modeling.layers.rotations import from_axes
from handhold.synthetic.scenes.rig import BONES, FINGERS, FOREARM, PALM, UPPER_ARM, Rig

SOURCE_BONES = [
    ["wrist", "metacarpal1", "metacarpal2"],
    ["lowerarm02", "lowerarm01"],
    ["upperarm02", "upperarm01"],
    ["metacarpal3"],
    ["metacarpal4"],
    *([f"finger{finger}-{link}"] for finger in range(1, 6) for link in range(1, 4)),
]
PIVOT_BONES = ["wrist", "wrist", "lowerarm01", *(names[0] for names in SOURCE_BONES[3:])]
ADULT = {"gender": 0.5, "age": 0.67, "muscle": 0.5, "weight": 0.5}
VARIATIONS = [{"gender": 0.0}, {"weight": 1.0}, {"muscle": 1.0}, {"age": 1.0}]


def _subdivision(faces: Ints, count: int) -> tuple[sparse.csr_array, Ints]:
    """A matrix that takes vertex values to those of a smoothly subdivided mesh, and that mesh's faces."""
    edges, index = np.unique(np.sort(trimesh.geometry.faces_to_edges(faces)), axis=0, return_inverse=True)
    (a, b, c), (ab, bc, ca) = faces.T, index.reshape(-1, 3).T + count
    fine = np.concatenate([np.stack(face, 1) for face in [(a, ab, ca), (b, bc, ab), (c, ca, bc), (ab, bc, ca)]])
    same = sparse.eye_array(count, format="csr")
    split = sparse.vstack([same, (same[edges[:, 0]] + same[edges[:, 1]]) / 2])
    near = sparse.csr_array((np.ones(fine.size), trimesh.geometry.faces_to_edges(fine).T))
    return split / 2 + sparse.diags_array(0.5 / near.sum(1)) @ near @ split, fine


def _axes(vertices: Tensor, normals: Tensor, weights: Tensor, pivots: Tensor, nails: Tensor) -> Tensor:
    ends = pivots[FINGERS].unflatten(0, (5, 3)).roll(-1, 1)
    last = weights[:, FINGERS][:, 2::3].T
    ends[:, 2] = last @ vertices / last.sum(1, keepdim=True)
    knuckles = pivots[FINGERS][::3]
    along = torch.zeros(BONES, 3)
    along[PALM] = along[FOREARM] = knuckles[2] - pivots[PALM]
    along[UPPER_ARM] = pivots[PALM] - pivots[UPPER_ARM]
    along[3:5] = knuckles[3:] - pivots[3:5]
    along[FINGERS] = ends.flatten(0, 1) - pivots[FINGERS]
    back = torch.linalg.cross(knuckles[4] - knuckles[1], along[PALM]).repeat(BONES, 1)
    back[5:8] = (last[0] * nails) @ normals
    return from_axes(along, back)


def anny_arm() -> Rig:
    """The arm from the shoulder down. `mesh_indices` and `regressor` are left empty."""
    import anny

    body = anny.Anny()
    bone = {name: index for index, name in enumerate(body.bone_labels)}
    dense = np.zeros((len(body.vertex_bone_weights), len(bone)))
    np.add.at(dense, (np.arange(len(dense))[:, None], body.vertex_bone_indices), body.vertex_bone_weights.numpy())
    weights = np.stack([sum(dense[:, bone[f"{name}.R"]] for name in names) for names in SOURCE_BONES], 1)
    faces = body.faces.numpy()
    mask = np.asarray(Image.open(str(files("anny") / "data/mpfb2/textures/mpfb_fingernails.jpg")).convert("L"))
    u, v = body.texture_coordinates[body.face_texture_coordinate_indices].numpy().transpose(2, 0, 1)
    nails = np.zeros(len(dense))
    nails[faces] = mask[((1 - v) * (len(mask) - 1)).astype(int), (u * (mask.shape[1] - 1)).astype(int)] / 255
    faces = faces[(weights.sum(1) > 0.7)[faces].all(1)]
    used, faces = np.unique(faces, return_inverse=True)
    subdivide, fine = _subdivision(faces.reshape(-1, 3), len(used))

    def shape(variation: dict[str, float]) -> tuple[Floats, Floats]:
        output = body(phenotype_kwargs=ADULT | variation)
        heads = output["rest_bone_heads"][0].numpy()[[bone[f"{name}.R"] for name in PIVOT_BONES]]
        return subdivide @ output["rest_vertices"][0].numpy()[used], heads

    vertices, pivots = shape({})
    vertex_blends, pivot_blends = [], []
    hand = [PALM, *range(3, BONES)]
    for variant_vertices, variant_pivots in map(shape, VARIATIONS):
        match = trimesh.registration.procrustes(variant_pivots[hand], pivots[hand], reflection=False)[0]
        vertex_blends.append(trimesh.transform_points(variant_vertices, match) - vertices)
        pivot_blends.append(trimesh.transform_points(variant_pivots, match) - pivots)
    weights = subdivide @ weights[used]
    arrays = {
        "vertices": vertices,
        "normals": trimesh.Trimesh(vertices, fine, process=False).vertex_normals,
        "weights": weights / weights.sum(1, keepdims=True),
        "pivots": pivots,
        "nails": subdivide @ nails[used],
    }
    tensors = {name: torch.tensor(array, dtype=torch.float32) for name, array in arrays.items()}
    return Rig(
        **tensors,
        faces=torch.from_numpy(fine),
        axes=_axes(**tensors),
        vertex_blends=torch.tensor(np.array(vertex_blends), dtype=torch.float32),
        pivot_blends=torch.tensor(np.array(pivot_blends), dtype=torch.float32),
        mesh_indices=torch.empty(0),
        regressor=torch.empty(0),
    )
