"""From the features of a crop to a hand. The crop shows a right hand with its fingers pointing down.

Lixels place every joint and vertex, but take all depths from one vector. So a transformer with a token for each joint
then corrects them, from the features where that joint lies.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from handhold.modeling.layers.lixel import LixelHead
from handhold.modeling.layers.refiner import sample_at
from handhold.modeling.layers.transformer import transformer

TYPICAL_HALF_SIDE = 0.11  # metres that half a crop spans at the hand
WHOLE_OUTPUTS = 6  # those of `RoughHand` that are one number for a hand


class RoughHand(NamedTuple):
    """Metres, in the frame of the crop's camera. Each `*_error` is the log of an expected absolute error."""

    present: Tensor  # (B,) logit
    right: Tensor  # (B,) logit
    joints: Tensor  # (B, 21, 3)
    vertices: Tensor  # (B, 778, 3)
    joint_error: Tensor  # (B, 21), from the wrist, in metres
    depth_error: Tensor  # (B,), of the log depth
    reach: Tensor  # (B,) log of the handled object's range over the hand's, divided by the crop's tan
    reach_error: Tensor  # (B,)
    features: Tensor  # (B, C, H, W)
    summary: Tensor  # (B, S)


class HandLixels(NamedTuple):
    """What training supervises. Points are the joints, then the vertices."""

    points: Tensor  # (B, 799, 3) in half crop sides; z counts from the joints' mean depth
    uncorrected: Tensor  # the same, from the lixels alone
    logits: list[Tensor]
    log_half_side: Tensor  # (B,) metres


def unproject(points: Tensor, log_half_side: Tensor, tan: Tensor) -> Tensor:
    """Lixel coordinates (B, N, 3) to metres, in a crop that spans ±`tan` (B,) at unit depth."""
    tan = tan[:, None, None]
    depth = log_half_side.exp()[:, None, None] * (1 / tan + points[..., 2:]).clamp(min=0.2)
    return torch.cat([points[..., :2] * tan * depth, depth], 2)


class JointTransformer(nn.Module):
    """It has a token for the whole hand, one for each joint, and `cells` coarse ones. Untrained, it does nothing."""

    FLESH = 4  # values of each joint's token, from which the vertices' own corrections are mixed
    spread: Tensor  # `HandModel.joint_spread`

    def __init__(self, channels: int, summary: int, cells: int, cell_channels: int, width: int, blocks: int) -> None:
        super().__init__()
        self.cells, self.whole = nn.Linear(cell_channels, width), nn.Linear(summary + 21 * 3, width)
        self.at_joints = nn.Linear(channels + 3, width)
        self.identity = nn.Parameter(0.5 * torch.randn(1 + 21 + cells, width))
        self.blocks = transformer(width, blocks)
        self.for_flesh, self.flesh = nn.Linear(width, self.FLESH), nn.Linear(21 * self.FLESH, 778 * 3, bias=False)
        self.for_whole, self.for_joints = nn.Linear(width, WHOLE_OUTPUTS), nn.Linear(width, 3 + 1)
        for layer in (self.flesh, self.for_whole, self.for_joints):
            for weights in layer.parameters():
                weights.data.zero_()
        self.register_buffer("spread", torch.zeros(778, 21))

    def forward(self, features: Tensor, summary: Tensor, cells: Tensor, joints: Tensor) -> tuple[Tensor, Tensor]:
        """Corrections of the points (B, 799, 3), and of the whole hand's outputs and then the joints' errors."""
        whole = self.whole(torch.cat([summary, 3 * joints.flatten(1)], 1))[:, None]
        queries = self.at_joints(torch.cat([sample_at(features.float(), joints[..., :2]), 6 * joints], 2)) + whole / 2
        tokens = self.blocks(torch.cat([whole, queries, self.cells(cells)], 1).float() + self.identity)
        of_whole, of_joints = tokens[:, 0], tokens[:, 1:22]
        moves, errors = self.for_joints(of_joints).float().split([3, 1], 2)
        flesh = self.flesh(self.for_flesh(of_joints).flatten(1)).float().unflatten(1, (778, 3))
        points = 0.1 * torch.cat([moves, self.spread @ moves + 0.1 * flesh], 1)
        return points, torch.cat([self.for_whole(of_whole).float(), errors[..., 0]], 1)


class HandHead(nn.Module):
    """What the hand networks of both models end with. Weights may lack the `corrector`."""

    lixels: LixelHead
    whole: nn.Linear  # from the summary to `WHOLE_OUTPUTS` + 21
    corrector: JointTransformer | None

    def read(self, features: Tensor, summary: Tensor, cells: Tensor, tan: Tensor) -> tuple[RoughHand, HandLixels]:
        """`features` (B, C, H, W) are fine, and `cells` (B, N, D) coarse."""
        uncorrected, logits = self.lixels(features, summary)
        points, whole = uncorrected, self.whole(summary).float()
        if self.corrector is not None:
            moves, changes = self.corrector(features, summary, cells, points[:, :21].detach())
            points, whole = points + moves, whole + changes
        present, right, size, depth_error, reach, reach_error = whole[:, :WHOLE_OUTPUTS].unbind(1)
        log_half_side = 0.2 * size + torch.full_like(size, TYPICAL_HALF_SIDE).log()
        metric = unproject(points, log_half_side, tan)
        errors = (whole[:, WHOLE_OUTPUTS:] - 4, depth_error - 2.5, 0.5 * reach, reach_error - 1)
        rough = RoughHand(present, right, metric[:, :21], metric[:, 21:], *errors, features, summary)
        return rough, HandLixels(points, uncorrected, logits, log_half_side)
