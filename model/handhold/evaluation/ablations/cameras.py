"""What a wide lens and a depth sensor do to the errors. Both are simulated."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import cv2
import numpy as np
from scipy.spatial.transform import Rotation

from handhold.arrays import Floats
from handhold.datasets.frames import Frame
from handhold.evaluation.ablations.trial import Trial
from handhold.evaluation.scoring import Scores, column
from handhold.geometry.triangles import unit
from handhold.markdown import markdown

WIDE_LENS = (-0.28, 0.08, 0.001, -0.001, 0.0)  # the barrel of an action camera; it shrinks the subject by a fifth
OFF_AXIS = np.radians(40)  # where the subject is put: near the edge of a 100° view
EDGE_OF_LENS = np.radians(60)  # a frame that would reach past it is put nearer to the axis
# A stereo depth camera for close range.
NOISE_AT_ONE_METRE = 0.004  # metres; it grows with the square of the distance
NOISE_GRAIN = 2.0  # pixels over which the noise is alike
EDGE_STEP = 0.02  # metres between neighbouring pixels that make an edge, beside which the sensor sees nothing
EDGE_WINDOW = 3  # pixels across the neighbourhood in which that is judged
HOLE_SHARE, HOLE_GRAIN = 0.15, 6.0  # of the image lost in blotches, and their size in pixels
MISALIGNMENT = 1.0  # pixels; the deviation of the shift against the colour image
WALL_GAP = (0.02, 0.5)  # metres from the far side of the grasp to the wall behind it
_COLUMNS = {"Wrist": "wrist", "Joints": "joints_from_wrist", "Pose": "add_s", "Object": "add_s_from_wrist"}


def through_wide_lens(frame: Frame, number: int) -> Frame:
    """The same rays, seen by a camera that has `WIDE_LENS` and looks past the subject. `number` picks the side."""
    (fx, fy, cx, cy), (height, width) = frame.intrinsics, frame.image.shape[:2]
    matrix = np.array([[fx, 0, cx], [0, fy, cy], [0, 0, 1]])
    corners = np.array([[0, 0, 1], [width, 0, 1], [0, height, 1], [width, height, 1]]) @ np.linalg.inv(matrix).T
    around = number * np.pi * (3 - 5**0.5)  # the golden angle spreads any number of frames evenly
    half_view = np.arccos((unit(corners) @ unit(corners.mean(0)[None])[0]).min())
    off_axis = np.clip(EDGE_OF_LENS - half_view, 0, OFF_AXIS)
    direction = [np.cos(around) * np.sin(off_axis), np.sin(around) * np.sin(off_axis), np.cos(off_axis)]
    turn = Rotation.align_vectors([direction], [corners.mean(0)])[0].as_matrix()

    # OpenCV's own lens functions, so that the simulation does not share a mistake with what it tests.
    lens, focal, no_motion = np.array(WIDE_LENS), np.diag([fx, fy, 1]), np.zeros(3)
    shown = cv2.projectPoints(corners @ turn.T, no_motion, no_motion, focal, lens)[0].reshape(-1, 2)
    start, (new_width, new_height) = shown.min(0), np.ptp(shown, axis=0).astype(int)
    pixels = np.dstack(np.meshgrid(np.arange(new_width), np.arange(new_height))) + start
    until_exact = (cv2.TERM_CRITERIA_COUNT, 20, 0)
    sources = cv2.undistortImagePoints(pixels.reshape(-1, 1, 2), focal, lens, None, until_exact)
    sources = cv2.perspectiveTransform(sources, matrix @ turn.T @ np.linalg.inv(focal))
    x, y = sources.reshape(new_height, new_width, 2).astype(np.float32).transpose(2, 0, 1)
    image = np.asarray(cv2.remap(frame.image, x, y, cv2.INTER_CUBIC, borderMode=cv2.BORDER_REPLICATE), np.uint8)

    labels = {name: getattr(frame, name) for name in ("translation", "wrist", "joints", "vertices")}
    turned = {name: points @ turn.T for name, points in labels.items() if points is not None}
    rotation = None if frame.rotation is None else turn @ frame.rotation
    intrinsics = (fx, fy, -float(start[0]), -float(start[1]))
    return replace(frame, image=image, file=None, intrinsics=intrinsics, rotation=rotation, **turned)


def as_sensed(depth: Floats, farthest: float, rng: np.random.Generator) -> Floats:
    """A render's exact `depth` (H, W), which is 0 where nothing is, with a sensor's faults.

    A wall stands behind the grasp, whose far side is `farthest` metres away.
    """

    def smooth_noise(grain: float) -> Floats:
        noise = cv2.GaussianBlur(rng.standard_normal(depth.shape, np.float32), (0, 0), grain)
        return np.asarray(noise / noise.std())

    wall = farthest + rng.uniform(*WALL_GAP)
    sensed = np.where(depth > 0, depth, wall).astype(np.float32)
    steps = cv2.morphologyEx(sensed, cv2.MORPH_GRADIENT, np.ones((EDGE_WINDOW,) * 2, np.uint8))
    blotches = smooth_noise(HOLE_GRAIN)
    sensed += NOISE_AT_ONE_METRE * sensed**2 * smooth_noise(NOISE_GRAIN)
    sensed[(steps > EDGE_STEP) | (blotches < np.quantile(blotches, HOLE_SHARE))] = 0
    shift = rng.normal(0, MISALIGNMENT, 2).round().astype(int)
    return np.roll(sensed, shift.tolist(), axis=(0, 1)).round(3)  # in whole millimetres


def _table(title: str, rows: Mapping[str, list[Scores]]) -> str:
    def cell(scores: list[Scores], metric: str) -> str:
        values = column(scores, metric)
        return f"{values.mean():.1f} ({np.median(values):.1f})" if len(values) else "–"

    cells = [[name, len(scores), *(cell(scores, m) for m in _COLUMNS.values())] for name, scores in rows.items()]
    return markdown([f"{title}: mean (median) mm", "n", *_COLUMNS], cells)


def lens_table(served: Trial, name: str, frames: Sequence[Frame]) -> str:
    wide = [through_wide_lens(frame, number) for number, frame in enumerate(frames)]
    rows = {
        "as photographed": served(frames),
        "wide lens, `distortion` given": served(replace(frame, distortion=WIDE_LENS) for frame in wide),
        "wide lens, not given": served(wide),
    }
    return _table(name, rows)


def depth_table(served: Trial, renders: Sequence[Frame]) -> str:
    """`renders` have their exact depth."""
    rng = np.random.default_rng(0)
    sensed = []
    for frame in renders:
        assert frame.depth is not None and frame.vertices is not None and frame.translation is not None
        farthest = float(max(frame.vertices[:, 2].max(), frame.translation[2]))
        sensed.append(replace(frame, depth=as_sensed(frame.depth, farthest, rng)))
    rows = {"without `depth`": served(replace(frame, depth=None) for frame in sensed), "with `depth`": served(sensed)}
    rows["with `depth`, where a hand is found"] = [scores for scores in rows["with `depth`"] if scores["hand_found"]]
    return _table("renders", rows)
