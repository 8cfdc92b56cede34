"""A contact sheet of cases, each from the camera and from the side."""

from collections.abc import Mapping
from dataclasses import replace

import cv2
import numpy as np

from handhold.arrays import Pixels
from handhold.datasets.frames import Frame
from handhold.evaluation.scoring import Scores
from handhold.formats import draw_overlay
from handhold.formats.viewpoints import grasp_axis, points_of, turned
from handhold.pipeline.crops import Circle, Picture
from handhold.results import Camera, Prediction

SIDE, CAPTION, BACKDROP = 256, 36, 60
_CAPTIONED = {"joints_from_wrist": "joints", "add_s": "ADD-S"}


def _tile(title: str, frame: Frame, prediction: Prediction, scores: Scores) -> Pixels:
    picture, points = Picture(frame.image, frame.intrinsics), points_of(prediction)
    circle = Circle.around(picture.project(points)) if len(points) else picture.whole
    scale = SIDE / 2 / (1.15 * circle.radius)
    (fx, fy), (cx, cy) = scale * picture.matrix.diagonal()[:2], scale * (picture.matrix[:2, 2] - circle.centre)
    camera = Camera(SIDE, SIDE, (fx, fy, cx + (SIDE - 1) / 2, cy + (SIDE - 1) / 2), assumed=False)
    seen = draw_overlay(
        replace(prediction, camera=camera), picture.square(Circle(circle.centre, 1.15 * circle.radius), SIDE)
    )
    beside = np.full((SIDE, SIDE, 3), BACKDROP, np.uint8)
    if len(points):
        beside = draw_overlay(turned(prediction, np.pi / 2 * grasp_axis(prediction), SIDE), beside)
    caption = np.zeros((CAPTION, SIDE, 3), np.uint8)
    errors = "  ".join(f"{label} {scores[name]:.0f} mm" for name, label in _CAPTIONED.items() if name in scores)
    for line, text in enumerate([f"{title}: {frame.name[-30:]}", errors]):
        cv2.putText(caption, text, (4, 14 + 16 * line), cv2.FONT_HERSHEY_SIMPLEX, 0.4, (255, 255, 255), 1, cv2.LINE_AA)
    return np.vstack([caption, seen, beside])


def draw_sheet(rows: Mapping[str, list[tuple[Frame, Prediction, Scores]]]) -> Pixels:
    """A row for each title, all with the same number of cases."""
    return np.vstack([np.hstack([_tile(title, *case) for case in cases]) for title, cases in rows.items()])
