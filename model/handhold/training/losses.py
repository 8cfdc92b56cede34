"""The losses that several models share. Each returns one value for each sample."""

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, normalize

Terms = dict[str, Tensor]  # a step's losses, which are summed, and its metrics, which are only logged
METRICS = ("_mm", "_deg")  # how the metrics' names end
LABEL_SMOOTHING = 0.002  # keeps a logit under about 6
LEAST_LOG_ERROR = -7  # a predicted error of under a millimetre would make the likelihood's gradient explode


def backward(terms: Terms) -> None:
    torch.autograd.backward([value for name, value in terms.items() if not name.endswith(METRICS)])


def smoothed_binary_entropy(logits: Tensor, truth: Tensor) -> Tensor:
    smoothed = truth.expand_as(logits) * (1 - 2 * LABEL_SMOOTHING) + LABEL_SMOOTHING
    return binary_cross_entropy_with_logits(logits, smoothed, reduction="none")


def length(vectors: Tensor) -> Tensor:
    return (vectors.square().sum(-1) + 1e-12).sqrt()


def masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    return torch.where(mask, values, 0).sum() / mask.sum().clamp(min=1)


def dice_loss(chances: Tensor, truth: Tensor) -> Tensor:
    """Of masks (B, H, W). Unlike a loss for each pixel, it counts a small thing as much as a large one."""
    return 1 - 2 * (chances * truth).sum((1, 2)) / ((chances + truth).sum((1, 2)) + 1)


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
    log_expected = log_expected.clamp(min=LEAST_LOG_ERROR)
    return error.detach().abs() * (-log_expected).exp() + log_expected
