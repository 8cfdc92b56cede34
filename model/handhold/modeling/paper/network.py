"""The paper's network: two ResNet-50s give rough meshes in lixels, and the shared refiner corrects both."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from handhold.arrays import Ints
from handhold.bundle.manifest import WEIGHTS_FILE, Bundle
from handhold.modeling.layers.graph import neighbour_table
from handhold.modeling.layers.refiner import Nodes, Refiner, RefinerConfig, sample_at
from handhold.modeling.layers.resnet import ResNet50, ResNetFeatures
from handhold.modeling.layers.rotations import from_quaternion
from handhold.modeling.paper.config import LIXELS, PAPER, RELEASED, PaperConfig
from handhold.modeling.paper.heads import MaskHead, PointHead


class PaperOutputs(NamedTuple):
    """Points are in lixels. The pose is in the crop's camera frame."""

    rough_hand: Tensor  # (B, 778, 3)
    spread: Tensor  # (B, 778, 3) the standard deviations of `rough_hand`
    rough_object: Tensor  # (B, 1000, 3)
    offsets: Tensor  # (B, 778, 3) from the rough hand to the refined one
    votes: Tensor  # (B, 1000, 7)
    rotation: Tensor  # (B, 3, 3)
    translation: Tensor  # (B, 3) metres from the wrist


def neighbour_tables(meshes: Sequence[Ints], count: int) -> Tensor:
    """One `neighbour_table` (len(meshes), count, K) for the faces of each mesh."""
    faces = [torch.tensor(mesh).long() for mesh in meshes]
    width = max(neighbour_table(mesh, count).shape[1] for mesh in faces)
    return torch.stack([neighbour_table(mesh, count, width) for mesh in faces])


class PaperNetwork(nn.Module):
    """The meshes' edges are given as `neighbour_tables`: one of the hand, and one for each object."""

    hand_neighbours: Tensor
    object_neighbours: Tensor
    mean: Tensor
    deviation: Tensor

    def __init__(self, config: PaperConfig, hand_neighbours: Tensor, object_neighbours: Tensor) -> None:
        super().__init__()
        self.config, width = config, config.width
        self.hand_encoder, self.object_encoder = ResNet50(width, config.imagenet), ResNet50(width, config.imagenet)
        self.joint_head, self.hand_head, self.object_head = (PointHead(width, points) for points in (21, 778, 1000))
        self.mask_head = MaskHead(width)
        self.shared = nn.Linear(32 * width, 8 * width)
        inputs = 3 + 3 + 14 * width
        refiner = RefinerConfig(64, 64, 3, 0.0, False, config.residual_blocks, first_hidden=4 * width, last_hidden=32)
        self.refiner = Refiner(inputs, inputs, refiner)
        for branch in (self.refiner.hand, self.refiner.object):
            branch.last.second.weight.data *= 0.1
        self.register_buffer("hand_neighbours", hand_neighbours)
        self.register_buffer("object_neighbours", object_neighbours)
        self.register_buffer("mean", torch.tensor([0.485, 0.456, 0.406])[:, None, None], persistent=False)
        self.register_buffer("deviation", torch.tensor([0.229, 0.224, 0.225])[:, None, None], persistent=False)

    def encode(self, rgb: Tensor) -> tuple[Tensor, ResNetFeatures, ResNetFeatures]:
        """From crops (B, 3, 256, 256) between 0 and 1: the image as the encoders read it, and each one's features."""
        image = (rgb - self.mean) / self.deviation if self.config.imagenet else torch.cat(rgb.split(1, 1)[::-1], 1)
        return image, self.hand_encoder(image), self.object_encoder(image)

    def decode(self, image: Tensor, hand: ResNetFeatures, held: ResNetFeatures, number: Tensor) -> PaperOutputs:
        """`number` (B,) names each crop's object."""
        (rough_hand, spread), (rough_object, _) = self.hand_head(hand.layer4), self.object_head(held.layer4)
        shared = self.shared((hand.layer4 + held.layer4).mean((2, 3))).float()

        def nodes(lixels: Tensor, encoded: ResNetFeatures, neighbours: Tensor) -> Nodes:
            places = lixels[..., :2] / (LIXELS / 2) - 1
            sampled = [sample_at(layer.float(), places) for layer in (image, *encoded[:3])]
            return Nodes(torch.cat([lixels, *sampled], 2), lixels, neighbours, shared)

        offsets, votes = self.refiner(
            nodes(rough_hand, hand, self.hand_neighbours), nodes(rough_object, held, self.object_neighbours[number])
        )
        quaternion, translation = votes.float().mean(1).split([4, 3], 1)
        pose = from_quaternion(quaternion), translation * self.config.translation_unit
        return PaperOutputs(rough_hand, spread, rough_object, offsets.float(), votes, *pose)

    def serve(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        """The bundle's graph: RGB uint8 `image` (B, 256, 256, 3) and `number` (B,) in, some `PaperOutputs` out."""
        outputs = self.decode(*self.encode(inputs["image"].permute(0, 3, 1, 2).float() / 255), inputs["number"])
        return {name: getattr(outputs, name) for name in ("rough_hand", "spread", "offsets", "rotation", "translation")}


def is_paper_state(state: dict[str, Tensor]) -> bool:
    """Whether the tensors of a weights file are this network's, and not the compact one's."""
    return "network.hand_encoder.conv1.weight" in state


def load_paper_network(weights: Path) -> PaperNetwork:
    """The network of a bundle's or a run's weights file, in the configuration that its layers show."""
    state = {name.removeprefix("network."): value for name, value in load_file(weights).items()}
    config = PAPER if "hand_encoder.bn1.weight" in state else RELEASED
    config = replace(config, width=len(state["hand_encoder.conv1.weight"]))
    network = PaperNetwork(config, state["hand_neighbours"], state["object_neighbours"])
    network.load_state_dict(state)
    return network.eval()


def load_graphs(bundle: Bundle) -> tuple[list[nn.Module], dict[str, Callable[[dict[str, Tensor]], dict[str, Tensor]]]]:
    """The bundle's network, and the function that stands for its one graph."""
    network = load_paper_network(bundle.folder / WEIGHTS_FILE)
    return [network], {"paper": network.serve}
