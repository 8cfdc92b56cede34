"""The stages for a thing without a name: is anything held, which solid is it, and the refinement of its surface.

Both work on one wide crop that shows a right hand with its fingers pointing down. "Crop coordinates" run from −1 to 1
across it; z has the same unit, and counts from the mean depth of the hand's joints.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import avg_pool2d, interpolate, normalize, pixel_shuffle

from handhold.geometry.star_shapes import VERTICES, sphere
from handhold.modeling.compact.config import SHAPE_SIZE
from handhold.modeling.compact.grasp_stage import NEIGHBOURS, UNIT
from handhold.modeling.layers.decoder import Decoder, dense
from handhold.modeling.layers.graph import neighbour_table
from handhold.modeling.layers.mobile import ConvNorm, MobileEncoder
from handhold.modeling.layers.refiner import Nodes, Refiner, RefinerConfig, sample_at

JOINT_SPREAD = 0.1  # the width of a joint's bump in the input maps, in crop coordinates
MOST_LOG_SWELL = 0.3  # by which refinement may change a radius: the outline is the shape stage's to decide
SURFACE_REFINER = RefinerConfig(
    width=48, attention_channels=32, attention_kernel=1, nearness=8.0, averaged=True, residual_blocks=1
)


class RoughShape(NamedTuple):
    held: Tensor  # (B,) logit that the hand holds anything
    # (B, 3, 48, 48): a logit of the thing's outline, hidden parts too; the z of its middle; the log of its thickness.
    # The outline is learnt from holding hands only, so there is one even for an empty hand.
    maps: Tensor
    features: Tensor  # (B, C, 24, 24)
    summary: Tensor  # (B, S)


class ShapeStage(nn.Module):
    """Its trunk starts from ImageNet's, which has seen real things, and lacks the last two blocks to save 1.2 MB."""

    WIDTH, SUMMARY, POSE = 48, 128, 96
    mean: Tensor
    deviation: Tensor
    cell_line: Tensor

    def __init__(self) -> None:
        super().__init__()
        encoder, (_, fine, middle, coarse) = MobileEncoder(32, 96), MobileEncoder.WIDTHS
        self.register_buffer("mean", encoder.mean)
        self.register_buffer("deviation", encoder.deviation)
        *early, last = encoder.stages
        self.stages = nn.ModuleList([*early, nn.Sequential(*list(last.children())[:2])])
        self.pose = dense(21 * 3, self.POSE)
        self.joint_cells, self.joint_middle = (nn.Conv2d(2 * 21, width, 1, bias=False) for width in (fine, middle))
        self.joint_middle.weight.data.zero_()
        self.place = nn.Parameter(torch.zeros(coarse, SHAPE_SIZE // 32, SHAPE_SIZE // 32))
        self.top = ConvNorm(coarse, coarse)
        self.summary = dense(2 * coarse + self.POSE, self.SUMMARY)
        self.decoder = Decoder(self.WIDTH, self.SUMMARY)
        self.maps = nn.Sequential(ConvNorm(self.WIDTH, 64), nn.Conv2d(64, 4 + 2, 1))
        self.held = nn.Sequential(nn.Dropout(0.2), nn.Linear(self.SUMMARY + self.WIDTH, 1))
        cells = SHAPE_SIZE // 8
        self.register_buffer("cell_line", (torch.arange(cells) + 0.5) * 2 / cells - 1, persistent=False)

    def _joint_maps(self, joints: Tensor) -> Tensor:
        """A bump at each joint, and the same times its depth: (B, 42, 24, 24)."""
        across, down = (-((joints[..., :2, None] - self.cell_line) / JOINT_SPREAD).square()).exp().unbind(2)
        bumps = down[..., None] * across[:, :, None]
        maps = torch.cat([bumps, 4 * bumps * joints[..., 2, None, None]], 1)
        return maps.contiguous(memory_format=torch.channels_last)

    def forward(self, crop: Tensor, joints: Tensor) -> RoughShape:
        """RGB (B, 3, 192, 192) from 0 to 1, and the hand's joints (B, 21, 3) in crop coordinates."""
        fine = self.stages[1](self.stages[0]((crop - self.mean) / self.deviation))
        middle = self.stages[2](fine)
        coarse = self.stages[3](middle) + self.place
        top, bumps = self.top(coarse), self._joint_maps(joints)
        at_fingers = top[:, :, 2:5, 2:4].mean((2, 3))
        summary = self.summary(torch.cat([top.mean((2, 3)), at_fingers, self.pose(4 * joints.flatten(1))], 1))
        with_joints = [fine + 3 * self.joint_cells(bumps), middle + 6 * self.joint_middle(avg_pool2d(bumps, 2))]
        features = self.decoder([fine, *with_joints, coarse], summary)
        outline, depth, thickness = self.maps(features).float().split([4, 1, 1], 1)
        inside = outline.mean(1, keepdim=True).detach().sigmoid()
        of_thing = (features * inside).sum((2, 3)) / (inside.sum((2, 3)) + 1)
        held = self.held(torch.cat([summary, of_thing], 1))[:, 0].float()
        solid = interpolate(torch.cat([0.2 * depth, 0.5 * thickness - 1.5], 1), scale_factor=2, mode="bilinear")
        return RoughShape(held, torch.cat([pixel_shuffle(outline, 2) - 2, solid], 1), features, summary)


class Grip(NamedTuple):
    """A hand and the surface that it holds, in metres in the frame of the shape stage's crop."""

    hand: Tensor  # (B, 778, 3)
    surface: Tensor  # (B, 1000, 3)
    centre: Tensor  # (B, 3) about which the surface is star-shaped
    tan: Tensor  # (B,) of the crop
    features: Tensor  # of `RoughShape`
    summary: Tensor


class SurfaceStage(nn.Module):
    """The paper's refinement, with the estimated surface in place of a template.

    A template's vertices vote on its pose. These vote on its position, and each also changes its own radius.
    """

    PIXELS = 24
    hand_neighbours: Tensor
    surface_neighbours: Tensor

    def __init__(self) -> None:
        super().__init__()
        width = SURFACE_REFINER.width
        self.pixels = nn.Conv2d(ShapeStage.WIDTH, self.PIXELS, 1)
        self.shared = nn.Sequential(nn.Linear(ShapeStage.SUMMARY + 12, 96), nn.SiLU(), nn.Linear(96, 2 * width))
        self.hand_identity = nn.Parameter(0.3 * torch.randn(778, width))
        self.hand_input, self.surface_input = nn.Linear(self.PIXELS + 6, width), nn.Linear(self.PIXELS + 9, width)
        self.refiner = Refiner(width, width, SURFACE_REFINER, object_outputs=4)
        for branch in (self.refiner.hand, self.refiner.object):
            branch.last.second.weight.data *= 0.1
        self.register_buffer("hand_neighbours", torch.zeros(1, 778, NEIGHBOURS, dtype=torch.int16))
        table = neighbour_table(torch.tensor(sphere().faces).long(), VERTICES)
        self.register_buffer("surface_neighbours", table[None].to(torch.int16))

    def forward(self, grip: Grip) -> tuple[Tensor, Tensor]:
        """The hand's vertices (B, 778, 3) and the surface's (B, 1000, 3), in the same frame."""
        origin, centre = grip.hand.mean(1, keepdim=True), grip.centre[:, None]
        hand_places, surface_places = (grip.hand - origin) / UNIT, (grip.surface - origin) / UNIT
        radii, offset = (grip.surface - centre) / UNIT, (centre - origin) / UNIT
        spread = (radii[..., None] * radii[:, :, None]).mean(1).flatten(1)
        shared = self.shared(torch.cat([grip.summary, 2 * offset[:, 0], 4 * spread], 1))
        for_hand, for_surface = shared[:, None].chunk(2, 2)
        pixels = self.pixels(grip.features).float()

        def seen(points: Tensor) -> Tensor:
            return sample_at(pixels, points[..., :2] / (points[..., 2:] * grip.tan[:, None, None]))

        hand = self.hand_input(torch.cat([seen(grip.hand), 2 * hand_places, 2 * (hand_places - offset)], 2))
        surface_inputs = [seen(grip.surface), 2 * surface_places, 2 * radii, normalize(radii, dim=2)]
        surface = self.surface_input(torch.cat(surface_inputs, 2))
        offsets, votes = self.refiner(
            Nodes(hand + for_hand + self.hand_identity, hand_places, self.hand_neighbours.long()),
            Nodes(surface + for_surface, surface_places, self.surface_neighbours.long()),
        )
        swell, shift = votes.float().split([1, 3], 2)
        swollen = centre + (grip.surface - centre) * (MOST_LOG_SWELL * swell.tanh()).exp()
        return grip.hand + 0.01 * offsets.float(), swollen + 0.02 * shift.mean(1, keepdim=True)
