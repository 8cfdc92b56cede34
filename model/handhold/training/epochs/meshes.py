"""A model's meshes on the training device, and which of them each pixel shows."""

import numpy as np
import torch
from torch import Tensor, nn

from handhold.bundle.hand_model import HandModel
from handhold.bundle.templates import Template
from handhold.published_symmetries import published_turns
from handhold.synthetic.scenes.raster import rasterize

HAND_VERTICES = 778


class Meshes(nn.Module):
    regressor: Tensor  # (21, 778)
    hand_faces: Tensor
    vertices: Tensor  # (objects, 1000, 3)
    faces: Tensor  # (objects, F, 3), padded with faces of no area
    corners: Tensor  # (objects, 8, 3)
    turns: Tensor  # (objects, 2, 3, 3)

    def __init__(self, hand: HandModel, templates: list[Template]) -> None:
        super().__init__()
        most = max(len(template.faces) for template in templates)
        arrays = {
            "regressor": hand.regressor,
            "hand_faces": hand.faces,
            "vertices": np.stack([template.vertices for template in templates]),
            "faces": np.stack([np.pad(t.faces, ((0, most - len(t.faces)), (0, 0))) for t in templates]),
            "corners": np.stack([template.corners for template in templates]),
            "turns": np.stack([published_turns(template.name) for template in templates]),
        }
        for name, array in arrays.items():
            tensor = torch.tensor(array)
            self.register_buffer(name, tensor.float() if tensor.is_floating_point() else tensor.long(), False)

    def posed(self, number: Tensor, rotation: Tensor, translation: Tensor) -> Tensor:
        """The objects' vertices (B, 1000, 3)."""
        return self.vertices[number] @ rotation.mT + translation[:, None]

    @torch.no_grad()
    def seen_vertices(self, pixels: Tensor, depths: Tensor, number: Tensor, size: int) -> Tensor:
        """For each pixel (B, size, size), the nearest vertex of the surface that it shows, or −1.

        `pixels` (B, 1778, 2) and `depths` (B, 1778, 1) are of the hand's vertices, then the object's.
        """
        count, vertices = pixels.shape[:2]
        images = torch.arange(count, device=pixels.device)
        faces = torch.cat([self.hand_faces.expand(count, -1, -1), self.faces[number] + HAND_VERTICES], 1)
        faces = (faces + vertices * images[:, None, None]).flatten(0, 1)
        screen, both_sides = torch.cat([pixels, depths], 2).flatten(0, 1), torch.cat([faces, faces.flip(1)])
        covered, corners, weights = rasterize(screen, both_sides, images.repeat_interleave(vertices), count, size)
        seen = torch.full((count * size * size,), -1, device=pixels.device)
        seen[covered] = corners.gather(0, weights.max(0, keepdim=True).indices)[0] % vertices
        return seen.view(count, size, size)
