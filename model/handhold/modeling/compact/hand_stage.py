"""The hand's encoder and lixel head, on a crop that shows a right hand with its fingers pointing down."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from handhold.modeling.compact.config import HAND_SIZE
from handhold.modeling.layers.decoder import Decoder, dense
from handhold.modeling.layers.lixel import LixelHead
from handhold.modeling.layers.mobile import MobileEncoder

TYPICAL_HALF_SIDE = 0.11  # metres that half a crop spans at the hand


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
    features: Tensor  # (B, C, 28, 28)
    summary: Tensor  # (B, S)


class HandLixels(NamedTuple):
    """What training supervises. Points are the joints, then the vertices."""

    points: Tensor  # (B, 799, 3) in half crop sides; z counts from the joints' mean depth
    logits: list[Tensor]
    log_half_side: Tensor  # (B,) metres


def unproject(points: Tensor, log_half_side: Tensor, tan: Tensor) -> Tensor:
    """Lixel coordinates (B, N, 3) to metres, in a crop that spans ±`tan` (B,) at unit depth."""
    tan = tan[:, None, None]
    depth = log_half_side.exp()[:, None, None] * (1 / tan + points[..., 2:]).clamp(min=0.2)
    return torch.cat([points[..., :2] * tan * depth, depth], 2)


class HandStage(nn.Module):
    WIDTH, SUMMARY = 64, 384

    def __init__(self) -> None:
        super().__init__()
        self.encoder = MobileEncoder(24, 64)
        self.summary = nn.Sequential(dense(MobileEncoder.POOLED + 1, self.SUMMARY), dense(self.SUMMARY, self.SUMMARY))
        self.decoder = Decoder(self.WIDTH, self.SUMMARY)
        self.lixels = LixelHead(21 + 778, self.WIDTH, HAND_SIZE // 8, self.SUMMARY)
        self.whole = nn.Linear(self.SUMMARY, 6 + 21)

    def forward(self, crop: Tensor, tan: Tensor) -> tuple[RoughHand, HandLixels]:
        features, pooled = self.encoder(crop)
        summary = self.summary(torch.cat([pooled, 5 * tan[:, None]], 1))
        decoded = self.decoder(features, summary)
        points, logits = self.lixels(decoded, summary)
        whole = self.whole(summary).float()
        present, right, size, depth_error, reach, reach_error = whole[:, :6].unbind(1)
        log_half_side = 0.2 * size + torch.full_like(size, TYPICAL_HALF_SIDE).log()
        metric = unproject(points, log_half_side, tan)
        errors = (whole[:, 6:] - 4, depth_error - 2.5, 0.5 * reach, reach_error - 1)
        rough = RoughHand(present, right, metric[:, :21], metric[:, 21:], *errors, decoded, summary)
        return rough, HandLixels(points, logits, log_half_side)
