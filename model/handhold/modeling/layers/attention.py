"""Dense mutual attention: every vertex of each mesh attends to all vertices of the other."""

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, scaled_dot_product_attention


class NodeConv(nn.Module):
    """A 1-D convolution along the vertex index of (B, N, C), with batch norm and ReLU."""

    def __init__(self, inputs: int, outputs: int, kernel: int) -> None:
        super().__init__()
        self.kernel = kernel
        self.linear = nn.Linear(kernel * inputs, outputs)  # inputs are ordered by tap, then by channel
        self.norm = nn.BatchNorm1d(outputs)

    def forward(self, nodes: Tensor) -> Tensor:
        if self.kernel > 1:
            padded = pad(nodes, (0, 0, self.kernel // 2, self.kernel // 2))
            nodes = torch.cat([padded[:, tap : tap + nodes.shape[1]] for tap in range(self.kernel)], 2)
        outputs: Tensor = self.norm(self.linear(nodes.flatten(0, 1))).relu()
        return outputs.view(*nodes.shape[:2], -1)


class CrossAttention(nn.Module):
    """One direction of the mutual attention.

    With `nearness`, scores also fall by that many times the squared distance between the two vertices, and each
    vertex learns where the vertices that it attends to lie.
    """

    def __init__(self, width: int, channels: int, kernel: int, nearness: float) -> None:
        super().__init__()
        self.nearness = nearness
        learnt = channels - 4 * bool(nearness)
        self.query, self.key, self.value = (NodeConv(width, learnt, kernel) for _ in range(3))
        self.fuse = NodeConv(width + channels, width, kernel)
        self.scale = channels**-0.5

    def queries_and_keys(
        self, own: Tensor, other: Tensor, own_places: Tensor, other_places: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The attention (B, N, M) is the softmax over M of their products."""
        query, key = self.query(own) * self.scale, self.key(other)
        if self.nearness:
            squares = other_places.square().sum(2, keepdim=True)
            query = torch.cat([query, self.nearness * pad(2 * own_places, (0, 1), value=-1)], 2).to(key.dtype)
            key = torch.cat([key, other_places, squares], 2).to(key.dtype)
        return query, key

    def forward(self, own: Tensor, other: Tensor, own_places: Tensor, other_places: Tensor) -> Tensor:
        query, key = self.queries_and_keys(own, other, own_places, other_places)
        value = self.value(other)
        if self.nearness:
            value = torch.cat([value, key[..., -4:]], 2)
        heard = scaled_dot_product_attention(query[:, None], key[:, None], value[:, None], scale=1.0)[:, 0]
        if self.nearness:
            offset = 4 * (heard[..., -4:-1] - own_places)
            heard = torch.cat([heard[..., :-4], offset, offset.abs().sum(2, keepdim=True)], 2)
        fused: Tensor = self.fuse(torch.cat([own, heard], 2))
        return fused
