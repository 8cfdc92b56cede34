"""The two small heads that `add-object` trains. They read the frozen first three stages of the object encoder.

Their `votes` (B, 4, 16, 16) are the first four channels of a hand map: a logit that the cell shows the object, the
offset to its centre in radii, and the log of its radius over `TYPICAL_RADIUS`.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import avg_pool2d, interpolate, pixel_shuffle

from handhold.modeling.compact.config import PATCHES
from handhold.modeling.layers.mobile import MobileEncoder

_FINE, _COARSE = MobileEncoder.WIDTHS[1:3]
_VOTE_CHANNELS = 4


class TileFeatures(NamedTuple):
    colours: Tensor  # (B, 3, 64, 64) from −1 to 1
    fine: Tensor  # (B, 40, 16, 16)
    coarse: Tensor  # (B, 112, 8, 8)


class SurfaceMaps(NamedTuple):
    """Logits, but for the circles of the votes."""

    present: Tensor  # (B,)
    votes: Tensor
    patches: Tensor  # (B, PATCHES, 16, 16): which part of the surface a cell shows, if it shows the object
    masks: Tensor  # (B, 2, 64, 64): the whole silhouette, hidden or not; and the part of it that shows


def encode(encoder: MobileEncoder, image: Tensor) -> TileFeatures:
    """Of RGB (B, 3, 128, 128) from 0 to 1."""
    first, second, third, _ = encoder.stages
    fine = second(first((image - encoder.mean) / encoder.deviation))
    return TileFeatures(2 * avg_pool2d(image, 2) - 1, fine, third(fine))


def _conv(inputs: int, outputs: int, kernel: int = 3, stride: int = 1) -> nn.Sequential:
    """Dense, because a CPU trains depthwise convolutions several times more slowly for the same arithmetic."""
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, (kernel - 1) // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))


def _doubled(features: Tensor) -> Tensor:
    return interpolate(features, scale_factor=2)


class SearchHead(nn.Module):
    """Votes for the object at any place and at any of `SEARCHED_RADII`. It is cheap: each object runs on each tile."""

    def __init__(self) -> None:
        super().__init__()
        self.colours = _conv(3, 16, 1)
        self.fine = _conv(_FINE + 16, 32, 1)
        self.down, self.coarse = _conv(32, 48, stride=2), _conv(_COARSE, 48, 1)
        self.mix = nn.Sequential(_conv(48, 48), _conv(48, 32))
        self.votes = nn.Sequential(_conv(32, 32), nn.Conv2d(32, _VOTE_CHANNELS, 1))
        self.votes.get_parameter("1.bias").data[0] = -3  # few cells show the object

    def forward(self, tile: TileFeatures) -> Tensor:
        colours = avg_pool2d(self.colours(avg_pool2d(tile.colours, 2)), 2)
        fine = self.fine(torch.cat([tile.fine, colours], 1))
        votes: Tensor = self.votes(fine + _doubled(self.mix(self.down(fine) + self.coarse(tile.coarse))))
        return votes.float()


class SurfaceHead(nn.Module):
    """A U-Net for a crop that the object roughly fills. Like EPOS (Hodaň et al. 2020), it classifies each cell among
    surface patches, so that the rival answers for a symmetric object stay apart."""

    def __init__(self) -> None:
        super().__init__()
        self.colours = _conv(3, 16, 4, stride=2)
        self.to_fine, self.fine = _conv(16, 32, stride=2), _conv(_FINE + 32, 64, 1)
        self.to_coarse, self.coarse = _conv(64, 96, stride=2), _conv(_COARSE, 96, 1)
        self.to_whole = _conv(96, 96, stride=2)
        self.summary = nn.Sequential(nn.Flatten(), nn.Linear(96 * 4 * 4, 128), nn.LayerNorm(128), nn.SiLU())
        self.spread, self.present = nn.Linear(128, 96), nn.Linear(128, 1)
        self.whole_mix = _conv(96, 96)
        self.coarse_mix = nn.Sequential(_conv(96, 96), _conv(96, 64, 1))
        self.fine_mix = _conv(64, 64)
        self.patches, self.votes = nn.Conv2d(64, PATCHES, 1), nn.Conv2d(64, _VOTE_CHANNELS, 1)
        self.to_masks = nn.Conv2d(64, 4 * 16, 1)
        self.masks = nn.Sequential(_conv(2 * 16, 16), nn.Conv2d(16, 4 * 2, 3, padding=1))

    def forward(self, crop: TileFeatures) -> SurfaceMaps:
        colours = self.colours(crop.colours)
        fine = self.fine(torch.cat([crop.fine, self.to_fine(colours)], 1))
        coarse = self.to_coarse(fine) + self.coarse(crop.coarse)
        whole = self.to_whole(coarse)
        summary = self.summary(whole)
        whole = self.whole_mix(whole + self.spread(summary)[..., None, None])
        fine = self.fine_mix(fine + _doubled(self.coarse_mix(coarse + _doubled(whole))))
        masks = pixel_shuffle(self.masks(torch.cat([colours, pixel_shuffle(self.to_masks(fine), 2)], 1)), 2)
        outputs = self.present(summary)[:, 0], self.votes(fine), self.patches(fine), masks
        return SurfaceMaps(*(output.float() for output in outputs))


class AddedHeads(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.search, self.surface = SearchHead(), SurfaceHead()
