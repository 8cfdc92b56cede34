"""ResNet-50 (He et al. 2016), with the layer names that published weights use."""

from typing import NamedTuple

from torch import Tensor, nn
from torch.nn.functional import max_pool2d


class ResNetFeatures(NamedTuple):
    """Maps (B, C, H, W), with C in multiples of the encoder's width."""

    stem: Tensor  # 1, at half the image's side
    pooled: Tensor  # 1, at a quarter
    layer1: Tensor  # 4, at a quarter
    layer2: Tensor  # 8
    layer3: Tensor  # 16
    layer4: Tensor  # 32, at a thirty-second


class _Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int, all_norms: bool) -> None:
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(inputs, width, 1, bias=False), nn.BatchNorm2d(width)
        self.conv2, self.bn2 = nn.Conv2d(width, width, 3, stride, 1, bias=False), nn.BatchNorm2d(width)
        self.conv3, self.bn3 = nn.Conv2d(width, 4 * width, 1, bias=False), nn.BatchNorm2d(4 * width)
        nn.init.zeros_(self.bn3.weight)  # an untrained block passes its input on
        self.downsample = nn.Sequential()
        if inputs != 4 * width:
            self.downsample.append(nn.Conv2d(inputs, 4 * width, 1, stride, bias=False))
            if all_norms:
                self.downsample.append(nn.BatchNorm2d(4 * width))

    def forward(self, features: Tensor) -> Tensor:
        inner = self.bn2(self.conv2(self.bn1(self.conv1(features)).relu())).relu()
        outputs: Tensor = (self.bn3(self.conv3(inner)) + self.downsample(features)).relu()
        return outputs


class ResNet50(nn.Module):
    """Without `all_norms`, the stem and the shortcuts have no batch norm."""

    def __init__(self, width: int, all_norms: bool) -> None:
        super().__init__()

        def layer(inputs: int, inner: int, blocks: int, stride: int) -> nn.Sequential:
            others = (_Bottleneck(4 * inner, inner, 1, all_norms) for _ in range(blocks - 1))
            return nn.Sequential(_Bottleneck(inputs, inner, stride, all_norms), *others)

        self.conv1 = nn.Conv2d(3, width, 7, 2, 3, bias=False)
        self.bn1 = nn.BatchNorm2d(width) if all_norms else nn.Identity()
        self.layer1 = layer(width, width, 3, 1)
        self.layer2 = layer(4 * width, 2 * width, 4, 2)
        self.layer3 = layer(8 * width, 4 * width, 6, 2)
        self.layer4 = layer(16 * width, 8 * width, 3, 2)

    def forward(self, image: Tensor) -> ResNetFeatures:
        stem = self.bn1(self.conv1(image)).relu()
        maps = [stem, max_pool2d(stem, 3, 2, 1)]
        for layer in (self.layer1, self.layer2, self.layer3, self.layer4):
            maps.append(layer(maps[-1]))
        return ResNetFeatures(*maps)
