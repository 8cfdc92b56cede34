"""How a bundle stores weights: large matrices in eight bits, with a scale for each row. They run in float32."""

from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor

SCALE = ".scale"  # what a packed matrix's name gains to name its scales
LEAST_PACKED = 30_000  # weights; smaller matrices save little, and lie in the early layers, where rounding hurts most
State = dict[str, Tensor]


def packed(state: State, least: int = LEAST_PACKED) -> State:
    stored = dict(state)
    for name, value in state.items():
        if name.endswith("weight") and value.numel() >= least:
            scale = value.float().abs().amax(tuple(range(1, value.ndim)), keepdim=True).clamp(min=1e-12) / 127
            stored |= {name: (value / scale).round().to(torch.int8), name + SCALE: scale}
    return stored


def unpacked(stored: State) -> State:
    return {
        name: value * stored[name + SCALE] if value.dtype == torch.int8 else value
        for name, value in stored.items()
        if name.removesuffix(SCALE) == name or name.removesuffix(SCALE) not in stored
    }


def read_weights(path: Path, prefix: str = "network.") -> State:
    """Those of a bundle's or a training run's tensors whose names have `prefix`, without it."""
    state = unpacked(load_file(path))
    return {name.removeprefix(prefix): value for name, value in state.items() if name.startswith(prefix)}
