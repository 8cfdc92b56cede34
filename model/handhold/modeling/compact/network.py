"""The `compact` network: eight stages, with crops taken between them."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from handhold.bundle.hand_model import HandModel
from handhold.bundle.templates import Template
from handhold.errors import ModelError
from handhold.modeling.compact.added_heads import AddedHeads
from handhold.modeling.compact.detector import HandDetector
from handhold.modeling.compact.grasp_stage import NEIGHBOURS, GraspStage
from handhold.modeling.compact.hand_stage import HandStage
from handhold.modeling.compact.locator import Locator
from handhold.modeling.compact.object_stage import ObjectStage
from handhold.modeling.compact.shape_stage import ShapeStage, SurfaceStage
from handhold.modeling.compact.verifier import HandVerifier
from handhold.modeling.layers.graph import neighbour_table
from handhold.modeling.weights import read_weights

GEOMETRY = (
    "templates",
    "_normals",
    "_neighbours",
    "regressor",
    "patch_centres",
    ".spread",
)  # how unlearnt tensors' names end
MESH_TOLERANCE = 1e-5  # metres, and the joint regressor's weights


def _vertex_normals(vertices: Tensor, faces: Tensor) -> Tensor:
    a, b, c = vertices[faces].unbind(1)
    areas = torch.linalg.cross(b - a, c - a).repeat_interleave(3, 0)
    return normalize(torch.zeros_like(vertices).index_add_(0, faces.flatten(), areas), dim=1)


def set_meshes(stage: GraspStage, hand: HandModel, templates: list[Template]) -> None:
    stage.regressor[:] = torch.tensor(hand.regressor)
    stage.hand_neighbours[0] = neighbour_table(torch.tensor(hand.faces).long(), 778, NEIGHBOURS)
    for index, template in enumerate(templates):
        vertices, faces = torch.tensor(template.vertices), torch.tensor(template.faces).long()
        stage.templates[index], stage.template_normals[index] = vertices, _vertex_normals(vertices, faces)
        stage.template_neighbours[index] = neighbour_table(faces, 1000, NEIGHBOURS)


def check_meshes(run: Path, state: Mapping[str, Tensor], hand: HandModel, templates: Sequence[Template]) -> None:
    """Refuse meshes other than those that `state`, the compact network's tensors in `run`, was trained with."""
    for name, given in {"regressor": hand.regressor, "templates": np.stack([t.vertices for t in templates])}.items():
        trained = state[f"network.grasp.{name}"].numpy()
        if trained.shape != given.shape or not np.allclose(trained, given, atol=MESH_TOLERANCE):
            raise ModelError(f"{run} was trained with other meshes. Give the --meshes that it began with.")


class ObjectNetwork(nn.Module):
    """The stages that depend on the objects. An object that release 0.1 added has its own."""

    def __init__(self, objects: int) -> None:
        super().__init__()
        self.object = ObjectStage(objects)
        self.grasp = GraspStage(objects)


class CompactNetwork(ObjectNetwork):
    def __init__(self, objects: int, corrected: bool = True) -> None:
        super().__init__(objects)
        self.locator = Locator(objects)
        self.hand = HandStage(corrected)


def has_corrector(state: Mapping[str, Tensor]) -> bool:
    """Whether the weights of a compact network are `corrected`. The shipped ones are not."""
    return any("hand.corrector." in name for name in state)


class AddedNetwork(nn.Module):
    """What an added object has of its own: two heads, and a copy of the grasp stage that holds its template."""

    def __init__(self, objects: int = 1) -> None:
        super().__init__()
        self.heads, self.grasp = AddedHeads(), GraspStage(objects)


class DetectionNetwork(nn.Module):
    """The stages that find hands and what they hold. They learn from photographs too, and know no object by name."""

    def __init__(self) -> None:
        super().__init__()
        self.detector, self.verifier = HandDetector(), HandVerifier()
        self.shape, self.surface = ShapeStage(), SurfaceStage()


_Network = TypeVar("_Network", bound=ObjectNetwork | AddedNetwork)


def _load(kind: type[_Network], weights: Path) -> _Network:
    state = read_weights(weights)
    network = kind(len(state["grasp.templates"]))
    network.eval().load_state_dict(state)
    return network


def load_network(weights: Path) -> CompactNetwork:
    """The network of a bundle's or a training run's weights file, ready for inference."""
    state = read_weights(weights)
    network = CompactNetwork(len(state["grasp.templates"]), has_corrector(state))
    network.load_state_dict(state)
    return network.eval()


def load_added(weights: Path) -> AddedNetwork:
    """The networks of one added object, ready for inference."""
    return _load(AddedNetwork, weights)


def load_own_stages(weights: Path) -> ObjectNetwork:
    """Those of an object that release 0.1 added."""
    return _load(ObjectNetwork, weights)


def load_detection(weights: Path) -> DetectionNetwork:
    network = DetectionNetwork()
    network.load_state_dict(read_weights(weights))
    return network.eval()
