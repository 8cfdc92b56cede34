"""Decide what each scene holds and where: the hand, the thing it handles, props, and the camera."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import normalize

from handhold.modeling.layers.rotations import about_axis, from_axes, from_small_turn
from handhold.synthetic.scenes.chance import chance, directions, log_uniform, rotations, uniform
from handhold.synthetic.scenes.flesh import fleshed
from handhold.synthetic.scenes.grasps import Grasps, mirror_signs
from handhold.synthetic.scenes.library import Library
from handhold.synthetic.scenes.poses import with_arm
from handhold.synthetic.scenes.rig import FINGERS, FOREARM, Build

GRASP, REACH, BARE, THING, EMPTY, PHOTO = range(6)
# A PHOTO is a real hand whose side and projected joints are known. Two more kinds are never rendered.
TAUGHT, UNPOSED = 6, 7  # a real hand with a teacher's mesh; one of which only the circle and direction are known
MIX = (0.63, 0.1, 0.15, 0.055, 0.03, 0.035)
FIRST_PERSON_SHARE = 0.15  # of the scenes, in which the arm comes from beside the camera
FAR_SHARE, FARTHEST = 0.15, 5.0  # of the wide scenes; times their usual distance
THINGS = 4  # the handled thing, two props, and a torso or head


@dataclass(frozen=True)
class Layout:
    """B scenes in the frame of a camera that looks at the middle of a square image."""

    kind: Tensor  # (B,)
    tan: Tensor  # (B,) of half the field of view
    centre: Tensor  # (B, 3) of the hand and the handled thing
    left: Tensor  # (B,)
    skin: Tensor  # (B, V, 3) the rig's vertices
    skin_normals: Tensor  # (B, V, 3)
    present: Tensor  # (B, THINGS)
    shape: Tensor  # (B, THINGS)
    scale: Tensor  # (B, THINGS)
    rotation: Tensor  # (B, THINGS, 3, 3)
    translation: Tensor  # (B, THINGS, 3)


def _upright(count: int, lean: float, device: torch.device) -> Tensor:
    """Rotations that point z roughly up the image, seen from the side or from above."""
    spin = about_axis(2, uniform(-torch.pi, torch.pi, (count,), device))
    tilt = about_axis(0, torch.pi / 2 + uniform(-0.4, 0.9, (count,), device))
    return from_small_turn(lean * torch.randn(count, 3, device=device)) @ tilt @ spin


def _viewpoint(hand_centre: Tensor, arm: Tensor, bare: Tensor) -> Tensor:
    """A rotation to the camera that seldom looks straight down the arm or hides the hand behind its object."""
    count, device, tries = len(arm), arm.device, 3
    standing = _upright(count * tries, 0.3, device).unflatten(0, (count, tries))
    raised = from_axes(arm, directions((count,), device)) @ about_axis(0, arm.new_tensor(torch.pi / 2))
    standing = torch.where(bare[:, None, None, None], standing @ raised.mT[:, None], standing)
    anyhow = rotations(count * tries, device).unflatten(0, (count, tries))
    options = torch.where(chance(0.4, (count, 1, 1, 1), device), standing, anyhow)
    depth_axis = options[:, :, 2]
    towards_the_camera = -(depth_axis * arm[:, None]).sum(2)
    first_person = chance(FIRST_PERSON_SHARE, (count, 1), device)
    down_the_arm = torch.where(first_person, (towards_the_camera - 0.65).abs(), (towards_the_camera - 0.55).relu())
    hidden = ((depth_axis * normalize(hand_centre, dim=1)[:, None]).sum(2) - 0.5).relu()
    best = (torch.rand(count, tries, device=device) + 1.6 * down_the_arm + 0.4 * hidden).argmin(1)
    return options[torch.arange(count, device=device), best]


def _hands(library: Library, grasps: Grasps, kind: Tensor) -> tuple[Tensor, Tensor]:
    """The arm's vertices and normals (B, V, 3) in the frame of the handled thing."""
    count, device = len(kind), kind.device
    reach, bare = (kind == REACH)[:, None, None], (kind == BARE)[:, None, None]
    angles = grasps.angles.clone()
    angles[:, FINGERS] += 0.07 * uniform(0, 1, (count, 1, 1), device) ** 2 * torch.randn_like(angles[:, FINGERS])
    angles[:, FINGERS, :1] *= torch.where(reach, uniform(0.4, 1.1, (count, 1, 1), device), 1)
    gestures = library.gestures[torch.randint(len(library.gestures), (count,), device=device)]
    gestures = with_arm(torch.where(chance(0.2, (count, 1, 1), device), angles, gestures))
    skin, normals = library.rig.skin(torch.where(bare, gestures, angles), Build(grasps.blend, grasps.stretch))
    skin, normals = fleshed(library.rig, skin, normals)
    turn = mirror_signs(grasps.left).mT * grasps.rotation.mT
    skin = skin @ turn + grasps.translation[:, None]
    back = normalize(grasps.translation - skin[:, library.rig.nails > 0.5].mean(1), dim=1)
    away = normalize(back + 0.6 * normalize(grasps.translation, dim=1) + 0.4 * directions((count,), device), dim=1)
    return skin + reach * away[:, None] * uniform(0.025, 0.2, (count, 1, 1), device), normals @ turn


def _props(library: Library, kind: Tensor, centre: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Presence, shape, scale, rotation and translation of the things (B, THINGS − 1) that nobody handles."""
    count, device, known = len(kind), kind.device, len(library.names)
    size = (count, THINGS - 1)
    present = torch.rand(size, device=device) < centre.new_tensor([0.55, 0.4, 0.4])
    often = min(1, known / 16) * centre.new_tensor([0.75, 0.6, 0])  # a prop is seldom a twin of the handled thing
    real = (torch.rand(size, device=device) < often) & (kind != EMPTY)[:, None]
    real &= ((kind != BARE) & (kind != PHOTO) | chance(0.3, (count,), device))[:, None]
    shape = torch.where(
        real,
        torch.randint(known, size, device=device),
        torch.randint(known, len(library.shapes.faces), size, device=device),
    )
    scale = torch.where(real, 1, log_uniform(0.8, 2, size, device))
    scale[:, -1] = uniform(2, 4.5, (count,), device)
    offset = 0.13 * torch.randn(*size, 3, device=device)
    aside = offset[..., :2].norm(dim=2)
    offset[..., 2] = uniform(0.17, 0.5, size, device) - (aside > 0.2) * (kind == GRASP)[:, None] * uniform(
        0, 0.3, size, device
    )
    offset[..., 2] += 0.15 * (kind == BARE)[:, None]
    in_front = chance(0.45, (count, 1), device) & (centre[:, 2:] > 0.6) & (kind == GRASP)[:, None]
    beside = normalize(offset[:, 1, :2], dim=1) * uniform(0.1, 0.2, (count, 1), device)
    offset[:, 1] = torch.where(
        in_front, torch.cat([beside, uniform(-0.27, -0.17, (count, 1), device)], 1), offset[:, 1]
    )
    offset[:, -1] = offset[:, -1] * 1.6 + centre.new_tensor([0, 0, 0.45])
    stands = chance(0.6, (*size, 1, 1), device)
    rotation = torch.where(
        stands,
        _upright(count * size[1], 0.1, device).unflatten(0, size),
        rotations(count * size[1], device).unflatten(0, size),
    )
    return present & (kind != PHOTO)[:, None], shape, scale, rotation, centre[:, None] + offset


def lay_out(
    library: Library, count: int, mix: tuple[float, ...] = MIX, grasps: Grasps | None = None, widest: float = 1.0
) -> Layout:
    """Random scenes, with the kinds GRASP to PHOTO in the shares of `mix`, and random or given grasps.

    With `widest` above 1, they are more like everyday photographs: their field of view is up to so many times the
    usual one, and some are far away.
    """
    device, rig = library.device, library.rig
    kind = torch.multinomial(torch.tensor(mix, device=device), count, replacement=True)
    grasps = grasps or library.grasps[torch.randint(len(library.grasps), (count,), device=device)]
    skin, normals = _hands(library, grasps, kind)
    joints = rig.regressor @ skin[:, rig.mesh_indices]
    arm = normalize(skin[:, rig.weights[:, FOREARM] > 0.9].mean(1) - joints[:, 0], dim=1)
    rotation = _viewpoint(joints.mean(1) * (kind <= REACH)[:, None], arm, kind == BARE)

    joints, patches = joints @ rotation.mT, library.shapes.patch_centres[grasps.shape] @ rotation.mT
    has_hand, has_thing = (kind <= BARE)[:, None, None], (kind != BARE)[:, None, None]
    points = torch.cat(
        [torch.where(has_hand, joints, patches[:, :1]), torch.where(has_thing, patches, joints[:, :1])], 1
    )
    low, high = points.aminmax(dim=1)
    half = (high - low)[:, :2].amax(1).clamp(min=0.08) / 2 + 0.008
    depth = log_uniform(0.33, 1.25, (count,), device).maximum(2.2 * (high - low).amax(1))
    if widest > 1:
        depth = depth * log_uniform(1, FARTHEST, (count,), device) ** chance(FAR_SHARE, (count,), device).float()
    zoom = torch.where(
        chance(0.14, (count,), device), uniform(1.7, 4.5, (count,), device), uniform(1.05, 1.7, (count,), device)
    )
    zoom = zoom.minimum(0.75 * depth / half)
    play = (zoom - 1) * 0.75 + chance(0.16, (count,), device) * 0.6
    centre = torch.cat([uniform(-1, 1, (count, 2), device) * (play * half)[:, None], depth[:, None]], 1)
    translation = centre - (low + high) / 2
    skin = skin @ rotation.mT + translation[:, None]
    # Over a photograph of a hand, the thing only hides part of it.
    occluder = (kind == PHOTO) & chance(0.4, (count,), device)
    translation[:, :2] += (
        (kind == PHOTO)[:, None]
        * (zoom * half)[:, None]
        * directions((count,), device)[:, :2].sign()
        * uniform(0.3, 0.9, (count, 2), device)
    )
    handled = (
        (kind <= REACH) | (kind == THING) | occluder,
        grasps.shape,
        torch.ones_like(depth),
        rotation,
        translation,
    )
    things = (
        torch.cat([one[:, None], rest], 1) for one, rest in zip(handled, _props(library, kind, centre), strict=True)
    )
    tan = zoom * half / depth * (log_uniform(1, widest, (count,), device) if widest > 1 else 1)
    return Layout(kind, tan, centre, grasps.left, skin, normals @ rotation.mT, *things)
