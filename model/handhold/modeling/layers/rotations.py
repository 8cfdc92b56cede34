"""Rotation matrices (..., 3, 3) that act on column vectors. Angles are radians.

These run inside the networks, where they need gradients and must export to ONNX. SciPy's `Rotation` does neither.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import normalize


def from_quaternion(quaternion: Tensor) -> Tensor:
    """From (..., 4) with w first, of any length."""
    w, x, y, z = normalize(quaternion, dim=-1).unbind(-1)
    rows = [
        *(1 - 2 * (y * y + z * z), 2 * (x * y - w * z), 2 * (x * z + w * y)),
        *(2 * (x * y + w * z), 1 - 2 * (x * x + z * z), 2 * (y * z - w * x)),
        *(2 * (x * z - w * y), 2 * (y * z + w * x), 1 - 2 * (x * x + y * y)),
    ]
    return torch.unflatten(torch.stack(rows, -1), -1, (3, 3))


def from_small_turn(turn: Tensor) -> Tensor:
    """From (..., 3): the rotation about `turn` by 2·atan(|turn| / 2), which is |turn| for small turns."""
    return from_quaternion(torch.cat([torch.ones_like(turn[..., :1]), turn / 2], -1))


def about_axis(axis: int, angle: Tensor) -> Tensor:
    """The rotation about x (0), y (1) or z (2)."""
    parts = [torch.zeros_like(angle)] * 3
    parts[axis] = torch.sin(angle / 2)
    return from_quaternion(torch.stack([torch.cos(angle / 2), *parts], -1))


def from_axes(y: Tensor, towards_z: Tensor) -> Tensor:
    """The frame whose y column runs along `y` (..., 3) and whose z column is nearest to `towards_z`."""
    y = normalize(y, dim=-1)
    x = normalize(torch.linalg.cross(y, towards_z), dim=-1)
    return torch.stack([x, y, torch.linalg.cross(x, y)], -1)


def evenly_spread(count: int) -> Tensor:
    """`count` rotations that cover all orientations evenly: a super-Fibonacci spiral (Alexa 2022)."""
    steps = torch.arange(count, dtype=torch.float64) + 0.5
    inner, outer = (steps / count).sqrt(), (1 - steps / count).sqrt()
    a, b = 2 * math.pi * steps / math.sqrt(2), 2 * math.pi * steps / 1.533751168755204
    return from_quaternion(
        torch.stack([inner * a.sin(), inner * a.cos(), outer * b.sin(), outer * b.cos()], -1)
    ).float()
