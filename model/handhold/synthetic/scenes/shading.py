"""Light a batch of rasterized scenes: three lamps with soft shadows, ambient occlusion, and gloss."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, grid_sample, interpolate, max_pool2d, normalize

from handhold.modeling.layers.rotations import from_axes
from handhold.synthetic.scenes.chance import directions, log_uniform, uniform

SHADOW_CELLS, SHADOW_REACH = 80, 0.18  # a shadow map spans ± this many metres
_OCCLUSION_TAPS = [(2, 0), (-2, 1), (0, -2), (1, 3), (-4, -3), (5, -3), (-3, 6), (7, 5), (-10, 0), (2, -11)]


@dataclass(frozen=True)
class Surfaces:
    """What each pixel sees, as images (B, C, H, W) in the camera's frame."""

    position: Tensor  # 3; zero where nothing is drawn
    normal: Tensor  # 3
    albedo: Tensor  # 3, linear
    skin: Tensor  # 1; how much light scatters under the surface
    gloss: Tensor  # 1; from 0 (matt) to 1 (glazed)


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(1, keepdim=True)


def _occlusion(position: Tensor, normal: Tensor) -> Tensor:
    """The share (B, 1, H, W) of the sky that nearby surfaces hide."""
    hidden = torch.zeros_like(position[:, :1])
    for shift in _OCCLUSION_TAPS:
        towards = position.roll(shift, (2, 3)) - position
        square = _dot(towards, towards) + 1e-8
        hidden += (_dot(towards, normal) * square.rsqrt() - 0.1).relu() / (1 + square / 0.035**2)
    return avg_pool2d(hidden / len(_OCCLUSION_TAPS), 3, 1, 1)


def _sunlit(position: Tensor, casters: Tensor, light: Tensor) -> Tensor:
    """How much (B, 1, H, W) of a lamp in direction `light` (B, 3) gets past the points `casters` (B, N, 3).

    A variance shadow map. Both sets of points are measured from the middle of the scene.
    """
    frame = from_axes(-light, directions((len(light),), light.device)) / SHADOW_REACH
    casters = casters @ frame
    cell = ((casters[..., ::2] + 1) * (SHADOW_CELLS / 2)).long().clamp(0, SHADOW_CELLS - 1)
    depth = torch.ones(len(light), SHADOW_CELLS**2, device=light.device)
    depth.scatter_reduce_(1, cell[..., 1] * SHADOW_CELLS + cell[..., 0], casters[..., 1], "amin")
    depth = max_pool2d(-max_pool2d(-depth.view(-1, 1, SHADOW_CELLS, SHADOW_CELLS), 3, 1, 1), 3, 1, 1)
    moments = avg_pool2d(torch.cat([depth, depth**2], 1), 3, 1)
    seen = torch.einsum("bchw,bcd->bhwd", position, frame)
    mean, square = grid_sample(moments, seen[..., ::2], padding_mode="border", align_corners=False).unbind(1)
    variance = (square - mean**2).clamp(min=5e-4)
    lit = variance / (variance + (seen[..., 1].clamp(max=1) - mean - 0.025).relu() ** 2)
    return torch.where(seen.abs().amax(-1) < 0.95, lit, 1)[:, None]


def shade(surfaces: Surfaces, casters: Tensor, centre: Tensor) -> Tensor:
    """Linear RGB (B, 3, H, W). `casters` (B, N, 3) throw the shadows, around `centre` (B, 3)."""
    count, device, size = len(centre), centre.device, surfaces.position.shape[-2:]
    normal, skin, gloss = surfaces.normal, surfaces.skin, surfaces.gloss

    def coloured(level: Tensor) -> Tensor:
        warmth = torch.randn(count, 1, 1, 1, device=device) * level.new_tensor([0.1, 0, -0.14])[:, None, None]
        return level[:, None, None, None] * warmth.exp()

    def full(image: Tensor) -> Tensor:
        return interpolate(image, size, mode="bilinear")

    half_position, half_normal = surfaces.position[..., ::2, ::2], normal[..., ::2, ::2]
    sky = (-uniform(1, 7, (count, 1, 1, 1), device) * full(_occlusion(half_position, half_normal))).exp()
    lifted = half_position + 0.003 * half_normal - centre[:, :, None, None]
    scatter = skin * uniform(0.3, 1.2, (count, 1, 1, 1), device) * skin.new_tensor([0.35, 0.17, 0.13])[:, None, None]
    levels = torch.softmax(torch.randn(4, count, device=device) + centre.new_tensor([0, 0.7, 0, -0.5])[:, None], 0)
    up = directions((count,), device)[:, :, None, None]
    light = coloured(levels[0] + 0.02) * (1 + 0.6 * _dot(normal, up)) * sky ** (1 - scatter)
    shine = torch.zeros_like(sky)
    frontal = uniform(0, 1.2, (count, 1), device)
    sharpness = 8 * 20**gloss
    for lamp, level in enumerate(levels[1:]):
        towards = normalize(directions((count,), device) + frontal * centre.new_tensor([0, -0.4, -0.7]), dim=1)
        facing = _dot(normal, towards[:, :, None, None])
        reach = full(_sunlit(lifted, casters - centre[:, None], towards)) if lamp < 2 else sky
        light += coloured(2 * level) * ((facing + scatter).relu() / (1 + scatter)) * (reach * sky.sqrt())
        halfway = normalize(towards - centre.new_tensor([0, 0, 1]), dim=1)[:, :, None, None]
        shine += level[:, None, None, None] * _dot(normal, halfway).relu() ** sharpness * reach * (facing > 0)
    room = torch.rand(count, 1, 10, 10, device=device) ** 6
    mirrored = grid_sample(room, normal[:, :2].permute(0, 2, 3, 1), align_corners=True) * gloss**2 * 0.4
    rim = (1 + normal[:, 2:]).clamp(0, 1) ** 3 * uniform(0, 0.25, (count, 1, 1, 1), device)
    shine = (shine * (0.1 + 1.6 * gloss**2) + (mirrored + rim) * sky) * log_uniform(0.25, 1.3, (count, 1, 1, 1), device)
    uneven = interpolate(
        uniform(0.05, 0.45, (count, 1, 1, 1), device) * torch.randn(count, 1, 7, 7, device=device), size, mode="bicubic"
    ).exp()
    return (surfaces.albedo * light + shine) * uneven
