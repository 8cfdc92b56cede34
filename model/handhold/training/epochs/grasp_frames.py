"""Frames with every label that training needs, from data sets or from the renderer."""

from collections.abc import Mapping
from dataclasses import dataclass, fields

import numpy as np
import torch

from handhold.arrays import Floats
from handhold.bundle.templates import Template
from handhold.datasets.frames import Frame, with_tips
from handhold.errors import DataError
from handhold.geometry.skeleton import TIP_VERTICES
from handhold.synthetic.scenes.layout import REACH, Layout, lay_out
from handhold.synthetic.scenes.library import Library
from handhold.synthetic.scenes.render import render

LEAST_VISIBLE = 0.01  # of a scene, for both the hand and the object


@dataclass(frozen=True)
class GraspFrame:
    frame: Frame
    number: int  # the object's place among the model's
    template: Template
    points: Floats  # (799, 3) the joints, then the vertices
    rotation: Floats
    translation: Floats

    @staticmethod
    def of(frame: Frame, templates: Mapping[str, Template]) -> "GraspFrame":
        if frame.vertices is None or frame.joints is None or frame.side is None:
            raise DataError(
                f"Training needs the hand's side, joints and vertices, and {frame.name} lacks some. "
                "For HO3D and DexYCB, give MANO_RIGHT.pkl with --mano."
            )
        if not frame.object or frame.object not in templates or frame.rotation is None or frame.translation is None:
            raise DataError(f"Training needs the pose of an object that the model knows, and {frame.name} has none.")
        # The losses compare the labels with joints regressed from the mesh, so the fingertips must be ours.
        joints = with_tips(frame.joints, frame.vertices, TIP_VERTICES) if frame.tip_vertices else frame.joints
        number, points = list(templates).index(frame.object), np.vstack([joints, frame.vertices])
        return GraspFrame(frame, number, templates[frame.object], points, frame.rotation, frame.translation)

    @property
    def object_vertices(self) -> Floats:
        return self.template.vertices @ self.rotation.T + self.translation


def render_grasps(library: Library, count: int, templates: Mapping[str, Template]) -> list[GraspFrame]:
    """Scenes in which a hand holds or reaches for one of `templates`, and both show."""
    known = [number for number, name in enumerate(library.names) if name in templates]
    if not known:
        raise DataError("The scenes' material has none of the model's objects. Give --scenes 0.")
    frames: list[Frame] = []
    while len(frames) < count:
        layout = lay_out(library, 2 * (count - len(frames)) + 4)
        suited = (layout.kind <= REACH) & torch.isin(layout.shape[:, 0], layout.shape.new_tensor(known))
        if not len(rows := torch.nonzero(suited)[: count - len(frames), 0]):
            continue
        scenes = render(library, Layout(*(getattr(layout, field.name)[rows] for field in fields(layout))))
        for row in torch.nonzero(scenes.visible.amin(1) > LEAST_VISIBLE)[:, 0].tolist():
            size = scenes.image.shape[-1]
            focal, centre = size / 2 / scenes.tan[row].item(), (size - 1) / 2
            labels = (
                scenes.rotation[:, 0],
                scenes.translation[:, 0],
                scenes.joints[:, 0],
                scenes.joints,
                scenes.vertices,
            )
            frames.append(
                Frame(
                    "a scene",
                    scenes.image[row].permute(1, 2, 0).contiguous().cpu().numpy(),
                    (focal, focal, centre, centre),
                    "left" if scenes.left[row] else "right",
                    library.names[scenes.shape[row, 0]],
                    *(label[row].double().cpu().numpy() for label in labels),
                )
            )
    return [GraspFrame.of(frame, templates) for frame in frames]
