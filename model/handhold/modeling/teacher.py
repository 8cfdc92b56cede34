"""The teacher that labels photographs: a small head on a frozen DINOv2 (Oquab et al. 2023). It is never served."""

import torch
from torch import Tensor, nn
from torch.nn.functional import pixel_shuffle
from transformers import Dinov2Model

from handhold.modeling.compact.config import HAND_MAP_CHANNELS

PATCH = 14  # pixels; an input's sides are multiples of it
MAP_STRIDE, MASK_CELLS = 7, 4  # pixels in a cell of the hand maps; cells of the masks along a patch
_MEAN, _DEVIATION = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]


class Backbone:
    """`name` is a DINOv2 model on huggingface.co, or a folder."""

    def __init__(self, name: str, dtype: torch.dtype) -> None:
        self._model, self._dtype = Dinov2Model.from_pretrained(name, dtype=dtype), dtype

    @torch.no_grad()
    def __call__(self, images: Tensor) -> Tensor:
        """RGB (B, 3, H, W) from 0 to 1, to a late and the last block's tokens (B, C, H / 14, W / 14)."""
        blocks = self._model(((images - _MEAN) / _DEVIATION).to(self._dtype), output_hidden_states=True).hidden_states
        tokens = torch.cat([self._model.layernorm(blocks[n])[:, 1:] for n in (len(blocks) * 3 // 4, -1)], 2)
        return torch.unflatten(tokens, 1, (images.shape[2] // PATCH, -1)).permute(0, 3, 1, 2)


class _Blocks(nn.Module):
    """Tokens (B, `channels`, H, W) to features (B, 96, H, W). `place` is added first, to tell the cells apart."""

    WIDTH = 96

    def __init__(self, channels: int) -> None:
        super().__init__()
        width = self.WIDTH
        self.narrow = nn.Sequential(nn.Dropout2d(0.1), nn.Conv2d(channels, width, 1), nn.BatchNorm2d(width))
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.ReLU(), nn.Conv2d(width, width, 3, padding=reach, dilation=reach), nn.BatchNorm2d(width))
            for reach in (1, 2, 3)
        )

    def features(self, tokens: Tensor, place: Tensor | float = 0.0) -> Tensor:
        features: Tensor = self.narrow(tokens) + place
        for block in self.blocks:
            features = features + block(features)
        return features.relu()


class TeacherHead(_Blocks):
    """Tokens to hand maps (B, 6, H / 7, W / 7), and to the logits (B, 3, H / 3.5, W / 3.5) of three masks.

    The masks are of arms, of held things and of hands.
    """

    def __init__(self, channels: int) -> None:
        super().__init__(channels)
        self.maps = nn.Conv2d(self.WIDTH, HAND_MAP_CHANNELS * (PATCH // MAP_STRIDE) ** 2, 1)
        self.masks = nn.Conv2d(self.WIDTH, 3 * MASK_CELLS**2, 1)

    def forward(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        features = self.features(tokens)
        maps, masks = self.maps(features).float(), self.masks(features).float()
        return pixel_shuffle(maps, PATCH // MAP_STRIDE), pixel_shuffle(masks, MASK_CELLS)


class HeldTeacherHead(_Blocks):
    """Tokens of a crop around one hand, to the logits that it holds anything (B,) and of that thing's mask (B, S, S).

    Asked about one hand, and only where the thing is, the teacher draws far cleaner masks than on a whole picture.
    """

    def __init__(self, channels: int, side: int) -> None:
        super().__init__(channels)
        self.place = nn.Parameter(0.3 * torch.randn(self.WIDTH, side, side))
        self.out = nn.Conv2d(self.WIDTH, MASK_CELLS**2 + 2, 1)

    def forward(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        mask, weight, vote = self.out(self.features(tokens, self.place)).float().split([MASK_CELLS**2, 1, 1], 1)
        return 2 * (weight.flatten(1).softmax(1) * vote.flatten(1)).sum(1), pixel_shuffle(mask, MASK_CELLS)[:, 0]
