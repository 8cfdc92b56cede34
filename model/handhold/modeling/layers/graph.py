"""Graph convolutions over a mesh's edges. Node features are (B, N, C)."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, pad


def neighbour_table(faces: Tensor, count: int, width: int = 0) -> Tensor:
    """Each vertex's distinct neighbours (count, K), padded with `count` to at least `width` columns."""
    linked = torch.zeros(count, count, dtype=torch.bool)
    linked[faces, faces.roll(1, 1)] = linked[faces.roll(1, 1), faces] = True
    table = torch.where(linked, torch.arange(count), count).sort(1).values
    return table[:, : max(width, int(linked.sum(1).max()))]


def _sum_neighbours(nodes: Tensor, neighbours: Tensor) -> Tensor:
    batch, count, channels = nodes.shape
    rows = neighbours.mT + (count + 1) * torch.arange(batch, device=nodes.device)[:, None, None]
    table = pad(nodes, (0, 0, 0, 1)).flatten(0, 1)
    if nodes.is_cuda:  # far quicker there than gathering short rows, but ONNX has no such operator
        return nn.functional.embedding_bag(rows.mT.flatten(0, 1), table, mode="sum").view_as(nodes)
    gathered = table.index_select(0, rows.flatten()).view(batch, rows.shape[1], count * channels)
    return (table.new_ones(1, rows.shape[1]) @ gathered).view_as(nodes).to(nodes.dtype)  # quicker than a sum


class _NeighbourSum(torch.autograd.Function):
    """Edges run both ways, so the gradient is the same sum, which is much quicker than scattering it."""

    @staticmethod
    def forward(ctx: Any, nodes: Tensor, neighbours: Tensor) -> Tensor:
        ctx.save_for_backward(neighbours)
        return _sum_neighbours(nodes, neighbours)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _sum_neighbours(gradient, *ctx.saved_tensors), None


def sum_neighbours(nodes: Tensor, neighbours: Tensor) -> Tensor:
    """Each node's sum over its row of `neighbours` (B or 1, N, K), a `neighbour_table`."""
    total: Tensor = _NeighbourSum.apply(nodes, neighbours)  # type: ignore[no-untyped-call]
    return total


class GraphConv(nn.Module):
    """A GIN layer: a node plus its neighbours, then linear, ReLU, linear. The first linear runs before the sum.

    `averaged` takes the neighbours' mean, so that their number does not scale a position.
    """

    def __init__(self, inputs: int, hidden: int, outputs: int, averaged: bool) -> None:
        super().__init__()
        self.first = nn.Linear(inputs, hidden)
        self.second = nn.Linear(hidden, outputs)
        self.averaged = averaged

    def forward(self, rows: Tensor, neighbours: Tensor, common: Tensor | None = None) -> Tensor:
        """Nodes are flat, (B·N, C), which exports to far fewer operations.

        `common` (B, S) holds their last S inputs where those are the same for a whole mesh, and is projected once.
        """
        weight, count = self.first.weight, neighbours.shape[1]
        # When averaged, half of the bias arrives through the neighbours' mean.
        own = linear(rows, weight[:, : rows.shape[1]], self.first.bias / 2 if self.averaged else None)
        own = own.view(-1, count, len(weight))
        if common is not None:
            own = own + linear(common, weight[:, rows.shape[1] :])[:, None]
        others = sum_neighbours(own, neighbours)
        if self.averaged:
            others = others * (neighbours < count).sum(2, keepdim=True).to(own.dtype).reciprocal()
        else:
            others = others + self.first.bias.to(own.dtype)
        outputs: Tensor = self.second((own + others).relu().flatten(0, 1))
        return outputs


class GraphBlock(nn.Module):
    """Graph convolutions, each with batch norm and ReLU. Two or more have a residual connection."""

    def __init__(self, inputs: int, width: int, layers: int, averaged: bool, hidden: int | None = None) -> None:
        super().__init__()
        self.convs = nn.ModuleList(
            GraphConv(width if i else inputs, hidden or width, width, averaged) for i in range(layers)
        )
        self.norms = nn.ModuleList(nn.BatchNorm1d(width) for _ in range(layers))

    def forward(self, nodes: Tensor, neighbours: Tensor, common: Tensor | None = None) -> Tensor:
        outputs = nodes.flatten(0, 1)
        for conv, norm in zip(self.convs, self.norms, strict=True):
            outputs, common = norm(conv(outputs, neighbours, common)).relu(), None
        outputs = outputs.view(*nodes.shape[:2], -1)
        return nodes + outputs if len(self.convs) > 1 else outputs
