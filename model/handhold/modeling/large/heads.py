"""The large model's own networks. Each reads the backbone's tokens, and answers as a compact stage does."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn.functional import pixel_shuffle, pixel_unshuffle

from handhold.modeling.compact.config import HAND_MAP_CHANNELS, SHAPE_CELLS
from handhold.modeling.large.backbone import WIDTH
from handhold.modeling.large.config import CELLS, MAP_STRIDE, MASK_CELLS, PATCH
from handhold.modeling.layers.decoder import dense
from handhold.modeling.layers.hand_head import WHOLE_OUTPUTS, HandHead, HandLixels, JointTransformer, RoughHand
from handhold.modeling.layers.lixel import LixelHead
from handhold.modeling.layers.mobile import InvertedResidual
from handhold.modeling.layers.transformer import transformer


class _Narrowing(nn.Module):
    """The last `taps` of the tokens (B, 16, 16, C), standardized and narrowed to a map (B, `width`, 16, 16)."""

    DROPOUT = 0.1

    def __init__(self, taps: int, width: int) -> None:
        super().__init__()
        self.channels = channels = taps * WIDTH
        self.layers = nn.Sequential(
            nn.BatchNorm2d(channels, affine=False), nn.Dropout2d(self.DROPOUT), nn.Conv2d(channels, width, 1)
        )

    def forward(self, tokens: Tensor) -> Tensor:
        narrowed: Tensor = self.layers(tokens[..., -self.channels :].permute(0, 3, 1, 2))
        return narrowed


class _Neck(nn.Module):
    """Gives a token (B, `width`) for the whole crop, and one (B, 256, `width`) for each cell, which knows its place."""

    def __init__(self, taps: int, width: int, blocks: int) -> None:
        super().__init__()
        self.narrow, self.blocks = _Narrowing(taps, width), transformer(width, blocks)
        self.position = nn.Parameter(0.3 * torch.randn(2, CELLS, width))  # of the rows, and of the columns

    def forward(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        cells = self.narrow(tokens).flatten(2).mT + (self.position[0, :, None] + self.position[1]).flatten(0, 1)
        mixed = self.blocks(torch.cat([cells.mean(1, keepdim=True), cells], 1))
        return mixed[:, 0], mixed[:, 1:]


def _as_map(cells: Tensor, factor: int) -> Tensor:
    """From (B, 256, C · factor²) to (B, C, 16 · factor, 16 · factor)."""
    return pixel_shuffle(torch.unflatten(cells.mT, 2, (CELLS, CELLS)), factor)


class LargeDetector(nn.Module):
    """Gives hand maps (B, 6, 32, 32), and the logits (B, 3, 64, 64) of masks of arms, held things and hands."""

    WIDTH = 112

    def __init__(self) -> None:
        super().__init__()
        width = self.WIDTH
        self.narrow = nn.Sequential(_Narrowing(2, width), nn.BatchNorm2d(width))
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.ReLU(), nn.Conv2d(width, width, 3, padding=reach, dilation=reach), nn.BatchNorm2d(width))
            for reach in (1, 2, 3, 1)
        )
        self.maps = nn.Conv2d(width, HAND_MAP_CHANNELS * (PATCH // MAP_STRIDE) ** 2, 1)
        self.maps.get_parameter("bias").data[: (PATCH // MAP_STRIDE) ** 2] = -3  # few cells show a hand
        self.masks = nn.Conv2d(width, 3 * MASK_CELLS**2, 1)

    def forward(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        features = self.narrow(tokens)
        for block in self.blocks:
            features = features + block(features)
        maps, masks = self.maps(features.relu()).float(), self.masks(features.relu()).float()
        return pixel_shuffle(maps, PATCH // MAP_STRIDE), pixel_shuffle(masks, MASK_CELLS)


class LargeHandHead(HandHead):
    WIDTH, FINE = 224, 64

    def __init__(self) -> None:
        super().__init__()
        width, fine = self.WIDTH, self.FINE
        self.narrow = nn.Sequential(_Narrowing(4, width), InvertedResidual(width, width, width, 3))
        self.summary = dense(width + 1, width)
        self.finer = nn.Sequential(nn.Conv2d(width, 4 * fine, 1), nn.PixelShuffle(2))
        self.lixels = LixelHead(21 + 778, fine, 2 * CELLS, width, width=64)
        self.whole = nn.Linear(width, WHOLE_OUTPUTS + 21)
        self.corrector = JointTransformer(fine, width, (CELLS // 2) ** 2, 4 * width, width, blocks=4)

    def forward(self, tokens: Tensor, tan: Tensor) -> tuple[RoughHand, HandLixels]:
        narrow = self.narrow(tokens)
        summary = self.summary(torch.cat([narrow.relu().mean((2, 3)), 5 * tan[:, None]], 1))
        return self.read(self.finer(narrow), summary, pixel_unshuffle(narrow, 2).flatten(2).mT, tan)


class LargeShapeHead(nn.Module):
    """Gives `held` and `maps` of `RoughShape`. It needs no joints, since the backbone sees the hand."""

    WIDTH = 128

    def __init__(self) -> None:
        super().__init__()
        self.neck = _Neck(3, self.WIDTH, blocks=3)
        self.held, self.maps = nn.Linear(self.WIDTH, 1), nn.Linear(self.WIDTH, 3 * (SHAPE_CELLS // CELLS) ** 2)

    def forward(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        whole, cells = self.neck(tokens)
        outline, depth, thickness = _as_map(self.maps(cells).float(), SHAPE_CELLS // CELLS).unbind(1)
        return self.held(whole)[:, 0].float(), torch.stack([2 * outline - 2, 0.2 * depth, 0.5 * thickness - 1.5], 1)


class LargeNetwork(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.detector, self.hand, self.shape = LargeDetector(), LargeHandHead(), LargeShapeHead()


def is_large_state(state: Mapping[str, Tensor]) -> bool:
    return "network.shape.neck.position" in state
