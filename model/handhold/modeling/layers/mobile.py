"""The compact encoders' trunk: EfficientNet-lite0's layout, which MediaPipe's hand landmark network shares."""

import torch
from torch import Tensor, nn

# Each block's expanded width, output width, kernel and stride. The first's expanded width is an argument.
_BLOCKS = [
    *[(0, 24, 3, 2), (144, 24, 3, 1)],
    *[(144, 40, 5, 2), (240, 40, 5, 1)],
    *[(240, 80, 3, 2), (480, 80, 3, 1), (480, 80, 3, 1), (480, 112, 5, 1), (672, 112, 5, 1), (672, 112, 5, 1)],
    *[(672, 192, 5, 2), (1152, 192, 5, 1), (1152, 192, 5, 1), (1152, 192, 5, 1)],
]


class ConvNorm(nn.Module):
    def __init__(self, inputs: int, outputs: int, kernel: int = 1, stride: int = 1, linear: bool = False) -> None:
        """A kernel above 1 between equal widths is depthwise."""
        super().__init__()
        groups = inputs if kernel > 1 and inputs == outputs else 1
        self.conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
        self.norm = nn.BatchNorm2d(outputs, momentum=0.03)
        self.activation = nn.Identity() if linear else nn.ReLU6(inplace=True)

    def forward(self, features: Tensor) -> Tensor:
        activated: Tensor = self.activation(self.norm(self.conv(features)))
        return activated


class InvertedResidual(nn.Module):
    def __init__(self, inputs: int, expanded: int, outputs: int, kernel: int, stride: int = 1) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            ConvNorm(inputs, expanded),
            ConvNorm(expanded, expanded, kernel, stride),
            ConvNorm(expanded, outputs, linear=True),
        )
        self.residual = stride == 1 and inputs == outputs

    def forward(self, features: Tensor) -> Tensor:
        change: Tensor = self.layers(features)
        return features + change if self.residual else change


class MobileEncoder(nn.Module):
    """RGB (B, 3, H, W) from 0 to 1, to features at strides 4, 8, 16 and 32, and a pooled vector (B, 1152)."""

    WIDTHS = (24, 40, 112, 192)
    POOLED = 1152
    mean: Tensor
    deviation: Tensor

    def __init__(self, stem: int, first_expanded: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(3, 1, 1))
        self.register_buffer("deviation", torch.ones(3, 1, 1))
        stages: list[list[nn.Module]] = []
        width = 16
        for expanded, outputs, kernel, stride in _BLOCKS:
            if stride == 2:
                stages.append([])
            stages[-1].append(InvertedResidual(width, expanded or first_expanded, outputs, kernel, stride))
            width = outputs
        stages[0][:0] = [ConvNorm(3, stem, 3, 2), ConvNorm(stem, stem, 3), ConvNorm(stem, 16, linear=True)]
        self.stages = nn.ModuleList(nn.Sequential(*stage) for stage in stages)
        self.top = nn.Sequential(ConvNorm(width, self.POOLED), ConvNorm(self.POOLED, self.POOLED, 3))

    def forward(self, image: Tensor) -> tuple[list[Tensor], Tensor]:
        features = [(image - self.mean) / self.deviation]
        for stage in self.stages:
            features.append(stage(features[-1]))
        return features[1:], self.top(features[-1]).mean((2, 3))
