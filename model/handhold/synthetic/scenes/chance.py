"""Random draws from PyTorch's global generator."""

import math

import torch
from torch import Tensor

from handhold.modeling.layers.rotations import from_quaternion


def uniform(low: float, high: float, shape: tuple[int, ...], device: torch.device) -> Tensor:
    return torch.empty(shape, device=device).uniform_(low, high)


def log_uniform(low: float, high: float, shape: tuple[int, ...], device: torch.device) -> Tensor:
    return uniform(math.log(low), math.log(high), shape, device).exp()


def chance(probability: float, shape: tuple[int, ...], device: torch.device) -> Tensor:
    return torch.rand(shape, device=device) < probability


def directions(shape: tuple[int, ...], device: torch.device) -> Tensor:
    """Unit vectors (*shape, 3)."""
    return torch.nn.functional.normalize(torch.randn(*shape, 3, device=device), dim=-1)


def rotations(count: int, device: torch.device) -> Tensor:
    return from_quaternion(torch.randn(count, 4, device=device))
