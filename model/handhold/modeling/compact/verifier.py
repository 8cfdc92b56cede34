"""The verifier: is there a hand in this crop, which one, and where? A head on MediaPipe's frozen landmark network.

That network knows real hands in plain view. The head adds grasps, and what is not a hand.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from handhold.modeling.compact.config import VERIFIER_SIZE
from handhold.modeling.compact.joint_head import JointHead, Joints
from handhold.modeling.layers.decoder import dense
from handhold.modeling.layers.mobile import ConvNorm, MobileEncoder

OUTPUTS = 2 + 21 * 2


class Verdict(NamedTuple):
    present: Tensor  # (B,) logit
    right: Tensor  # (B,) logit
    joints: Tensor  # (B, 21, 2) from −1 to 1 across the crop
    landmark_present: Tensor  # (B,) the landmark network's own logit


class VerifierHead(nn.Module):
    """`landmarks` is the landmark network's own last layer. It stays as it is, and the rest corrects it."""

    WIDTH, VECTOR, LAYOUT = 96, 256, 12
    DROPOUT = 0.15

    def __init__(self) -> None:
        super().__init__()
        (*_, middle, coarse), pooled, width = MobileEncoder.WIDTHS, MobileEncoder.POOLED, self.WIDTH
        self.landmarks = nn.Linear(pooled, OUTPUTS)
        self.middle = nn.Sequential(nn.BatchNorm2d(middle), ConvNorm(middle, 64), ConvNorm(64, width, 3, 2))
        self.coarse = nn.Sequential(nn.BatchNorm2d(coarse), ConvNorm(coarse, width))
        self.mix = nn.Sequential(nn.Dropout2d(self.DROPOUT), ConvNorm(2 * width, width), ConvNorm(width, 128, 3))
        self.layout = ConvNorm(128, self.LAYOUT)
        self.pooled = nn.Sequential(nn.BatchNorm1d(pooled), nn.Dropout(self.DROPOUT), dense(pooled, self.VECTOR))
        joined = self.VECTOR + 128 + self.LAYOUT * (VERIFIER_SIZE // 32) ** 2
        self.join = nn.Sequential(nn.Dropout(self.DROPOUT), dense(joined, self.VECTOR))
        self.correct = nn.Linear(self.VECTOR, OUTPUTS)

    def forward(self, middle: Tensor, coarse: Tensor, pooled: Tensor) -> Verdict:
        grid = self.mix(torch.cat([self.middle(middle), self.coarse(coarse)], 1))
        vector = self.join(torch.cat([self.pooled(pooled), grid.mean((2, 3)), self.layout(grid).flatten(1)], 1))
        own, change = self.landmarks(pooled).float(), self.correct(vector).float()
        present, right = (change[:, :2] + 0.5 * own[:, :2]).unbind(1)
        return Verdict(present, right, (own[:, 2:] + 0.2 * change[:, 2:]).unflatten(1, (21, 2)), own[:, 0])


class HandVerifier(nn.Module):
    """RGB (B, 3, 224, 224) from 0 to 1, in which a hand would point down."""

    def __init__(self) -> None:
        super().__init__()
        self.encoder = MobileEncoder(24, 64)
        self.head, self.joint_head = VerifierHead(), JointHead()

    def forward(self, crop: Tensor) -> tuple[Verdict, Joints]:
        (*_, middle, coarse), pooled = self.encoder(crop)
        landmarks = self.head.landmarks(pooled)[:, 2:].unflatten(1, (21, 2))
        return self.head(middle, coarse, pooled), self.joint_head(middle, coarse, pooled, landmarks)

    @torch.no_grad()
    def landmarks(self, crop: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """MediaPipe's own answer: joints (B, 21, 2) from −1 to 1, and the chances (B,) of a hand and of a right one."""
        own = self.head.landmarks(self.encoder(crop.to(self.encoder.mean))[1].float())
        return own[:, 2:].unflatten(1, (21, 2)), own[:, 0].sigmoid(), own[:, 1].sigmoid()
