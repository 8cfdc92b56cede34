"""Generate grasps: set a hand's thumb and fingers across an object, then settle it against a distance field."""

from dataclasses import dataclass, fields
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import grid_sample, normalize

from handhold.modeling.layers.rotations import from_axes, from_small_turn
from handhold.synthetic.scenes.chance import chance, directions, uniform
from handhold.synthetic.scenes.poses import (
    closed_poses,
    crossed_poses,
    finger_limits,
    free_poses,
    grasp_poses,
    pinch_poses,
    random_builds,
    with_arm,
)
from handhold.synthetic.scenes.rig import FINGERS, FOREARM, PALM, Build, Rig

WIDEST_GRIP = 0.115
DEEPEST_DENT = 0.003
PER_BONE = 12
PINCH_SHARE, CLOSED_SHARE, CROSSED_SHARE = 0.28, 0.24, 0.04  # of the gestures
PINCH_GAP = 0.01  # metres between the tips of fingers whose pads touch


@dataclass(frozen=True)
class Grasps:
    """N grasps. A left hand is the rig mirrored in x; the pose then takes it to the shape's frame."""

    shape: Tensor  # (N,)
    left: Tensor  # (N,)
    angles: Tensor  # (N, 20, 3)
    blend: Tensor  # (N, S)
    stretch: Tensor  # (N, 20, 3)
    rotation: Tensor  # (N, 3, 3)
    translation: Tensor  # (N, 3)

    def __len__(self) -> int:
        return len(self.shape)

    def __getitem__(self, rows: Tensor | slice) -> "Grasps":
        return Grasps(*(getattr(self, field.name)[rows] for field in fields(self)))

    @staticmethod
    def join(parts: list["Grasps"]) -> "Grasps":
        return Grasps(*(torch.cat([getattr(part, field.name) for part in parts]) for field in fields(Grasps)))

    @staticmethod
    def load(path: Path, device: torch.device) -> "Grasps":
        with np.load(path) as arrays:
            tensors = {name: torch.from_numpy(arrays[name]).to(device) for name in arrays}
        return Grasps(**{name: t.float() if t.is_floating_point() else t for name, t in tensors.items()})

    def save(self, path: Path) -> None:
        tensors = {field.name: getattr(self, field.name).cpu() for field in fields(self)}
        np.savez_compressed(path, **{n: (t.half() if t.is_floating_point() else t).numpy() for n, t in tensors.items()})


@dataclass(frozen=True)
class DistanceField:
    """Signed distances (D, H, W) = (z, y, x), negative inside, on a grid whose corners are ±`half` (3,) metres."""

    values: Tensor
    half: Tensor

    def __call__(self, points: Tensor) -> Tensor:
        grid = (points / self.half).reshape(1, 1, 1, -1, 3)
        inside = grid_sample(self.values[None, None], grid, padding_mode="border", align_corners=True)
        return inside.reshape(points.shape[:-1]) + (points.abs() - self.half).relu().sum(-1)


def farthest_points(points: Tensor, count: int) -> Tensor:
    """Indices of `count` well-spread rows of `points` (N, 3)."""
    chosen, distance = [], (points - points.mean(0)).square().sum(1) + 1e3
    for _ in range(count):
        chosen.append(distance.argmax())
        distance = torch.minimum(distance, (points - points[chosen[-1]]).square().sum(1))
    return torch.stack(chosen)


def mirror_signs(left: Tensor) -> Tensor:
    """(N, 1, 3) factors that mirror x where `left` (N,) is set."""
    signs = torch.ones(len(left), 1, 3, device=left.device)
    signs[:, 0, 0] -= 2 * left
    return signs


class Grasper:
    """Feels with a few vertices of the skin: 12 on each finger bone, then the palm's and the forearm's."""

    def __init__(self, rig: Rig) -> None:
        self.rig = rig
        self.device = rig.vertices.device
        bone = rig.weights.argmax(1)
        bone[(bone > FOREARM + 1) & (bone < FINGERS.start)] = PALM
        owners = [*range(FINGERS.start, FINGERS.stop), PALM, FOREARM]
        groups = [torch.nonzero(bone == owner)[:, 0] for owner in owners]
        counts = [PER_BONE] * 15 + [48, 24]
        self.probes = torch.cat([g[farthest_points(rig.vertices[g], n)] for g, n in zip(groups, counts, strict=True)])
        facing = (rig.normals[self.probes] * rig.axes[bone[self.probes], :, 2]).sum(1)
        self.pads = facing[: 15 * PER_BONE].view(5, 3, PER_BONE) < -0.1

    def _fingers(self, values: Tensor) -> Tensor:
        return torch.unflatten(values[:, : 15 * PER_BONE], 1, (5, 3, PER_BONE))

    def _crossing(self, points: Tensor) -> Tensor:
        """How far (N,) the outer bones of different fingers reach into each other, at worst."""
        centres = self._fingers(points).mean(3)
        centres = torch.cat([centres[:, :, 1:], (centres[:, :, 1:] + centres[:, :, :-1]) / 2], 2).flatten(1, 2)
        finger = torch.arange(20, device=self.device) // 4
        a, b = torch.nonzero(finger[:, None] < finger).T
        return (0.0145 - (centres[:, a] - centres[:, b]).square().sum(-1).sqrt()).relu().amax(1)

    def _marrow(self, points: Tensor) -> Tensor:
        """Points (N, 50, 3) well inside the hand. A wall thinner than the allowed dent shows only here."""
        palm = points[:, 15 * PER_BONE : -24].mean(1)[:, None, None].expand(-1, 5, 1, -1)
        chain = torch.cat([palm, self._fingers(points).mean(3)], 2)
        between = [torch.lerp(chain[:, :, :-1], chain[:, :, 1:], share) for share in (1 / 3, 2 / 3)]
        return torch.cat([chain, *between], 2).flatten(1, 2)

    @torch.enable_grad()
    def _pinches(self, count: int) -> Tensor:
        """Poses (count, 20, 3) in which the thumb's tip touches another fingertip, or has just left it."""
        finger = torch.multinomial(torch.tensor([0, 2.0, 1, 1, 1], device=self.device), count, replacement=True)
        start, build = pinch_poses(finger), random_builds(count, self.device)
        gap = PINCH_GAP + uniform(0, 0.04, (count,), self.device) * chance(0.25, (count,), self.device)
        tips, rows = self.rig.mesh_indices[self.rig.regressor[4::4].argmax(1)], torch.arange(count, device=self.device)
        bend = torch.zeros(count, 15, 3, device=self.device, requires_grad=True)
        optimizer, limits, steps = torch.optim.SGD([bend], 25.0, momentum=0.5), finger_limits(self.device), 12
        for _ in range(steps + 1):
            angles = torch.cat([start[:, : FINGERS.start], (start[:, FINGERS] + bend).clamp(*limits)], 1)
            places = self.rig.skin(angles, build, tips)[0]
            optimizer.zero_grad()
            ((places[:, 0] - places[rows, finger]).norm(dim=1) - gap).square().sum().backward()
            optimizer.step()
        return angles.detach()

    def gestures(self, count: int) -> Tensor:
        """Up to `count` poses (N, 20, 3) of an empty hand whose fingers do not pass through each other."""
        pinches, closed, crossed = (round(share * count) for share in (PINCH_SHARE, CLOSED_SHARE, CROSSED_SHARE))
        kinds = {free_poses: count - pinches - closed - crossed, closed_poses: closed, crossed_poses: crossed}
        angles = torch.cat([*(poses(many, self.device) for poses, many in kinds.items()), self._pinches(pinches)])
        points, _ = self.rig.skin(angles, random_builds(count, self.device), self.probes)
        return angles[self._crossing(points) < 0.003]

    def _spans(self, field: DistanceField, surface: Tensor, normals: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """Pairs of opposite surface points (count, 3) that a hand can span."""
        rows = torch.randint(len(surface), (8 * count,), device=self.device)
        inward = normalize(0.15 * torch.randn(len(rows), 3, device=self.device) - normals[rows], dim=-1)
        steps = torch.arange(0.002, WIDEST_GRIP + 0.03, 0.002, device=self.device)
        inside = field(surface[rows, None] + steps[:, None] * inward[:, None]) < 0.001
        first, last = steps[inside.int().argmin(1)], (inside * steps).amax(1)
        width = torch.where(chance(0.3, (len(rows),), self.device), first, last)
        best = torch.multinomial((width < WIDEST_GRIP) + 1e-6, count)
        return surface[rows[best]], (surface[rows] + width[:, None] * inward)[best]

    def _approach(self, field: DistanceField, near: Tensor, far: Tensor, left: Tensor, deep: Tensor) -> Grasps:
        """For each span, the best of several hands whose thumb meets `near` and whose fingers meet `far`."""
        count, tries = len(near), 24
        angles, build = with_arm(grasp_poses(count, self.device)), random_builds(count, self.device)
        points = self.rig.skin(angles, build, self.probes)[0]
        bones = self._fingers(points).mean(3)
        lower = deep[:, None] * uniform(0.2, 1, (count, 1), self.device)
        thumb = torch.lerp(bones[:, 0, 2], bones[:, 0, 1], lower / 2)
        fingers = torch.lerp(bones[:, 1:3, 2].mean(1), bones[:, 1:4, 1].mean(1), lower)
        pick = torch.randint(count, (count, tries), device=self.device)
        signs = mirror_signs(left)
        grip, middle = (fingers - thumb)[pick] * signs, (fingers + thumb)[pick] / 2 * signs
        span = (far - near)[:, None].expand(-1, tries, -1)
        rotation = from_axes(span, directions((count, tries), self.device)) @ from_axes(grip, middle).mT
        translation = (near + far)[:, None] / 2 - (rotation @ middle[..., None])[..., 0]
        distance = field((points[pick][:, :, ::2] * signs[:, None]) @ rotation.mT + translation[:, :, None])
        mismatch = (grip.norm(dim=-1) - span.norm(dim=-1) - 0.018).abs()
        gap = distance[:, :, 90:114].amin(2)  # of the palm
        cost = 12 * (-distance).relu().mean(2) + 0.5 * mismatch + deep[:, None] * 0.4 * gap.abs()
        rows, best = torch.arange(count, device=self.device), cost.argmin(1)
        pose = pick[rows, best]
        hand = (angles[pose], build.blend[pose], build.stretch[pose])
        return Grasps(torch.zeros_like(rows), left, *hand, rotation[rows, best], translation[rows, best])

    def generate(self, shape: int, field: DistanceField, surface: Tensor, normals: Tensor, attempts: int) -> Grasps:
        """The attempts that end with thumb and fingers on the surface, whose points and normals (M, 3) are given."""
        left, deep = chance(0.5, (attempts,), self.device), chance(0.33, (attempts,), self.device)
        near, far = self._spans(field, surface, normals, attempts)
        start = self._approach(field, near, far, left, deep)
        build, signs, centre = Build(start.blend, start.stretch), mirror_signs(left), (near + far) / 2
        wanted = torch.zeros(attempts, 5, 3, device=self.device)
        wanted[:, :, 2] = uniform(0, 1, (attempts, 1), self.device) < wanted.new_tensor([1, 1, 0.96, 0.88, 0.72])
        wanted[:, :, 1] = 0.5 * wanted[:, :, 2] * deep[:, None]
        wanted[:, 1:, 0] = 0.5 * wanted[:, 1:, 1]
        bend = torch.zeros(attempts, 15, 3, device=self.device, requires_grad=True)
        motion = torch.zeros(attempts, 6, device=self.device, requires_grad=True)
        optimizer = torch.optim.Adam([bend, motion], betas=(0.7, 0.95))
        limits, steps = finger_limits(self.device), 45
        for step in range(steps + 1):
            optimizer.param_groups[0]["lr"] = 0.045 * (1.05 - step / steps)
            angles = torch.cat([start.angles[:, : FINGERS.start], (start.angles[:, FINGERS] + bend).clamp(*limits)], 1)
            turn = from_small_turn(0.6 * motion[:, :3])
            rotation = turn @ start.rotation
            translation = (turn @ (start.translation - centre)[..., None])[..., 0] + centre + 0.05 * motion[:, 3:]
            points = (self.rig.skin(angles, build, self.probes)[0] * signs) @ rotation.mT + translation[:, None]
            distance = field(points)
            gaps = self._fingers(distance).masked_fill(~self.pads, 1).amin(3)
            crossing, flexion = self._crossing(points), bend[:, 3:, 0].view(-1, 4, 3)
            loss = (wanted * gaps.clamp(0, 0.03)).sum((1, 2)) + 1.5 * (-distance - 0.0005).relu().sum(1) + 3 * crossing
            pierced = (0.0065 - field(self._marrow(points))).relu()
            loss += 2 * pierced.sum(1)
            loss += 0.012 * (bend.square() * bend.new_tensor([1, 6, 4])).sum((1, 2))
            loss += 0.025 * bend[:, 0, 0].square()  # a thumb stays opposed, and the fingers open instead
            loss += 0.015 * (flexion.diff(dim=1).square().sum((1, 2)) + flexion[..., 1:].diff().square().sum((1, 2)))
            optimizer.zero_grad()
            loss.sum().backward()
            optimizer.step()
        touching = gaps.amin(2) < 0.002
        good = touching[:, 0] & touching[:, 1:3].any(1) & (distance.amin(1) > -DEEPEST_DENT) & (crossing < 0.003)
        good &= pierced.amax(1) < 0.002
        placed = (rotation.detach(), translation.detach())
        return Grasps(start.shape + shape, left, angles.detach(), start.blend, start.stretch, *placed)[good]
