"""Read the authors' checkpoints and template folders."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from handhold.bundle.hand_model import HandModel
from handhold.bundle.manifest import HAND_FILE, OBJECTS_FILE, shipped_folder
from handhold.bundle.templates import Template, load_templates
from handhold.errors import ModelError
from handhold.geometry.skeleton import FROM_MANO_ORDER
from handhold.modeling.paper.config import RELEASED
from handhold.modeling.paper.network import PaperNetwork, neighbour_tables

TEMPLATE_FILE = "textured_simple_2000.obj"
FACES_KEY, REGRESSOR_KEY = "human_model_layer.th_faces", "human_model_layer.th_J_regressor"
TIPS = [745, 317, 445, 556, 673]
PADDED_FACES = 2007

# From the start of each of our tensors' names to the start of theirs, applied in order.
_RENAMES = [
    (r"^refiner\.(h|o)\w+\.first\.convs\.0", r"gcn_a.head_\1.conv"),
    (r"^refiner\.(h|o)\w+\.first\.norms\.0", r"gcn_a.head_\1.bn"),
    (r"^refiner\.(h|o)\w+\.last", r"gcn_a.tail_\1.conv"),
    (r"^refiner\.(h|o)\w+\.attention\.(?:(q)uery|(fuse))", r"gcn_a.a1.\2\3\g<1>1"),
    (r"^refiner\.hand\.attention\.(k|v)\w+", r"gcn_a.a1.\1o1"),
    (r"^refiner\.object\.attention\.(k|v)\w+", r"gcn_a.a1.\1h1"),
    (r"\.conv\.first\.", ".conv.nn.0."),
    (r"\.conv\.second\.", ".conv.nn.2."),
    (r"\.linear\.", ".0."),
    (r"\.norm\.", ".1."),
    (r"_head\.(x|y)\.", r"_head.conv_\1.0."),
    (r"_head\.z\.", "_head.conv_z."),
    *((rf"^mask_head\.narrow\.{stage}", f"mask_head.conv{stage + 1}") for stage in range(4)),
    *((rf"^mask_head\.fuse\.{stage}", f"mask_head.fusion{stage + 1}") for stage in range(4)),
    *((rf"^mask_head\.norms\.{stage}", f"mask_head.bn{stage + 1}") for stage in range(3)),
    (r"^mask_head\.last", "mask_head.predict_head"),
    ("^mask_head", "segmentation_net"),
    ("^hand_encoder", "pose_backbone"),
    ("^object_encoder", "mask_backbone"),
    ("^joint_head", "pose_net"),
    ("^hand_head", "mesh_net"),
    ("^object_head", "obj_mesh_net"),
    ("^shared", "global_img_feat.0.0"),
]


def _their_name(name: str) -> str:
    for pattern, replacement in _RENAMES:
        name = re.sub(pattern, replacement, name)
    return name


def _read_state(path: Path) -> dict[str, Tensor]:
    try:
        saved = torch.load(path, map_location="cpu", weights_only=True)["network"]
        return {name.removeprefix("module."): value for name, value in saved.items() if isinstance(value, Tensor)}
    except Exception as error:  # Damaged files raise nearly anything.
        raise ModelError(
            f'{path} is not a checkpoint of plain tensors under "network". Pickled code is never run. '
            "Give snapshot_ho3d.pth.tar or snapshot_dexycb.pth.tar as downloaded, without unpacking it."
        ) from error


def _read_template(path: Path, known: dict[str, Template]) -> Template:
    """By hand, since loaders reorder and split vertices, and the network's outputs follow the file's order."""
    rows = [line.split() for line in path.read_bytes().splitlines()]
    try:
        vertices = np.array([row[1:4] for row in rows if row[:1] == [b"v"]], np.float32)
        faces = np.array([[word.split(b"/")[0] for word in row[1:]] for row in rows if row[:1] == [b"f"]], np.int32) - 1
    except ValueError as error:
        raise ModelError(f"{path} is not an OBJ file of triangles.") from error
    if vertices.shape != (1000, 3) or faces.shape[1:] != (3,) or faces.min() < 0 or faces.max() >= 1000:
        raise ModelError(
            f"{path} has {len(vertices)} vertices and {len(faces)} faces; give triangles on 1000 vertices."
        )
    name = path.parent.name
    return Template(name, vertices, faces, known[name].symmetries if name in known else ())


def read_templates(folder: Path) -> list[Template]:
    """Sorted by name. An object that the shipped model knows gets its symmetries."""
    paths = sorted(folder.glob(f"*/{TEMPLATE_FILE}"), key=lambda path: path.parent.name)
    if not paths:
        raise ModelError(f"{folder} holds no NAME/{TEMPLATE_FILE}. Give the authors' ho3d_simple or dex_simple folder.")
    known = load_templates(shipped_folder() / OBJECTS_FILE)
    return [_read_template(path, known) for path in paths]


def read_checkpoint(path: Path, templates: list[Template]) -> tuple[PaperNetwork, HandModel, list[str]]:
    """The network, its hand, and the names of the tensors that were left over."""
    state = _read_state(path)
    # The authors pad the faces with (0, 0, 0), which makes vertex 0 its own neighbour.
    padded = [np.pad(t.faces, ((0, max(0, PADDED_FACES - len(t.faces))), (0, 0))) for t in templates]
    network = PaperNetwork(RELEASED, torch.empty(0), neighbour_tables(padded, 1000)).eval()
    faces, rows = torch.zeros(1538, 3, dtype=torch.int32), torch.zeros(16, 778)
    wanted = {FACES_KEY: faces, REGRESSOR_KEY: rows} | {
        _their_name(name): tensor for name, tensor in network.state_dict().items() if tensor.ndim and "." in name
    }
    if missing := [name for name in wanted if name not in state]:
        raise ModelError(f"{path} lacks {len(missing)} of the network's tensors: {', '.join(missing)}.")
    for name, tensor in wanted.items():
        value = state.pop(name)
        if value.ndim == 3 and tensor.ndim == 2:  # a 1-D convolution, which is a linear layer over its taps
            value = value.mT.flatten(1)
        if value.shape != tensor.shape or not value.isfinite().all():
            raise ModelError(f"In {path}, {name} is not a finite tensor that fits the shape {tuple(tensor.shape)}.")
        tensor.copy_(value)
    network.hand_neighbours = neighbour_tables([faces.numpy()], 778)
    regressor = torch.cat([rows, torch.eye(778)[TIPS]])[FROM_MANO_ORDER].numpy()
    hand = replace(HandModel.load(shipped_folder() / HAND_FILE), faces=faces.numpy(), regressor=regressor)
    return network, hand, [name for name in state if not name.endswith("num_batches_tracked")]
