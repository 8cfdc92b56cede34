"""The same frame, framed as different users would. Its labels and intrinsics follow its pixels."""

from collections.abc import Callable, Mapping
from dataclasses import replace

import cv2
import numpy as np

from handhold.arrays import Floats
from handhold.bundle.templates import Template
from handhold.datasets.frames import Frame
from handhold.pipeline.crops import Picture

GOOD = "good crop"


def _cut(frame: Frame, low: Floats, high: Floats) -> Frame:
    size = frame.image.shape[1::-1]
    (x0, y0), (x1, y1) = np.clip(low, 0, size).round().astype(int), np.clip(high, 0, size).round().astype(int)
    fx, fy, cx, cy = frame.intrinsics
    return replace(frame, image=frame.image[y0:y1, x0:x1], intrinsics=(fx, fy, cx - x0, cy - y0), file=None)


def shifted(frame: Frame, right: int, down: int) -> Frame:
    """Moved by whole pixels in a picture of the same size, whose edge repeats where nothing is left."""
    (height, width), (fx, fy, cx, cy) = frame.image.shape[:2], frame.intrinsics
    image = frame.image.take(np.arange(height) - down, 0, mode="clip").take(np.arange(width) - right, 1, mode="clip")
    return replace(frame, image=image, intrinsics=(fx, fy, cx + right, cy + down), file=None)


def third_outside(frame: Frame) -> Frame:
    """Move the edge that the hand is nearest to, until a third of the hand's extent is past it."""
    points = frame.joints if frame.vertices is None else frame.vertices
    assert points is not None
    hand = Picture(frame.image, frame.intrinsics).project(points)
    low, high = np.zeros(2), np.array(frame.image.shape[1::-1], float)
    offset = (hand.min(0) + hand.max(0) - high) / 2
    axis = np.abs(offset).argmax()
    start, extent = hand[:, axis].min(), np.ptp(hand[:, axis])
    if offset[axis] < 0:
        low[axis] = start + extent / 3
    else:
        high[axis] = start + 2 * extent / 3
    return _cut(frame, low, high)


def _enlarged(frame: Frame, factor: float) -> Frame:
    fx, fy, cx, cy = frame.intrinsics
    image = np.asarray(cv2.resize(frame.image, None, fx=factor, fy=factor), np.uint8)
    intrinsics = (fx * factor, fy * factor, (cx + 0.5) * factor - 0.5, (cy + 0.5) * factor - 0.5)
    return replace(frame, image=image, intrinsics=intrinsics)


def _turned(frame: Frame, degrees: float) -> Frame:
    """Roll the camera."""
    matrix, turn = cv2.getRotationMatrix2D(frame.intrinsics[2:], degrees, 1), np.eye(3)
    turn[:2, :2] = matrix[:, :2]
    image = cv2.warpAffine(frame.image, matrix, frame.image.shape[1::-1], borderMode=cv2.BORDER_REFLECT)
    assert frame.rotation is not None
    points = {name: getattr(frame, name) @ turn.T for name in ("translation", "wrist", "joints", "vertices")}
    return replace(frame, image=np.asarray(image, np.uint8), rotation=turn @ frame.rotation, **points)


def framings(templates: Mapping[str, Template]) -> dict[str, Callable[[Frame], Frame]]:
    """For a wide render, which has every label."""

    def pixels(frame: Frame) -> Floats:
        assert frame.vertices is not None and frame.rotation is not None and frame.translation is not None
        shape = templates[frame.object].vertices if frame.object else 0.07 * np.r_[np.eye(3), -np.eye(3)]
        points = np.vstack([frame.vertices, shape @ frame.rotation.T + frame.translation])
        return Picture(frame.image, frame.intrinsics).project(points)

    def box(frame: Frame, width: float, height: float) -> tuple[Floats, Floats]:
        """In units of the subject's longer side."""
        places = pixels(frame)
        middle, half = (places.min(0) + places.max(0)) / 2, np.ptp(places, axis=0).max() / 2 * np.array([width, height])
        return middle - half, middle + half

    def around(width: float, height: float) -> Callable[[Frame], Frame]:
        return lambda frame: _cut(frame, *box(frame, width, height))

    def whole(frame: Frame) -> Frame:
        return _cut(frame, np.array([0.0, 80]), np.array([640.0, 560]))

    return {
        GOOD: around(1.25, 1.25),
        "tight, no margin": lambda frame: _cut(frame, pixels(frame).min(0), pixels(frame).max(0)),
        "loose": around(2.1, 2.1),
        "2:1": around(2.4, 1.2),
        "any rotation": lambda frame: around(1.25, 1.25)(_turned(frame, 137.5 * int(frame.name))),
        "640×480 frame": whole,
        "12 megapixels": lambda frame: _enlarged(whole(frame), 6.25),
        "a third of the hand outside": lambda frame: third_outside(around(1.25, 1.25)(frame)),
    }
