"""What a real camera does to a picture: motion, defocus, noise, sharpening and lost colour detail."""

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, conv2d, grid_sample, interpolate, pad

from handhold.synthetic.scenes.chance import chance, directions, log_uniform, uniform
from handhold.synthetic.scenes.raster import cell_places


def _filter(images: Tensor, kernels: Tensor) -> Tensor:
    """Convolve each of `images` (B, C, H, W) with its own kernel (B, C or 1, K, K)."""
    count, channels = images.shape[:2]
    padded = pad(images, [kernels.shape[-1] // 2] * 4, mode="replicate").flatten(0, 1)[None]
    weights = kernels.expand(-1, channels, -1, -1).flatten(0, 1)[:, None]
    return conv2d(padded, weights, groups=count * channels).view_as(images)


def _gaussians(along: Tensor, across: Tensor, reach: int) -> Tensor:
    """Kernels (B, 1, K, K) with these deviations (B,) in pixels, each turned at random."""
    steps = torch.arange(-reach, reach + 1.0, device=along.device)
    angle = uniform(0, torch.pi, (len(along), 1, 1), along.device)
    a, b = steps * angle.cos() + steps[:, None] * angle.sin(), steps[:, None] * angle.cos() - steps * angle.sin()
    kernels = (-0.5 * ((a / along[:, None, None]) ** 2 + (b / across[:, None, None]) ** 2)).exp()
    return (kernels / kernels.sum((1, 2), keepdim=True))[:, None]


def _smeared(images: Tensor) -> Tensor:
    """Motion blur: the mean of copies along a short path that slides and turns."""
    count, device, taps = len(images), images.device, 8
    slide = directions((count,), device)[:, :2] * log_uniform(2.5, 17, (count, 1), device) * 2 / images.shape[-1]
    turn = torch.randn(count, device=device) * 0.6 * slide.norm(dim=1)
    x, y = cell_places(images.shape[-1], device).unbind(2)
    flow = slide[:, None, None] + turn[:, None, None, None] * torch.stack([-y, x], 2)
    total, still = torch.zeros_like(images), torch.stack([x, y], 2)
    for tap in range(taps):
        total += grid_sample(
            images, still + (2 * tap / (taps - 1) - 1) * flow, padding_mode="border", align_corners=False
        )
    return total / taps


def photograph(foreground: Tensor, coverage: Tensor, background: Tensor) -> Tensor:
    """Display RGB (B, 3, H, W) from 0 to 1, from linear layers and the foreground's coverage (B, 1, H, W)."""
    count, device = len(foreground), foreground.device

    def sometimes(probability: float, low: float, high: float) -> Tensor:
        return chance(probability, (count, 1, 1, 1), device) * uniform(low, high, (count, 1, 1, 1), device)

    layer = torch.cat([foreground * coverage, coverage], 1)
    moving = count * 9 // 20  # scenes come in random order
    if moving:
        layer[:moving] = _smeared(layer[:moving])
    image = layer[:, :3] + (1 - layer[:, 3:]) * background
    image = torch.lerp(image, 1.2 * image / (0.6 + image), sometimes(0.5, 0, 1)).clamp(0, 1.3).sqrt()
    grain = torch.randn_like(image) * 0.6 + torch.randn_like(image[:, :1])
    image = image + grain * log_uniform(0.001, 0.04, (count, 1, 1, 1), device)
    blur = log_uniform(0.45, 2.4, (count,), device)
    kernels = _gaussians(blur, blur * uniform(0.8, 1, (count,), device), 3)
    kernels = kernels + sometimes(0.4, 0, 1.5) * (kernels - _gaussians(2 * blur, 2 * blur, 3))
    # A random filter for each channel changes the amplitude spectrum, where renders differ most from photographs.
    ripple = torch.randn(count, 3, 7, 7, device=device) * sometimes(0.3, 0, 0.02)
    image = _filter(image, kernels + ripple - ripple.mean((2, 3), keepdim=True))
    grey = image.mean(1, keepdim=True)
    bled = interpolate(avg_pool2d(image - grey, 3), image.shape[-2:], mode="bilinear")
    return torch.lerp(image, grey + bled, sometimes(0.7, 0.5, 1)).clamp(0, 1)
