"""Soft tissue, which skinning lacks: the muscles of the thumb and palm, knuckles, and uneven fat."""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from handhold.synthetic.scenes.chance import uniform
from handhold.synthetic.scenes.rig import Rig

# On the flat hand, in millimetres: x, y, z, radius, and the least and greatest swelling.
_BULGES = [
    (-24, 28, -22, 22, -1, 6),  # the ball of the thumb
    (-42, 55, 0, 18, -1, 6),  # the web between thumb and index
    (-62, 55, -18, 26, -0.5, 2.5),  # the thumb
    (30, 32, -14, 24, -1, 4.5),  # the heel of the hand
    (0, 45, 18, 32, -1.5, 3),  # the back
    (0, -30, 0, 40, -3, 4),  # the wrist
    (0, -140, -20, 90, -4, 7),  # the forearm
    *((x, y, 12, 8, 0, 3) for x, y in [(-27, 84), (0, 84), (20, 77), (39, 66)]),  # the knuckles
]


def fleshed(rig: Rig, skin: Tensor, normals: Tensor) -> tuple[Tensor, Tensor]:
    """Posed vertices (B, V, 3), swollen at random along their `normals`, and the new surface's normals."""
    count, device = len(skin), skin.device
    centres, radii, least, most = (skin.new_tensor(_BULGES) / 1000).split([3, 1, 1, 1], 1)
    bumps = (-(torch.cdist(centres, rig.vertices) / radii).square()).exp()
    swelling = torch.lerp(least.T, most.T, uniform(0, 1, (count, len(bumps)), device)) @ bumps
    waves = rig.vertices @ (90 * torch.randn(count, 3, 4, device=device)) + uniform(0, 7, (count, 1, 4), device)
    skin = skin + (swelling + 0.0003 * waves.sin().sum(2))[..., None] * normals
    a, b, c = skin[:, rig.faces].unbind(2)
    areas = torch.linalg.cross(b - a, c - a).repeat_interleave(3, 1)
    return skin, normalize(torch.zeros_like(skin).index_add_(1, rig.faces.flatten(), areas), dim=2)
