"""Training by epochs: frames with every label, the order in which they are drawn, and the masks of their meshes."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, fields
from functools import lru_cache
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from handhold.arrays import Floats, Ints
from handhold.bundle.hand_model import HandModel
from handhold.bundle.templates import Template
from handhold.datasets import open_dataset
from handhold.datasets.frames import Frame, with_tips
from handhold.datasets.symmetries import published_turns
from handhold.errors import DataError
from handhold.geometry.skeleton import TIP_VERTICES
from handhold.mano import ManoModel
from handhold.synthetic.scenes.layout import REACH, Layout, lay_out
from handhold.synthetic.scenes.library import Library
from handhold.synthetic.scenes.raster import rasterize
from handhold.synthetic.scenes.render import render

LEAST_VISIBLE = 0.01  # of a scene, for both the hand and the object

HAND_VERTICES = 778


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
        return np.asarray(self.template.vertices @ self.rotation.T + self.translation)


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


@lru_cache(maxsize=2)
def _order(seed: int, epoch: int, size: int) -> Ints:
    return np.random.default_rng([seed, epoch]).permutation(size)


class Source:
    """An epoch is every frame of the data sets and so many fresh `scenes`, shuffled together."""

    def __init__(
        self, data: Sequence[Path], scenes: int, mano: ManoModel | None, templates: dict[str, Template], seed: int
    ) -> None:
        self._seed, self.templates = seed, templates
        self._readers = [read for root in data for read in open_dataset(root, "train", mano, templates).readers]
        self.size = len(self._readers) + scenes
        if not self.size:
            raise DataError("There is nothing to train on. Give --data, or more than 0 --scenes.")
        self._kept: list[GraspFrame] = []

    def keep_only(self, count: int, library: Library | None) -> None:
        """From now on, an epoch is the same `count` frames. Its scenes are rendered once, from `library`."""
        self._kept, scenes = self.draw(0, min(count, self.size))
        if library:
            self._kept += render_grasps(library, scenes, self.templates)
        self.size = len(self._kept)

    def draw(self, start: int, count: int) -> tuple[list[GraspFrame], int]:
        """The frames among the run's samples from number `start` on, and how many of those samples are scenes."""
        places = (divmod(sample, self.size) for sample in range(start, start + count))
        indices = [_order(self._seed, epoch, self.size)[place] for epoch, place in places]
        if self._kept:
            return [self._kept[index] for index in indices], 0
        with ThreadPoolExecutor(8) as pool:
            frames = list(pool.map(lambda i: self._readers[i](), [i for i in indices if i < len(self._readers)]))
        return [GraspFrame.of(frame, self.templates) for frame in frames], count - len(frames)


class Meshes(nn.Module):
    regressor: Tensor  # (21, 778)
    hand_faces: Tensor
    vertices: Tensor  # (objects, 1000, 3)
    faces: Tensor  # (objects, F, 3), padded with faces of no area
    corners: Tensor  # (objects, 8, 3)
    turns: Tensor  # (objects, 2, 3, 3)

    def __init__(self, hand: HandModel, templates: list[Template]) -> None:
        super().__init__()
        most = max(len(template.faces) for template in templates)
        arrays = {
            "regressor": hand.regressor,
            "hand_faces": hand.faces,
            "vertices": np.stack([template.vertices for template in templates]),
            "faces": np.stack([np.pad(t.faces, ((0, most - len(t.faces)), (0, 0))) for t in templates]),
            "corners": np.stack([template.corners for template in templates]),
            "turns": np.stack([published_turns(template.name) for template in templates]),
        }
        for name, array in arrays.items():
            tensor = torch.tensor(array)
            self.register_buffer(name, tensor.float() if tensor.is_floating_point() else tensor.long(), False)

    def posed(self, number: Tensor, rotation: Tensor, translation: Tensor) -> Tensor:
        """The objects' vertices (B, 1000, 3)."""
        return self.vertices[number] @ rotation.mT + translation[:, None]

    @torch.no_grad()
    def seen_vertices(self, pixels: Tensor, depths: Tensor, number: Tensor, size: int) -> Tensor:
        """For each pixel (B, size, size), the nearest vertex of the surface that it shows, or −1.

        `pixels` (B, 1778, 2) and `depths` (B, 1778, 1) are of the hand's vertices, then the object's.
        """
        count, vertices = pixels.shape[:2]
        images = torch.arange(count, device=pixels.device)
        faces = torch.cat([self.hand_faces.expand(count, -1, -1), self.faces[number] + HAND_VERTICES], 1)
        faces = (faces + vertices * images[:, None, None]).flatten(0, 1)
        screen, both_sides = torch.cat([pixels, depths], 2).flatten(0, 1), torch.cat([faces, faces.flip(1)])
        covered, corners, weights = rasterize(screen, both_sides, images.repeat_interleave(vertices), count, size)
        seen = torch.full((count * size * size,), -1, device=pixels.device)
        seen[covered] = corners.gather(0, weights.max(0, keepdim=True).indices)[0] % vertices
        return seen.view(count, size, size)
