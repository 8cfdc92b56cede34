"""The hand's encoder, which began as MediaPipe's, and its head."""

import torch
from torch import Tensor, nn

from handhold.modeling.compact.config import HAND_SIZE
from handhold.modeling.layers.decoder import Decoder, dense
from handhold.modeling.layers.hand_head import WHOLE_OUTPUTS, HandHead, HandLixels, JointTransformer, RoughHand
from handhold.modeling.layers.lixel import LixelHead
from handhold.modeling.layers.mobile import MobileEncoder


class HandStage(HandHead):
    WIDTH, SUMMARY = 64, 384

    def __init__(self, corrected: bool = True) -> None:
        super().__init__()
        self.encoder = MobileEncoder(24, 64)
        self.summary = nn.Sequential(dense(MobileEncoder.POOLED + 1, self.SUMMARY), dense(self.SUMMARY, self.SUMMARY))
        self.decoder = Decoder(self.WIDTH, self.SUMMARY)
        self.lixels = LixelHead(21 + 778, self.WIDTH, HAND_SIZE // 8, self.SUMMARY)
        self.whole = nn.Linear(self.SUMMARY, WHOLE_OUTPUTS + 21)
        cells = (HAND_SIZE // 32) ** 2, MobileEncoder.WIDTHS[-1]
        self.corrector = JointTransformer(self.WIDTH, self.SUMMARY, *cells, width=128, blocks=3) if corrected else None

    def forward(self, crop: Tensor, tan: Tensor) -> tuple[RoughHand, HandLixels]:
        """RGB (B, 3, 224, 224) from 0 to 1, which spans ±`tan` (B,) at unit depth."""
        features, pooled = self.encoder(crop)
        summary = self.summary(torch.cat([pooled, 5 * tan[:, None]], 1))
        return self.read(self.decoder(features, summary), summary, features[-1].flatten(2).mT, tan)
