"""A pre-norm transformer encoder (Xiong et al. 2020)."""

from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

HEAD_WIDTH = 32


class TransformerBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.attend = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.merge = nn.Linear(width, width)
        self.mix = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.ReLU(), nn.Linear(2 * width, width)
        )

    def forward(self, tokens: Tensor) -> Tensor:
        query, key, value = self.attend(tokens).unflatten(2, (3, -1, HEAD_WIDTH)).permute(2, 0, 3, 1, 4).unbind(0)
        tokens = tokens + self.merge(scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2))
        mixed: Tensor = tokens + self.mix(tokens)
        return mixed


def transformer(width: int, blocks: int) -> nn.Sequential:
    """From tokens (B, N, `width`) to as many."""
    return nn.Sequential(*(TransformerBlock(width) for _ in range(blocks)), nn.LayerNorm(width))
