"""The refinement stage: four graph blocks on each mesh, with mutual attention after the first."""

from dataclasses import dataclass

from torch import Tensor, nn
from torch.nn.functional import grid_sample

from handhold.modeling.layers.attention import CrossAttention
from handhold.modeling.layers.graph import GraphBlock, GraphConv


@dataclass(frozen=True)
class RefinerConfig:
    width: int
    attention_channels: int  # 0 leaves the attention out
    attention_kernel: int
    nearness: float
    averaged: bool
    residual_blocks: int = 2
    first_hidden: int | None = None  # channels inside the first and the last graph convolution; `width` if None
    last_hidden: int | None = None


@dataclass(frozen=True)
class Nodes:
    features: Tensor  # (B, N, C)
    places: Tensor  # (B, N, 3), in one frame for both meshes
    neighbours: Tensor  # (B or 1, N, K)
    common: Tensor | None = None  # (B, S) more features, the same for every node


def sample_at(features: Tensor, places: Tensor) -> Tensor:
    """Features (B, N, C) of a map (B, C, H, W) at `places` (B, N, 2) from −1 to 1; zero outside it."""
    return grid_sample(features, places[:, None], align_corners=False)[:, :, 0].mT


class _Branch(nn.Module):
    def __init__(self, inputs: int, outputs: int, config: RefinerConfig) -> None:
        super().__init__()
        width = config.width
        self.first = GraphBlock(inputs, width, 1, config.averaged, config.first_hidden)
        self.attention = None
        if config.attention_channels:
            self.attention = CrossAttention(width, config.attention_channels, config.attention_kernel, config.nearness)
        self.middle = nn.ModuleList(GraphBlock(width, width, 2, config.averaged) for _ in range(config.residual_blocks))
        self.last = GraphConv(width, config.last_hidden or width, outputs, config.averaged)

    def forward(self, own: Nodes, other: Nodes) -> Tensor:
        features = own.features
        if self.attention is not None:
            features = self.attention(features, other.features, own.places, other.places)
        for block in self.middle:
            features = block(features, own.neighbours)
        outputs: Tensor = self.last(features.flatten(0, 1), own.neighbours)
        return outputs.view(*features.shape[:2], -1)


class Refiner(nn.Module):
    """Gives each hand vertex an offset (B, 778, 3) and each object vertex a vote (B, 1000, 7) on the pose."""

    def __init__(self, hand_inputs: int, object_inputs: int, config: RefinerConfig, object_outputs: int = 7) -> None:
        super().__init__()
        self.hand = _Branch(hand_inputs, 3, config)
        self.object = _Branch(object_inputs, object_outputs, config)

    def embed(self, hand: Nodes, held: Nodes) -> tuple[Nodes, Nodes]:
        """Both meshes after their first graph block, as the attention sees them."""
        return (
            Nodes(self.hand.first(hand.features, hand.neighbours, hand.common), hand.places, hand.neighbours),
            Nodes(self.object.first(held.features, held.neighbours, held.common), held.places, held.neighbours),
        )

    def forward(self, hand: Nodes, held: Nodes) -> tuple[Tensor, Tensor]:
        hand, held = self.embed(hand, held)
        return self.hand(hand, held), self.object(held, hand)
