"""The hand detector: the trunk of MediaPipe's palm detector, with a head that also finds hands whose palm is hidden."""

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate, max_pool2d, pad

from handhold.modeling.compact.config import HAND_MAP_CHANNELS

_FAR_SIDE = (1, 2, 1, 2)  # TensorFlow pads a strided convolution more on the far side, and the weights expect it


class BlazeBlock(nn.Module):
    """A depthwise 5×5 and a pointwise convolution around a shortcut (Bazarevsky et al. 2019)."""

    def __init__(self, inputs: int, outputs: int, halves: bool = False) -> None:
        super().__init__()
        self.depthwise = nn.Conv2d(inputs, inputs, 5, 1 + halves, 0 if halves else 2, groups=inputs)
        self.pointwise = nn.Conv2d(inputs, outputs, 1)
        self.activation = nn.PReLU(outputs)
        self.halves, self.widening = halves, outputs - inputs

    def forward(self, features: Tensor) -> Tensor:
        change = self.pointwise(self.depthwise(pad(features, _FAR_SIDE) if self.halves else features))
        shortcut = pad(max_pool2d(features, 2), (0, 0, 0, 0, 0, self.widening)) if self.halves else features
        activated: Tensor = self.activation(shortcut + change)
        return activated


class TopDown(nn.Module):
    """One step of a feature pyramid."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.narrow = nn.Sequential(nn.Conv2d(inputs, outputs, 1), nn.PReLU(outputs))
        self.mix = nn.Sequential(BlazeBlock(outputs, outputs), BlazeBlock(outputs, outputs))

    def forward(self, coarse: Tensor, fine: Tensor) -> Tensor:
        mixed: Tensor = self.mix(fine + self.narrow(interpolate(coarse, scale_factor=2, mode="bilinear")))
        return mixed


class PalmTrunk(nn.Module):
    """RGB (B, 3, H, W) from 0 to 1, to features (B, 256, H / 16, W / 16) and (B, 128, H / 8, W / 8)."""

    def __init__(self) -> None:
        super().__init__()
        self.stages = nn.ModuleList()
        for inputs, width in [(3, 32), (32, 64), (64, 128), (128, 256), (256, 256)]:
            stem = inputs == 3
            first = [nn.Conv2d(3, width, 5, 2), nn.PReLU(width)] if stem else [BlazeBlock(inputs, width, halves=True)]
            self.stages.append(nn.Sequential(*first, *(BlazeBlock(width, width) for _ in range(4))))
        self.middle, self.fine = TopDown(256, 256), TopDown(256, 128)

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor]:
        features = [pad(image, _FAR_SIDE)]
        for stage in self.stages:
            features.append(stage(features[-1]))
        middle = self.middle(features[-1], features[-2])
        return middle, self.fine(middle, features[-3])


class HandDetector(nn.Module):
    """RGB (B, 3, H, W) from 0 to 1, to hand maps (B, 6, H / 8, W / 8) as `config.HAND_MAP_CHANNELS` describes."""

    WIDTH = 64

    def __init__(self) -> None:
        super().__init__()
        self.trunk = PalmTrunk()
        self.middle, self.fine = (
            nn.Sequential(nn.Conv2d(inputs, self.WIDTH, 1, bias=False), nn.BatchNorm2d(self.WIDTH))
            for inputs in (256, 128)
        )
        self.head = nn.Sequential(
            nn.ReLU(),
            nn.Conv2d(self.WIDTH, self.WIDTH, 3, padding=1, bias=False),
            nn.BatchNorm2d(self.WIDTH),
            nn.ReLU(),
            nn.Conv2d(self.WIDTH, HAND_MAP_CHANNELS, 1),
        )
        self.head.get_parameter("4.bias").data[0] = -3  # few cells show a hand

    def forward(self, image: Tensor) -> Tensor:
        middle, fine = self.trunk(image)
        maps: Tensor = self.head(self.fine(fine) + interpolate(self.middle(middle), scale_factor=2))
        return maps.to(torch.float32)
