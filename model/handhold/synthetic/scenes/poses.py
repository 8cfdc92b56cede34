"""Random hand shapes and poses, within the limits of real joints. Angles as in `Rig.bones`."""

from functools import partial

import torch
from torch import Tensor

from handhold.synthetic.scenes.chance import chance, uniform
from handhold.synthetic.scenes.rig import BONES, FINGERS, FOREARM, LITTLE_METACARPAL, RING_METACARPAL, UPPER_ARM, Build

BLENDS = 4
SMALL_SHARE = 0.1  # of the hands, which are down to a child's size
FLEX, TWIST, SPREAD = range(3)
# The lowest and highest flexion, twist and spread of each of a finger's three bones.
_THUMB_LIMITS = [
    [(-0.35, 1.05), (-0.7, 0.25), (-0.5, 0.6)],
    [(-0.3, 0.9), (-0.15, 0.15), (-0.25, 0.25)],
    [(-0.5, 1.3), (0, 0), (0, 0)],
]
_FINGER_LIMITS = [
    [(-0.4, 1.55), (-0.12, 0.12), (-0.35, 0.4)],
    [(-0.08, 1.85), (0, 0), (0, 0)],
    [(-0.15, 1.3), (0, 0), (0, 0)],
]
_SPREAD_AT_REST = (0.0, 0.03, -0.12, -0.2, -0.42)  # how far each flat finger fans out from parallel


def finger_limits(device: torch.device) -> tuple[Tensor, Tensor]:
    """The lowest and highest angles (15, 3) of the finger bones."""
    limits = torch.tensor(_THUMB_LIMITS + 4 * _FINGER_LIMITS, device=device)
    limits[::3, SPREAD] -= 0.6 * limits.new_tensor(_SPREAD_AT_REST)[:, None]
    return limits[..., 0], limits[..., 1]


def random_builds(count: int, device: torch.device) -> Build:
    def normal(*shape: int) -> Tensor:
        return torch.randn(count, *shape, device=device).clamp(-2.2, 2.2)

    log_stretch = 0.015 + 0.055 * normal(1, 1) + 0.018 * normal(BONES, 1)
    log_stretch -= chance(SMALL_SHARE, (count, 1, 1), device) * uniform(0.05, 0.25, (count, 1, 1), device)
    log_stretch = log_stretch.repeat(1, 1, 3)
    log_stretch[:, :, ::2] += 0.045 * normal(1, 1) - 0.035
    log_stretch[:, FINGERS, ::2] += 0.05 * normal(1, 1)
    log_stretch[:, FINGERS, 1] += 0.025 * normal(1)
    log_stretch[:, FOREARM : UPPER_ARM + 1, ::2] += 0.06 * normal(1, 1)
    return Build(uniform(-0.7, 0.9, (count, BLENDS), device), log_stretch.exp())


def _between(count: int, device: torch.device, low: float, high: float, width: int = 1) -> Tensor:
    return uniform(low, high, (count, width), device)


def _assemble(thumb: Tensor, knuckles: Tensor, middles: Tensor, fan: Tensor) -> Tensor:
    """Whole poses (B, 20, 3) from the thumb's angles (B, 3, 3), and the others' flexions (B, 4) and fanning (B, 1)."""
    count, device = len(thumb), thumb.device
    fingers = torch.zeros(count, 5, 3, 3, device=device)
    fingers[:, 0] = thumb
    fingers[:, 1:, 0, FLEX] = knuckles
    fingers[:, 1:, 1, FLEX] = middles
    fingers[:, 1:, 2, FLEX] = middles * uniform(0.2, 0.75, (count, 1), device) + 0.08 * torch.randn_like(middles)
    loose = (1 - knuckles / 1.5).clamp(0.1, 1)
    spread = fan * fan.new_tensor([0.2, 0.0, -0.17, -0.42]) + 0.06 * torch.randn_like(knuckles)
    fingers[:, 1:, 0, SPREAD] = spread * loose - fan.new_tensor(_SPREAD_AT_REST[1:]) * 0.85
    fingers[:, 1:, 0, TWIST] = 0.04 * torch.randn_like(knuckles)
    angles = torch.zeros(count, BONES, 3, device=device)
    angles[:, FINGERS] = fingers.flatten(1, 2).clamp(*finger_limits(device))
    cup = uniform(-0.03, 0.1, (count,), device) + 0.06 * knuckles[:, 3]
    angles[:, RING_METACARPAL, FLEX], angles[:, LITTLE_METACARPAL, FLEX] = cup / 2, cup
    return angles


def _thumb(opposed: Tensor, lifted: Tensor, curl: Tensor) -> Tensor:
    """Thumb angles (B, 3, 3). Each argument (B,) runs from 0 to 1: across the palm, away from it, and bent."""
    angles = 0.09 * torch.randn(len(curl), 3, 3, device=curl.device)
    angles[:, 0, FLEX] += -0.2 + opposed
    angles[:, 0, SPREAD] += -0.4 + 0.85 * lifted
    angles[:, 0, TWIST] += -0.5 * opposed
    angles[:, 1, FLEX] += -0.1 + 0.8 * curl
    angles[:, 2, FLEX] += -0.08 + 1.1 * curl + 0.15 * torch.randn_like(curl)
    return angles


def grasp_poses(count: int, device: torch.device) -> Tensor:
    """Hands about to close on something: the thumb faces fingers that curl together."""
    between = partial(_between, count, device)
    ramp = torch.tensor([-0.5, -0.15, 0.2, 0.5], device=device)
    closed = between(0, 1) ** 1.5
    knuckles = between(-0.17, 0.42) + 0.5 * closed + ramp * between(-0.1, 0.7) + between(-0.12, 0.12, 4)
    middles = between(0.1, 0.55) + 0.65 * closed * between(0, 1) + ramp * between(-0.35, 0.25) + between(-0.12, 0.12, 4)
    tucked = chance(0.15, (count, 1), device) & (ramp > between(-0.4, 0.4))
    knuckles, middles = knuckles + tucked * between(0.1, 0.6), middles + tucked * between(0.5, 1.0)
    thumb = _thumb(between(0.55, 1.15)[:, 0], between(0.2, 0.85)[:, 0], between(0.15, 0.85)[:, 0] ** 2)
    return _assemble(thumb, knuckles, middles, between(0, 1.1))


def free_poses(count: int, device: torch.device) -> Tensor:
    """Gestures: open hands, fists, counting, pointing, and everything between."""
    between = partial(_between, count, device)
    folded = (between(0, 1, 4) < between(-0.3, 1.1)).float()
    together = (between(-0.1, 1) + between(-0.2, 0.2, 4)).clamp(0, 1)
    curl = torch.where(chance(0.6, (count, 1), device), folded * between(0.75, 1) + between(0, 0.08, 4), together)
    knuckles = curl * between(0.65, 1.45) + between(-0.12, 0.3) + between(-0.1, 0.1, 4)
    middles = curl * between(1.1, 1.8) + between(0, 0.2) + between(-0.05, 0.08, 4)
    across = (between(-0.3, 0.8) + 0.5 * curl.mean(1, keepdim=True)).clamp(0, 1.1)[:, 0]
    thumb = _thumb(0.85 * across, between(0, 1)[:, 0] * (1 - 0.45 * across), across * between(0.2, 1.1)[:, 0])
    return _assemble(thumb, knuckles, middles, between(-0.1, 1.5))


def closed_poses(count: int, device: torch.device) -> Tensor:
    """Fingers that lie together, either flat or in a tight fist. The thumb is straight: along them, or held out."""
    between = partial(_between, count, device)
    fist = chance(0.5, (count, 1), device)
    knuckles = torch.where(fist, between(1.05, 1.55), between(-0.2, 0.35)) + between(-0.06, 0.06, 4)
    middles = torch.where(fist, between(1.45, 1.85), between(-0.08, 0.15)) + between(-0.04, 0.04, 4)
    along = chance(0.65, (count,), device) & ~fist[:, 0]
    opposed, lifted = torch.where(along, between(0.1, 0.5).T, between(-0.15, 0.35).T)[0], between(0, 1)[:, 0]
    thumb = _thumb(opposed, torch.where(along, 0.25 * lifted - 0.1, 0.3 + 0.7 * lifted), between(-0.3, 0.2)[:, 0])
    return _assemble(thumb, knuckles, middles, between(-0.45, 0.2))


def crossed_poses(count: int, device: torch.device) -> Tensor:
    """The straight middle finger lies across the back of the index."""
    angles = free_poses(count, device)
    fingers = angles[:, FINGERS].unflatten(1, (5, 3))
    fingers[:, 1:3, :, FLEX] = uniform(0, 0.12, (count, 2, 3), device)
    fingers[:, 1, 0, FLEX] += uniform(0.25, 0.4, (count,), device)
    fingers[:, 1:3, 0, SPREAD] = angles.new_tensor([-0.25, 0.35]) + 0.04 * torch.randn(count, 2, device=device)
    return angles


def pinch_poses(finger: Tensor) -> Tensor:
    """Hands about to pinch: the thumb is opposed, and one `finger` (B,), from 1 to 4, is bent towards it."""
    count, device = len(finger), finger.device
    angles, rows = free_poses(count, device), torch.arange(count, device=device)
    fingers = angles[:, FINGERS].unflatten(1, (5, 3))
    fingers[:, 1:, :, FLEX] *= torch.where(chance(0.7, (count, 1, 1), device), 0.25, 1)  # the others are mostly open
    fingers[:, 0] = _thumb(0.35 + 0.15 * finger, uniform(0.3, 0.9, (count,), device), uniform(0, 0.6, (count,), device))
    curl = uniform(0.3, 1.2, (count,), device)
    fingers[rows, finger, :, FLEX] = torch.stack([1.4 - 0.75 * curl, curl, 0.5 * curl], 1)
    return angles


def with_arm(angles: Tensor) -> Tensor:
    """The same hands with a random wrist and elbow. A working wrist is bent back, and towards the little finger."""
    angles = angles.clone()
    noise = torch.randn(len(angles), 2, 3, device=angles.device).clamp(-2.3, 2.3)
    angles[:, FOREARM] = noise[:, 0] * noise.new_tensor([0.36, 0.25, 0.25]) + noise.new_tensor([0.46, 0.0, 0.15])
    angles[:, UPPER_ARM] = noise[:, 1] * 0.4
    return angles
