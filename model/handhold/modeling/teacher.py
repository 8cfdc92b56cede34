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


class TeacherHead(nn.Module):
    """Tokens to hand maps (B, 6, H / 7, W / 7), and to the logits (B, 3, H / 3.5, W / 3.5) of three masks.

    The masks are of arms, of held things and of hands.
    """

    WIDTH = 96

    def __init__(self, channels: int) -> None:
        super().__init__()
        width = self.WIDTH
        self.narrow = nn.Sequential(nn.Dropout2d(0.1), nn.Conv2d(channels, width, 1), nn.BatchNorm2d(width))
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.ReLU(), nn.Conv2d(width, width, 3, padding=reach, dilation=reach), nn.BatchNorm2d(width))
            for reach in (1, 2, 3)
        )
        self.maps = nn.Conv2d(width, HAND_MAP_CHANNELS * (PATCH // MAP_STRIDE) ** 2, 1)
        self.masks = nn.Conv2d(width, 3 * MASK_CELLS**2, 1)

    def forward(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        features = self.narrow(tokens)
        for block in self.blocks:
            features = features + block(features)
        features = features.relu()
        maps, masks = self.maps(features).float(), self.masks(features).float()
        return pixel_shuffle(maps, PATCH // MAP_STRIDE), pixel_shuffle(masks, MASK_CELLS)
