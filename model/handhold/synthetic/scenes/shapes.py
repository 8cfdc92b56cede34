"""The things in a scene: the known objects first, then made-up shapes that stand for everything else."""

from dataclasses import dataclass, fields
from pathlib import Path

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True)
class Shapes:
    """N meshes padded to one size, in metres. Padding faces are (0, 0, 0)."""

    vertices: Tensor  # (N, V, 3)
    normals: Tensor  # (N, V, 3)
    uv: Tensor  # (N, V, 2) from 0 to 1, with v down
    faces: Tensor  # (N, F, 3)
    patches: Tensor  # (N, V) each vertex's surface patch
    patch_centres: Tensor  # (N, P, 3)

    @staticmethod
    def load(path: Path, device: torch.device) -> "Shapes":
        with np.load(path) as arrays:
            tensors = {name: torch.from_numpy(arrays[name]).to(device) for name in arrays}
        return Shapes(**{name: t.float() if t.is_floating_point() else t.long() for name, t in tensors.items()})

    def save(self, path: Path) -> None:
        tensors = {field.name: getattr(self, field.name) for field in fields(self)}
        np.savez_compressed(
            path, **{n: (t.half() if t.is_floating_point() else t.int()).numpy() for n, t in tensors.items()}
        )


def is_for_testing(shape: int, known: int) -> bool:
    """The shape stage never sees the first `known` shapes, which are the known objects, nor every 16th of the rest."""
    return shape < known or (shape - known) % 16 == 0
