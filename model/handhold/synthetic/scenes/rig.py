"""A skinned right arm. At rest the hand is flat, in the wrist's frame: y to the fingers, z out of the back; metres."""

from dataclasses import dataclass, fields
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from handhold.modeling.layers.rotations import about_axis

PALM, FOREARM, UPPER_ARM, RING_METACARPAL, LITTLE_METACARPAL = range(5)
FINGERS = slice(5, 20)  # thumb, index, middle, ring, little: three bones each, from the base
BONE_PARENTS = (-1, 0, 1, 0, 0, 0, 5, 6, 0, 8, 9, 0, 11, 12, 3, 14, 15, 4, 17, 18)
BONES = len(BONE_PARENTS)
RIG_FILE = Path(__file__).with_name("rig.npz")


@dataclass(frozen=True)
class Build:
    """The shapes of B hands."""

    blend: Tensor  # (B, S) weights of the blend shapes
    stretch: Tensor  # (B, 20, 3) each bone's scale along its own axes


@dataclass(frozen=True)
class Rig:
    vertices: Tensor  # (V, 3)
    normals: Tensor  # (V, 3)
    faces: Tensor  # (F, 3)
    weights: Tensor  # (V, 20)
    pivots: Tensor  # (20, 3)
    axes: Tensor  # (20, 3, 3) columns: across the bone, along it, out of its back
    vertex_blends: Tensor  # (S, V, 3)
    pivot_blends: Tensor  # (S, 20, 3)
    nails: Tensor  # (V,) 1 on a fingernail
    mesh_indices: Tensor  # (778,) the vertices that make the served mesh, in MANO's order
    regressor: Tensor  # (21, 778)

    @staticmethod
    def load(path: Path, device: torch.device | str = "cpu") -> "Rig":
        with np.load(path) as arrays:
            return Rig(**{name: torch.from_numpy(arrays[name]).to(device) for name in arrays})

    def save(self, path: Path) -> None:
        np.savez_compressed(path, **{field.name: getattr(self, field.name).numpy() for field in fields(self)})

    def bones(self, angles: Tensor, build: Build) -> Tensor:
        """Each bone's affine map (B, 20, 3, 4) from rest to posed.

        `angles` (B, 20, 3) are flexion towards the palm, twist about the bone, and spread towards the thumb.
        """
        flex, twist, spread = angles.unbind(-1)
        local = self.axes @ about_axis(2, spread) @ about_axis(0, -flex) @ about_axis(1, twist) @ self.axes.mT
        stretch = (self.axes * build.stretch[:, :, None]) @ self.axes.mT
        pivots = (self.pivots + torch.einsum("bs,sjc->bjc", build.blend, self.pivot_blends))[..., None]
        turns: list[Tensor] = []
        maps: list[Tensor] = []
        for bone, parent in enumerate(BONE_PARENTS):
            turn, pivot = local[:, bone], pivots[:, bone]
            place = pivot
            if parent >= 0:
                turn, place = turns[parent] @ turn, maps[parent][..., :3] @ pivot + maps[parent][..., 3:]
            linear = turn @ stretch[:, bone]
            turns.append(turn)
            maps.append(torch.cat([linear, place - linear @ pivot], -1))
        return torch.stack(maps, 1)

    def skin(self, angles: Tensor, build: Build, which: Tensor | slice = slice(None)) -> tuple[Tensor, Tensor]:
        """Posed positions and approximate normals, both (B, len(which), 3)."""
        maps = (self.weights[which] @ self.bones(angles, build).flatten(2)).unflatten(2, (3, 4))
        rest = self.vertices[which] + torch.einsum("bs,svc->bvc", build.blend, self.vertex_blends[:, which])
        positions = (maps[..., :3] * rest[:, :, None]).sum(-1) + maps[..., 3]
        return positions, (maps[..., :3] * self.normals[which][:, None]).sum(-1)
