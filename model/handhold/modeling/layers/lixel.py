"""Lixel heads: for each point and axis, a distribution over bins whose mean is the coordinate."""

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from handhold.modeling.layers.mobile import ConvNorm


def soft_argmax(logits: Tensor, places: Tensor) -> Tensor:
    """The mean (B, points) of the bins' `places` (bins,) under `logits` (B, bins, points)."""
    return (logits.float().softmax(1) * places[:, None]).sum(1)


class LixelHead(nn.Module):
    """x and y from a square feature map averaged over the other axis; z from a vector.

    Coordinates run from −1 to 1 across the crop. The bins reach past its edge, so a point may lie outside it.
    """

    OVERHANG, DEPTH_BINS, DEPTH_REACH, DEPTH_WIDTH = 3, 32, 1.7, 48
    plane_places: Tensor
    depth_places: Tensor

    def __init__(self, points: int, channels: int, cells: int, vector: int, width: int = 128) -> None:
        super().__init__()
        bins = cells + 2 * self.OVERHANG
        self.spread = ConvNorm(channels, 2 * width)
        self.plane = nn.ModuleList(
            nn.Sequential(nn.BatchNorm1d(width), nn.Conv1d(width, width, 3, padding=1)) for _ in "xy"
        )
        self.position = nn.Parameter(torch.zeros(2, width, bins))
        self.depth = nn.Linear(vector, self.DEPTH_BINS * self.DEPTH_WIDTH)
        self.outputs = nn.ModuleList(nn.Linear(inputs, points) for inputs in (width, width, self.DEPTH_WIDTH))
        self.register_buffer("plane_places", (torch.arange(bins) - (bins - 1) / 2) * 2 / cells, persistent=False)
        self.register_buffer(
            "depth_places", torch.linspace(-1, 1, self.DEPTH_BINS) * self.DEPTH_REACH, persistent=False
        )

    def places(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.plane_places, self.plane_places, self.depth_places

    def forward(self, features: Tensor, vector: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Coordinates (B, points, 3), and each axis's logits (B, bins, points)."""
        across, down = self.spread(features).chunk(2, 1)
        lines = [
            nn.functional.silu(layer(pad(line, (self.OVERHANG, self.OVERHANG))) + position).mT
            for layer, line, position in zip(self.plane, (across.mean(2), down.mean(3)), self.position, strict=True)
        ]
        lines.append(self.depth(vector).unflatten(1, (self.DEPTH_BINS, self.DEPTH_WIDTH)))
        logits = [output(line) for output, line in zip(self.outputs, lines, strict=True)]
        return torch.stack([soft_argmax(*axis) for axis in zip(logits, self.places(), strict=True)], 2), logits
