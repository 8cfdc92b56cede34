"""The heads on the paper's encoders: lixels for a set of points, and the object's mask."""

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate

from handhold.modeling.layers.lixel import soft_argmax
from handhold.modeling.layers.resnet import ResNetFeatures
from handhold.modeling.paper.config import LIXELS


class PointHead(nn.Module):
    """x and y from a 64×64 map averaged over the other axis; z from the encoder's 8×8 cells, taken as 64 bins."""

    bins: Tensor

    def __init__(self, width: int, points: int) -> None:
        super().__init__()
        inputs, inner = 32 * width, 4 * width
        self.deconv = nn.Sequential()
        for channels in (inputs, inner, inner):
            self.deconv.extend(
                [nn.ConvTranspose2d(channels, inner, 4, 2, 1, bias=False), nn.BatchNorm2d(inner), nn.ReLU()]
            )
        self.x, self.y = nn.Conv1d(inner, points, 1), nn.Conv1d(inner, points, 1)
        self.z = nn.Sequential(
            nn.Conv1d(inputs, inner, 1), nn.BatchNorm1d(inner), nn.ReLU(), nn.Conv1d(inner, points, 1)
        )
        self.register_buffer("bins", torch.arange(LIXELS).float(), persistent=False)

    def forward(self, encoded: Tensor) -> tuple[Tensor, Tensor]:
        """Lixel coordinates (B, points, 3), and the standard deviations of their distributions."""
        plane = self.deconv(encoded)
        logits = [self.x(plane.mean(2)).mT, self.y(plane.mean(3)).mT, self.z(encoded.flatten(2)).mT]
        mean = torch.stack([soft_argmax(axis, self.bins) for axis in logits], 2)
        with torch.no_grad():
            square = torch.stack([soft_argmax(axis, self.bins.square()) for axis in logits], 2)
            return mean, (square - mean.square()).clamp(min=0.1).sqrt()


def _doubled(features: Tensor) -> Tensor:
    doubled: Tensor = interpolate(features, scale_factor=2, mode="bilinear", align_corners=True)
    return doubled


class MaskHead(nn.Module):
    """A U-Net's rising half. Gives logits (B, 2, 256, 256): background, then object."""

    def __init__(self, width: int) -> None:
        super().__init__()
        outputs = [16 * width, 8 * width, 4 * width, width]
        self.narrow = nn.ModuleList(nn.Conv2d(a, b, 1) for a, b in zip([32 * width, *outputs], outputs, strict=False))
        self.fuse = nn.ModuleList(nn.Conv2d(channels, channels, 3, padding=1) for channels in outputs)
        self.norms = nn.ModuleList(nn.BatchNorm2d(channels) for channels in outputs[:-1])
        self.last = nn.Sequential(nn.Conv2d(width, width // 4, 3, padding=1), nn.Conv2d(width // 4, 2, 1))

    def forward(self, encoded: ResNetFeatures) -> Tensor:
        features = encoded.layer4
        for stage, skip in enumerate([encoded.layer3, encoded.layer2, encoded.layer1, encoded.stem]):
            # A 1×1 convolution commutes with the doubling, and costs a quarter before it.
            features = self.fuse[stage](_doubled(self.narrow[stage](features)) + skip)
            if stage < len(self.norms):
                features = self.norms[stage](features).relu()
        logits: Tensor = self.last(_doubled(features))
        return logits
