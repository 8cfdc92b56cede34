"""A z-buffer for many small images at once, in plain tensor operations, so that it runs wherever training does."""

import torch
from torch import Tensor

NEAR = 0.06  # metres; faces that reach nearer are dropped


def cell_places(size: int, device: torch.device) -> Tensor:
    """The centres (size, size, 2) of an image's cells, from −1 to 1."""
    line = (torch.arange(size, device=device) + 0.5) * 2 / size - 1
    return torch.stack(torch.meshgrid(line, line, indexing="xy"), 2)


def on_plane(points: Tensor) -> Tensor:
    """Where points (..., 3) meet the plane at unit depth."""
    return points[..., :2] / points[..., 2:]


def _barycentric(corners: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """Weights (3, N) of pixels in front-facing triangles `corners` (3 values, 3 corners, N), times twice their area."""
    dx, dy = corners[0] - x, corners[1] - y
    return dy.roll(-1, 0) * dx.roll(-2, 0) - dx.roll(-1, 0) * dy.roll(-2, 0)


def rasterize(screen: Tensor, faces: Tensor, image: Tensor, count: int, size: int) -> tuple[Tensor, Tensor, Tensor]:
    """Find the nearest front face at each pixel of `count` square images.

    `screen` (V, 3) holds pixel x, pixel y and depth; `faces` (F, 3) are wound outward; `image` (V,) says where each
    vertex is drawn. Returns the covered pixels' flat indices (N,), their faces' vertices (3, N), and those
    vertices' perspective-correct weights (3, N).
    """
    corners = screen.T.contiguous()[:, faces.T]
    low, high = corners[:2].amin(1).ceil().clamp(min=0), corners[:2].amax(1).floor().clamp(max=size - 1)
    edges = corners[:2, 1:] - corners[:2, :1]
    front = edges[1, 0] * edges[0, 1] - edges[0, 0] * edges[1, 1] > 1e-6
    drawn = torch.nonzero(front & (high >= low).all(0) & (corners[2].amin(0) > NEAR))[:, 0]
    corners, faces, low = corners[..., drawn], faces[drawn].T, low[:, drawn].int()
    extent = high[:, drawn].int() - low + 1
    area = extent[0] * extent[1]
    face = torch.repeat_interleave(area.long())
    within = torch.arange(len(face), device=face.device, dtype=torch.int32) - (area.cumsum(0).int() - area)[face]
    width = extent[0][face]
    x, y = low[0][face] + within % width, low[1][face] + within // width
    weights = _barycentric(corners[:2, :, face], x, y)
    hit = torch.nonzero(weights.amin(0) >= 0)[:, 0]
    face, weights = face[hit], weights[:, hit]
    nearness = (weights / corners[2][:, face]).sum(0) / weights.sum(0)
    pixel = (image[faces[0]][face] * size + y[hit]) * size + x[hit]
    # Positive floats sort as their bits do, so one maximum finds the nearest fragment and carries its index.
    keys = nearness.view(torch.int32).long() << 32 | torch.arange(len(face), device=face.device)
    buffer = torch.zeros(count * size * size, dtype=torch.long, device=face.device).scatter_reduce_(
        0, pixel, keys, "amax"
    )
    covered = torch.nonzero(buffer)[:, 0]
    winner = buffer[covered] & 0xFFFFFFFF
    face = face[winner]
    weights = weights[:, winner] / corners[2][:, face]
    return covered, faces[:, face], weights / weights.sum(0)
