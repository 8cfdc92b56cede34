"""The paper's losses, and their plain companions. Each returns one value for each sample."""

import torch
from torch import Tensor
from torch.nn.functional import normalize


def length(vectors: Tensor) -> Tensor:
    return (vectors.square().sum(-1) + 1e-12).sqrt()


def masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    return torch.where(mask, values, 0).sum() / mask.sum().clamp(min=1)


def mesh_losses(vertices: Tensor, truth: Tensor, faces: Tensor) -> tuple[Tensor, Tensor]:
    """For meshes (B, V, 3): how far the edges lean out of the true faces, and the error of their lengths."""

    def edges(points: Tensor) -> Tensor:
        corners = torch.unflatten(points.index_select(1, faces.flatten()), 1, (-1, 3))
        return corners.roll(1, 2) - corners

    ours, true = edges(vertices), edges(truth)
    normals = normalize(torch.linalg.cross(true[:, :, 0], true[:, :, 1]), dim=2)[:, :, None]
    lengths, true_lengths = length(ours), length(true)
    lean = (ours * normals).sum(3).abs() / (lengths + 0.2 * true_lengths)
    return lean.mean((1, 2)), (lengths - true_lengths).abs().mean((1, 2))


def silhouette(places: Tensor, size: int) -> Tensor:
    """A soft outline (B, size, size) of a dense mesh whose vertices project to `places` (B, V, 2), from −1 to 1."""
    cells = (torch.arange(size, device=places.device) + 0.5) * 2 / size - 1
    across, down = (-(((places[..., None] - cells) * size / 1.6) ** 2)).exp().unbind(2)
    return 1 - (-down.mT @ across).exp()


def silhouette_loss(places: Tensor, true_places: Tensor, size: int = 24) -> Tensor:
    return (silhouette(places, size) - silhouette(true_places, size)).square().mean((1, 2))


def lixel_cross_entropy(logits: Tensor, places: Tensor, truth: Tensor) -> Tensor:
    """Of `logits` (B, bins, N) against a bump around `truth` (B, N), as (B, N)."""
    bump = (-(((places[:, None] - truth[:, None]) / (places[1] - places[0])) ** 2)).softmax(1)
    return -(bump * logits.float().log_softmax(1)).sum(1)


def error_likelihood(error: Tensor, log_expected: Tensor) -> Tensor:
    """Teaches `log_expected` the size of `error`, by the Laplace likelihood, and leaves the estimate alone."""
    return error.detach().abs() * (-log_expected).clamp(max=7).exp() + log_expected.clamp(min=-7)
