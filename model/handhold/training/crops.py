"""Cut jittered crops out of scenes, as serving cuts them out of photographs (`pipeline.crops`)."""

import torch
from torch import Tensor
from torch.nn.functional import grid_sample, normalize

from handhold.modeling.layers.rotations import about_axis, from_axes
from handhold.synthetic.scenes.chance import chance, log_uniform, uniform
from handhold.synthetic.scenes.raster import cell_places


def on_plane(points: Tensor) -> Tensor:
    """Where points (..., 3) meet the plane at unit depth."""
    return points[..., :2] / points[..., 2:]


def circle(places: Tensor) -> tuple[Tensor, Tensor]:
    """The middle (..., 2) of the box around `places` (..., N, 2), and the farthest one's distance from it."""
    centre = (places.amin(-2) + places.amax(-2)) / 2
    return centre, (places - centre[..., None, :]).square().sum(-1).amax(-1).sqrt()


def hand_circle(joints: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """On the plane at unit depth: the hand's centre (B, 2), radius (B,), and direction to the knuckles (B, 2)."""
    centre, radius = circle(on_plane(joints))
    knuckles = joints[:, 5::4].mean(1)
    direction = (
        (on_plane(knuckles) - on_plane(joints[:, 0]))
        * knuckles[:, 2:]
        / (knuckles - joints[:, 0]).norm(dim=1, keepdim=True)
    )
    return centre, radius.maximum(0.055 / joints[..., 2].mean(1)), direction


def view_rotation(centre: Tensor, roll: Tensor, mirrored: Tensor) -> Tensor:
    """From the camera's frame to that of a camera (B, 3, 3) which looks at `centre` (B, 2), rolled and mirrored."""
    forward = normalize(torch.cat([centre, torch.ones_like(centre[:, :1])], 1), dim=1)
    down = about_axis(2, roll)[..., 1]
    axes = from_axes(down - forward * (down * forward).sum(1, keepdim=True), forward).mT
    return torch.cat([axes[:, :1] * (1 - 2.0 * mirrored[:, None, None]), axes[:, 1:]], 1)


def view_grid(rotation: Tensor, tan: Tensor, scene_tan: Tensor, size: int) -> Tensor:
    """For each pixel of a view, its place (B, size, size, 2) in the scene's image."""
    places = cell_places(size, tan.device)
    axes = (rotation[:, :2] * tan[:, None, None])[:, :, None, None]
    rays = places[..., :1] * axes[:, 0] + places[..., 1:] * axes[:, 1] + rotation[:, None, None, 2]
    return on_plane(rays) / scene_tan[:, None, None, None]


def cut(images: Tensor, grid: Tensor) -> Tensor:
    """Crops from 0 to 1 of uint8 `images`, each with its own exposure, white balance, contrast and saturation."""
    count, device = len(images), images.device
    crops = grid_sample(images.float(), grid, align_corners=False)
    saturation = log_uniform(0.6, 1.45, (count, 1, 1), device) * ~chance(0.015, (count, 1, 1), device)
    mix = saturation * (torch.eye(3, device=device) - 1 / 3) + 1 / 3 + 0.025 * torch.randn(count, 3, 3, device=device)
    mix = mix * log_uniform(0.6, 1.3, (count, 1, 1), device) / 255
    crops = (mix @ crops.flatten(2)).view_as(crops).clamp(0, 1) ** log_uniform(0.75, 1.45, (count, 1, 1, 1), device)
    noise = torch.randn_like(crops[:, :1]) * uniform(0, 0.12, (count, 1, 1, 1), device) ** 2
    return (crops + noise * (crops > 0)).contiguous(memory_format=torch.channels_last)


def covered(crops: Tensor) -> Tensor:
    """Hide an ellipse in a fifth of the crops, behind a dimmed piece of another."""
    count, device = len(crops), crops.device
    offsets = cell_places(crops.shape[-1], device) - uniform(-0.8, 0.8, (count, 1, 1, 2), device)
    distance = (offsets / uniform(0.12, 0.45, (count, 1, 1, 2), device)).square().sum(3)[:, None]
    cover = (4 - 4 * distance).clamp(0, 1) * chance(0.2, (count, 1, 1, 1), device)
    other = crops.roll((1, crops.shape[-1] // 2), (0, 3)) * uniform(0, 1, (count, 1, 1, 1), device)
    return torch.lerp(crops, other, cover).contiguous(memory_format=torch.channels_last)


def cut_labels(labels: Tensor, grid: Tensor) -> Tensor:
    return grid_sample(labels.float(), grid, mode="nearest", align_corners=False).long()
