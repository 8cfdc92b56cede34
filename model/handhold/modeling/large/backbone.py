"""DINOv2's ViT-B/14 (Oquab et al. 2023), for inference. Its tensors have the names that the published file has."""

from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn.functional import gelu, interpolate, scaled_dot_product_attention

from handhold.modeling.large.config import CELLS, PATCH

WIDTH, HEADS = 768, 12
TAPS = (3, 6, 9, 12)  # the blocks whose tokens are given. Early ones know where edges are, late ones what things are
TRAINED_CELLS = 37  # along a side of its position embedding
_EPSILON = 1e-6


def _named(**parts: nn.Module) -> nn.ModuleDict:
    return nn.ModuleDict(parts)


class _LayerScale(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lambda1 = nn.Parameter(torch.empty(WIDTH))


class _Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH, _EPSILON), nn.LayerNorm(WIDTH, _EPSILON)
        projections = {name: nn.Linear(WIDTH, WIDTH) for name in ("query", "key", "value")}
        self.attention = _named(attention=_named(**projections), output=_named(dense=nn.Linear(WIDTH, WIDTH)))
        self.mlp = _named(fc1=nn.Linear(WIDTH, 4 * WIDTH), fc2=nn.Linear(4 * WIDTH, WIDTH))
        self.layer_scale1, self.layer_scale2 = _LayerScale(), _LayerScale()

    def forward(self, tokens: Tensor) -> Tensor:
        normed, merge = self.norm1(tokens), self.attention.get_submodule("output.dense")
        query, key, value = (
            project(normed).unflatten(2, (HEADS, -1)).transpose(1, 2)
            for project in self.attention["attention"].children()
        )
        heard = scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2)
        tokens = tokens.addcmul(merge(heard), self.layer_scale1.lambda1)
        return tokens.addcmul(self.mlp["fc2"](gelu(self.mlp["fc1"](self.norm2(tokens)))), self.layer_scale2.lambda1)


class _Embeddings(nn.Module):
    shrink: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.cls_token = nn.Parameter(torch.empty(1, 1, WIDTH))
        self.position_embeddings = nn.Parameter(torch.empty(1, 1 + TRAINED_CELLS**2, WIDTH))
        self.patch_embeddings = _named(projection=nn.Conv2d(3, WIDTH, PATCH, PATCH))
        # Bicubic resizing along one axis, as a matrix, which every runtime computes alike.
        identity = torch.eye(TRAINED_CELLS, device="cpu")[None, None]
        shrink = interpolate(identity, (CELLS, TRAINED_CELLS), mode="bicubic")[0, 0]
        self.register_buffer("shrink", shrink, persistent=False)

    def forward(self, image: Tensor) -> Tensor:
        of_class, of_cells = self.position_embeddings[0].split([1, TRAINED_CELLS**2])
        places = self.shrink @ (self.shrink @ of_cells.reshape(TRAINED_CELLS, -1)).view(CELLS, TRAINED_CELLS, WIDTH)
        cells = self.patch_embeddings["projection"](image).flatten(2).mT + places.flatten(0, 1)
        return torch.cat([(self.cls_token + of_class).expand(cells.shape[0], -1, -1), cells], 1)


class Backbone(nn.Module):
    """RGB (B, 3, 224, 224) from 0 to 1, to the tokens (B, 16, 16, 3072) of the blocks in `TAPS`, side by side."""

    colours: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.embeddings, self.layernorm = _Embeddings(), nn.LayerNorm(WIDTH, _EPSILON)
        self.encoder = _named(layer=nn.Sequential(*(_Block() for _ in range(TAPS[-1]))))
        imagenet = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], device="cpu")
        self.register_buffer("colours", imagenet[..., None, None], persistent=False)  # their means and deviations

    def forward(self, image: Tensor) -> Tensor:
        tokens, taps = self.embeddings((image.to(self.colours.dtype) - self.colours[0]) / self.colours[1]), []
        for number, block in enumerate(self.encoder["layer"].children(), 1):
            tokens = block(tokens)
            if number in TAPS:
                taps.append(self.layernorm(tokens)[:, 1:])
        return torch.unflatten(torch.cat(taps, 2), 1, (CELLS, CELLS))


def load_backbone(weights: Path) -> Backbone:
    with torch.device("meta"):  # filling 86 million weights at random would take longer than reading them
        backbone = Backbone()
    state = load_file(weights)
    del state["embeddings.mask_token"]  # for pretraining
    backbone.load_state_dict(state, assign=True)
    return backbone.eval().requires_grad_(False)
