"""A second opinion on a hand's joints: a small transformer on the verifier's frozen features.

The hand stage was tuned on renders, and lost some of what its encoder knew of real hands. This head reads that
encoder as it was published. The two make different mistakes, so their mean is better than either.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import dropout2d, pad, pixel_unshuffle

from handhold.modeling.compact.config import VERIFIER_SIZE
from handhold.modeling.layers.decoder import dense
from handhold.modeling.layers.mobile import MobileEncoder
from handhold.modeling.layers.refiner import sample_at
from handhold.modeling.layers.transformer import transformer


class Joints(NamedTuple):
    """A picture suits a left and a right hand with opposite depths, so there is an answer for each, the left first."""

    points: Tensor  # (B, 2, 21, 3) in crop coordinates: see `crops.View.to_crop`
    point_errors: Tensor  # (B, 2, 21, 2) logs of their expected errors, across the view and along it
    points_right: Tensor  # (B,) logit that the right hand's answer is the true one


class JointHead(nn.Module):
    """Its tokens are one for the whole hand, one for each joint, and one for each of the encoder's coarse cells."""

    WIDTH, BLOCKS, DROPOUT = 128, 4, 0.1

    def __init__(self) -> None:
        super().__init__()
        (*_, middle, coarse), pooled, width = MobileEncoder.WIDTHS, MobileEncoder.POOLED, self.WIDTH
        self.middle_norm, self.coarse_norm = nn.BatchNorm2d(middle, affine=False), nn.BatchNorm2d(coarse, affine=False)
        self.cells = nn.Linear(4 * middle + coarse, width)
        self.pooled = nn.Sequential(
            nn.BatchNorm1d(pooled, affine=False), nn.Dropout(self.DROPOUT), dense(pooled, 192), nn.Linear(192, width)
        )
        self.whole, self.at_landmarks = nn.Linear(21 * 2, width), nn.Linear(middle + 2, width)
        self.identity = nn.Parameter(0.5 * torch.randn(1 + 21 + (VERIFIER_SIZE // 32) ** 2, width))
        self.blocks = transformer(width, self.BLOCKS)
        self.joints, self.side = nn.Linear(width, 2 * 5), nn.Linear(width, 1)
        self.joints.weight.data *= 0.2

    def forward(self, middle: Tensor, coarse: Tensor, pooled: Tensor, landmarks: Tensor) -> Joints:
        """The encoder's features, and the landmark network's own joints (B, 21, 2), which this corrects and lifts."""
        middle = self.middle_norm(middle)
        cells = torch.cat([pixel_unshuffle(middle, 2), self.coarse_norm(coarse)], 1)
        cells = self.cells(dropout2d(cells, self.DROPOUT, self.training).flatten(2).mT)
        whole = (self.pooled(pooled) + self.whole(3 * landmarks.flatten(1)))[:, None]
        queries = self.at_landmarks(torch.cat([sample_at(middle.float(), landmarks), 6 * landmarks], 2)) + 0.5 * whole
        tokens = self.blocks(torch.cat([whole, queries, cells], 1).float() + self.identity)
        changes, errors = self.joints(tokens[:, 1:22]).float().unflatten(2, (2, 5)).transpose(1, 2).split([3, 2], 3)
        right = self.side(tokens[:, 0])[:, 0].float()
        return Joints(pad(landmarks, (0, 1))[:, None] + 0.3 * changes, errors - 2.5, right)
