"""Augmentation: virtual cameras that crop scenes as serving crops photographs, and changes of colour and quality.

Batches of scenes are tensors on the training device. Photographs are arrays of bytes, which suit OpenCV.
"""

from dataclasses import dataclass

import cv2
import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor
from torch.nn.functional import grid_sample, normalize

from handhold.arrays import Floats, Pixels
from handhold.modeling.layers.rotations import about_axis, from_axes
from handhold.synthetic.scenes.chance import chance, uniform
from handhold.synthetic.scenes.raster import cell_places, on_plane

LEAST_HAND_RADIUS = 0.055  # metres; a hand that is seen end on still gets a crop of a hand's size


@dataclass(frozen=True)
class ColourJitter:
    """Ranges of factors, which are drawn evenly in their logarithms."""

    saturation: tuple[float, float]
    exposure: tuple[float, float]
    gamma: tuple[float, float]
    grey_share: float
    tint: float  # the standard deviation of each entry of the colour matrix

    def draw(self, rng: Generator, count: int, strength: float = 1.0) -> tuple[Floats, Floats]:
        """Colour matrices (N, 3, 3), and the exponents (N,) that follow them. A `strength` of 0 changes nothing."""
        saturation, exposure, gamma = (
            np.exp(strength * rng.uniform(np.log(low), np.log(high), (count, 1, 1)))
            for low, high in (self.saturation, self.exposure, self.gamma)
        )
        saturation *= rng.random((count, 1, 1)) > self.grey_share * strength
        tint = self.tint * strength * rng.standard_normal((count, 3, 3))
        return (saturation * (np.eye(3) - 1 / 3) + 1 / 3 + tint) * exposure, gamma.ravel()


SCENE_COLOURS = ColourJitter((0.6, 1.45), (0.6, 1.3), (0.75, 1.45), grey_share=0.015, tint=0.025)
PHOTOGRAPH_COLOURS = ColourJitter((0.55, 1.5), (0.6, 1.35), (0.6, 1.6), grey_share=0.05, tint=0.03)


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
    return centre, radius.maximum(LEAST_HAND_RADIUS / joints[..., 2].mean(1)), direction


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


def to_crop(points: Tensor, depth: Tensor, tan: Tensor) -> Tensor:
    """As `View.to_crop`, for points (B, N, 3) in the frames of B crops."""
    return torch.cat([on_plane(points), points[..., 2:] / depth[:, None, None] - 1], 2) / tan[:, None, None]


def cut(images: Tensor, grid: Tensor) -> Tensor:
    """Crops from 0 to 1 of uint8 `images`, each with its own exposure, white balance, contrast and saturation."""
    count, device = len(images), images.device
    crops = grid_sample(images.float(), grid, align_corners=False)
    drawn = SCENE_COLOURS.draw(np.random.default_rng(int(torch.randint(2**62, ()))), count)
    mix, gamma = (torch.tensor(values, dtype=torch.float32).to(device, non_blocking=True) for values in drawn)
    crops = (mix / 255 @ crops.flatten(2)).view_as(crops).clamp(0, 1) ** gamma.view(-1, 1, 1, 1)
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


def recoloured(rng: Generator, pixels: Pixels, strength: float = 1.0) -> Pixels:
    """With another exposure, white balance, saturation and contrast; sometimes in grey."""
    (mix,), (gamma,) = PHOTOGRAPH_COLOURS.draw(rng, 1, strength)
    curve = (255 * (np.arange(256) / 255) ** gamma + 0.5).astype(np.uint8)
    return np.asarray(cv2.LUT(cv2.transform(pixels, mix), curve), np.uint8)


def log_uniform(rng: Generator, low: float, high: float) -> float:
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def degraded(rng: Generator, pixels: Pixels) -> Pixels:
    """Sometimes blurred, smeared, noisy or compressed."""
    image: cv2.typing.MatLike = pixels
    if rng.random() < 0.25:
        image = cv2.GaussianBlur(image, (0, 0), log_uniform(rng, 0.4, 1.6), sigmaY=log_uniform(rng, 0.4, 1.6))
    if rng.random() < 0.15:
        noise = rng.integers(-(level := int(rng.integers(2, 14))), level + 1, pixels.shape, np.int16)
        image = cv2.add(image, noise, dtype=cv2.CV_8U)
    if rng.random() < 0.3:
        file = cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, int(rng.integers(25, 90))])[1]
        image = np.asarray(cv2.imdecode(file, cv2.IMREAD_COLOR))
    return np.asarray(image, np.uint8)
