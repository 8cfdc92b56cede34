"""Smooth one unbroken appearance of a hand or of an object."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from handhold.arrays import Floats
from handhold.bundle.templates import Template
from handhold.geometry.skeleton import PARENTS, wrist_rotation
from handhold.results import Camera, Hand, HeldObject
from handhold.video.signals import smooth, smooth_positions, smooth_rotations

# Hertz. Slower motion is kept, faster motion is taken for noise.
ACROSS_CUTOFF = 4.0
DEPTH_CUTOFF = 1.5
TURN_CUTOFF = 2.0
FINGER_CUTOFF = 2.5
POSE_MEMORY = 0.2  # seconds over which earlier poses choose among an object's symmetric ones


def smooth_hands(hands: Sequence[Hand], camera: Camera, fps: float, wrist_depth: float | None = None) -> list[Hand]:
    """Hands of one side, smoothed as place, rotation and shape, all at their median size."""
    points = np.array([np.concatenate([hand.joints, hand.vertices]) for hand in hands])
    rotations = np.array([hand.wrist_rotation for hand in hands])
    centres = points[:, :21].mean(axis=1)
    sizes = _bone_lengths(points)
    shapes = smooth((points - centres[:, None]) @ rotations / sizes, fps, FINGER_CUTOFF, noise=0.003)
    shapes = shapes * np.median(sizes) / _bone_lengths(shapes)
    points = shapes @ smooth_rotations(rotations, fps, TURN_CUTOFF).transpose(0, 2, 1)
    centres = smooth_positions(centres, fps, ACROSS_CUTOFF, DEPTH_CUTOFF)
    if wrist_depth is not None:
        centres = centres * (wrist_depth - points[:, 0, 2:]) / centres[:, 2:]
    points += centres[:, None]
    return [
        replace(
            hand,
            joints=joints,
            joints_2d=camera.project(joints),
            wrist_rotation=wrist_rotation(joints, hand.side),
            vertices=vertices,
        )
        for hand, joints, vertices in zip(hands, points[:, :21], points[:, 21:], strict=True)
    ]


def smooth_objects(objects: Sequence[HeldObject], template: Template, fps: float) -> list[HeldObject]:
    """Poses of one object, smoothed. Flips between poses that its shape cannot tell apart are removed first."""
    poses = _unflip(np.array([held.pose for held in objects]), template.symmetry_transforms(steps=360), fps)
    middle = template.vertices.mean(axis=0)
    centres = smooth_positions(poses[:, :3, :3] @ middle + poses[:, :3, 3], fps, ACROSS_CUTOFF, DEPTH_CUTOFF)
    rotations = smooth_rotations(poses[:, :3, :3], fps, TURN_CUTOFF)
    return [
        replace(held, rotation=rotation, translation=translation, vertices=template.vertices @ rotation.T + translation)
        for held, rotation, translation in zip(objects, rotations, centres - rotations @ middle, strict=True)
    ]


def _bone_lengths(points: Floats) -> Floats:
    """The summed length (T, 1, 1) of the bones among the first 21 of `points` (T, N, 3)."""
    return np.asarray(np.linalg.norm(points[:, :21] - points[:, list(PARENTS)], axis=2).sum(axis=1)[:, None, None])


def _unflip(poses: Floats, symmetries: Floats, fps: float) -> Floats:
    """Equivalent poses (T, 4, 4) that turn as little as possible, and overall agree best with the given ones."""

    def best(agreement: Floats) -> Floats:
        return np.asarray(symmetries[np.tensordot(symmetries[:, :3, :3], agreement, 2).argmax()])

    recent = poses[0, :3, :3]
    aligned = np.empty_like(poses)
    for index, pose in enumerate(poses):
        aligned[index] = pose @ best(pose[:3, :3].T @ recent)
        recent = recent * np.exp(-1 / (POSE_MEMORY * fps)) + aligned[index, :3, :3]
    return aligned @ best(np.einsum("tki,tkj->ij", aligned[:, :3, :3], poses[:, :3, :3]))
