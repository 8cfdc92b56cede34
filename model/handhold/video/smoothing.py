"""Smooth each hand and each object of a video, a stretch of frames at a time."""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice

import numpy as np

from handhold.arrays import Floats, Ints
from handhold.bundle.templates import Template
from handhold.geometry.skeleton import wrist_rotation
from handhold.results import Camera, Hand, HeldObject, Prediction
from handhold.timeline import hand_id
from handhold.video.association import bone_length
from handhold.video.signals import smooth, smooth_positions, smooth_rotations
from handhold.video.tracks import Cast, Track

# Hertz. Slower motion is kept, faster motion is taken for noise.
ACROSS_CUTOFF = 4.0
DEPTH_CUTOFF = 1.5
TURN_CUTOFF = 2.0
FINGER_CUTOFF = 2.5
POSE_MEMORY = 0.2  # seconds over which earlier poses choose among an object's symmetric ones
ROUND_STEPS = 360  # the turns that stand for a round axis
STRETCH = 256  # frames that are smoothed together
MARGIN = 1.5  # seconds on each side of a stretch; the slowest filter's response falls to a ten-thousandth in that time


def smoothed(
    rough: Iterable[Prediction], cast: Cast, times: Floats, templates: Sequence[Template], wrist_depth: float | None
) -> Iterator[Prediction]:
    """`rough`, whose ids are places in `cast` plus 1, with hands and objects smoothed. Contacts are left as they are.

    `wrist_depth` holds for each frame's main hand.
    """
    sizes = [float(np.median(track.agreeing["size"])) for track in cast.hands]
    movers = [_ObjectSmoother(track, templates[track.label], times) for track in cast.objects]
    for frames, kept in _stretches(rough, times):
        hands: defaultdict[int, dict[int, Hand]] = defaultdict(dict)
        objects: defaultdict[int, dict[int, HeldObject]] = defaultdict(dict)
        for frame, prediction in frames.items():
            for place, part in enumerate(prediction.interactions):
                if part.hand:
                    hands[hand_id(part.hand, place)][frame] = part.hand
                if part.object:
                    objects[part.object.id][frame] = part.object
        camera = frames[kept.start].camera
        for number, own in hands.items():
            depths = np.where(cast.shown[list(own), 0] == number - 1, wrist_depth or np.nan, np.nan)
            steady = _smooth_hands(list(own.values()), times[list(own)], sizes[number - 1], camera, depths)
            own.update(zip(own, steady, strict=True))
        for number, poses in objects.items():
            poses.update(zip(poses, movers[number - 1](list(poses.values()), np.array(list(poses))), strict=True))
        for frame in kept:
            main, *others = (
                replace(
                    part,
                    hand=part.hand and hands[hand_id(part.hand, place)][frame],
                    object=part.object and objects[part.object.id][frame],
                )
                for place, part in enumerate(frames[frame].interactions)
            )
            yield replace(frames[frame], **vars(main), others=others)


def _stretches(predictions: Iterable[Prediction], times: Floats) -> Iterator[tuple[dict[int, Prediction], range]]:
    """The predictions of a stretch and of its margins, by frame, and the stretch's own frames."""
    remaining = enumerate(predictions)
    window: deque[tuple[int, Prediction]] = deque()
    read = 0
    for start in range(0, len(times), STRETCH):
        kept = range(start, min(start + STRETCH, len(times)))
        first, stop = np.searchsorted(times, [times[start] - MARGIN, times[kept[-1]] + MARGIN]).tolist()
        while window and window[0][0] < first:
            window.popleft()
        window += islice(remaining, stop - read)
        read = stop
        yield dict(window), kept


def _smooth_hands(hands: Sequence[Hand], times: Floats, size: float, camera: Camera, depths: Floats) -> list[Hand]:
    """Hands of one side, smoothed as place, rotation and shape, all of one `bone_length`.

    `depths` (T,) are those of the wrist, and NaN where none is given.
    """
    points = np.array([np.concatenate([hand.joints, hand.vertices]) for hand in hands])
    rotations = np.array([hand.wrist_rotation for hand in hands])
    centres = points[:, :21].mean(axis=1)
    shapes = (points - centres[:, None]) @ rotations / bone_length(points[:, :21])[:, None, None]
    shapes = smooth(shapes, times, FINGER_CUTOFF, noise=0.003)
    shapes = shapes * size / bone_length(shapes[:, :21])[:, None, None]
    points = shapes @ smooth_rotations(rotations, times, TURN_CUTOFF).transpose(0, 2, 1)
    centres = smooth_positions(centres, times, ACROSS_CUTOFF, DEPTH_CUTOFF)
    farther = np.nan_to_num((depths - points[:, 0, 2]) / centres[:, 2], nan=1)
    points += (centres * farther[:, None])[:, None]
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


class _ObjectSmoother:
    """Smooths stretches of one object's track. Flips between poses that its shape cannot tell apart are removed."""

    def __init__(self, track: Track, template: Template, times: Floats) -> None:
        seen = track.agreeing
        self._template, self._times, self._seen_frames = template, times, seen["frame"].copy()
        self._guides = _unflip(seen["rotation"], template.symmetry_transforms(ROUND_STEPS), times[seen["frame"]])

    def __call__(self, objects: Sequence[HeldObject], frames: Ints) -> list[HeldObject]:
        symmetries, vertices = self._template.symmetry_transforms(ROUND_STEPS), self._template.vertices
        guides = self._guides[np.searchsorted(self._seen_frames, frames).clip(max=len(self._guides) - 1)]
        poses = np.array(
            [held.pose @ _nearest(symmetries, held.rotation.T @ to) for held, to in zip(objects, guides, strict=True)]
        )
        middle, times = vertices.mean(axis=0), self._times[frames]
        centres = smooth_positions(poses[:, :3, :3] @ middle + poses[:, :3, 3], times, ACROSS_CUTOFF, DEPTH_CUTOFF)
        rotations = smooth_rotations(poses[:, :3, :3], times, TURN_CUTOFF)
        return [
            replace(held, rotation=rotation, translation=translation, vertices=vertices @ rotation.T + translation)
            for held, rotation, translation in zip(objects, rotations, centres - rotations @ middle, strict=True)
        ]


def _nearest(symmetries: Floats, turn: Floats) -> Floats:
    """The one (4, 4) of `symmetries` (K, 4, 4) whose rotation agrees best with `turn` (3, 3)."""
    return np.asarray(symmetries[np.tensordot(symmetries[:, :3, :3], turn, 2).argmax()])


def _unflip(rotations: Floats, symmetries: Floats, times: Floats) -> Floats:
    """Equivalent rotations (T, 3, 3) that turn as little as possible, and overall agree best with the given ones."""
    recent, aligned = rotations[0], np.empty_like(rotations)
    for index, (rotation, step) in enumerate(zip(rotations, np.diff(times, prepend=times[0]), strict=True)):
        aligned[index] = rotation @ _nearest(symmetries, rotation.T @ recent)[:3, :3]
        recent = recent * np.exp(-step / POSE_MEMORY) + aligned[index]
    overall = _nearest(symmetries, np.einsum("tki,tkj->ij", aligned, rotations))[:3, :3]
    return aligned @ overall.astype(aligned.dtype)
