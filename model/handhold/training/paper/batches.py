"""The paper's training crops and augmentation. A left hand is mirrored, as it is when served."""

from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.spatial.transform import Rotation
from torch import Tensor

from handhold.arrays import Floats
from handhold.datasets.boxes import given_box
from handhold.geometry.transforms import MIRROR, mirrored_pose
from handhold.modeling.paper.config import SIZE
from handhold.pipeline.crops import Picture, box_around
from handhold.pipeline.paper import crop_matrix, squared, to_lixels, whole_box
from handhold.synthetic.scenes.chance import uniform
from handhold.training.frames import GraspFrame

SCALE, ROLL, ROLLED_SHARE, COLOUR = 0.25, np.pi / 2, 0.6, 0.2


class PaperBatch(NamedTuple):
    """Metres, in the frame of each crop's camera."""

    image: Tensor  # (B, 3, 256, 256) RGB from 0 to 1
    matrix: Tensor  # (B, 3, 3) the crop's intrinsics
    number: Tensor  # (B,)
    points: Tensor  # (B, 799, 3) the joints, then the vertices
    rotation: Tensor  # (B, 3, 3)
    translation: Tensor  # (B, 3)
    lixels: Tensor  # (B, 1799, 3) of `points`, then of the object's vertices


def _as_served(grasp: GraspFrame) -> tuple[Picture, Floats, Floats]:
    """The picture, the camera's roll and the crop's box that a request with the true box has."""
    x0, y0, x1, y1 = given_box(grasp.frame, grasp.template) or (0, 0, *grasp.frame.image.shape[1::-1])
    fx, fy, cx, cy = grasp.frame.intrinsics
    picture = Picture(grasp.frame.image[y0:y1, x0:x1], (fx, fy, cx - x0, cy - y0))
    return picture, np.eye(3), squared(whole_box(picture), picture, least=0)


def _jittered(grasp: GraspFrame) -> tuple[Picture, Floats, Floats]:
    """The camera rolls about its ray to the subject, so the labels stay exact under squeezed pixels."""
    scale, angle, rolled = (2 * torch.rand(3) - 1).tolist()
    picture, points = (
        Picture(grasp.frame.image, grasp.frame.intrinsics),
        np.vstack([grasp.points, grasp.object_vertices]),
    )
    axis = points.mean(0) / np.linalg.norm(points.mean(0))
    roll = Rotation.from_rotvec(axis * ROLL * angle * (abs(rolled) < ROLLED_SHARE)).as_matrix()
    box = squared(box_around(picture.project(points @ roll.T)), picture)
    return picture, roll, box.mean(0) + (box - box.mean(0)) * (1 + SCALE * scale)


def _sample(grasp: GraspFrame, augment: bool) -> tuple[Any, ...]:
    picture, turn, box = _jittered(grasp) if augment else _as_served(grasp)
    pose: tuple[Floats, Floats] = (turn @ grasp.rotation, turn @ grasp.translation)
    if left := grasp.frame.side == "left":
        turn, pose = MIRROR @ turn, mirrored_pose(grasp.template, *pose)
    matrix, points = crop_matrix(box, picture, left), grasp.points @ turn.T
    lixels = to_lixels(np.vstack([points, grasp.template.vertices @ pose[0].T + pose[1]]), matrix, points[0, 2])
    return picture.through(matrix, turn, SIZE), matrix, grasp.number, points, *pose, lixels


def make_batch(grasps: list[GraspFrame], augment: bool, device: torch.device) -> PaperBatch:
    columns = zip(*(_sample(grasp, augment) for grasp in grasps), strict=True)
    pixels, *labels = (torch.from_numpy(np.stack(column)).to(device) for column in columns)
    image = pixels.permute(0, 3, 1, 2) / 255
    if augment:
        colour, brightness, contrast = uniform(1 - COLOUR, 1 + COLOUR, (len(image), 5, 1, 1), device).split(
            [3, 1, 1], 1
        )
        image = (image.mean((1, 2, 3), keepdim=True).lerp(image, contrast) * colour * brightness).clamp(0, 1)
    return PaperBatch(image, *(label.float() if label.is_floating_point() else label for label in labels))
