"""Wide renders of given grasps, as labelled frames."""

from dataclasses import replace
from pathlib import Path

import torch

from handhold.arrays import Pixels
from handhold.datasets.frames import Frame
from handhold.scenes.grasps import Grasps
from handhold.scenes.layout import lay_out
from handhold.scenes.library import Library
from handhold.scenes.render import render
from handhold.training.crops import on_plane

SIZE, CHUNK, LEAST_PIXELS = 640, 1, 400
SEED = 987_654  # of textures, light and cameras; no training run uses it


def render_frames(library: Library, grasps: Grasps, kind: int) -> list[Frame]:
    """A scene of `kind` for each grasp, with hand and object in about a third of its width.

    Scenes that hide nearly all of the hand or the object are left out.
    """
    frames = []
    for start in range(0, len(grasps), CHUNK):
        chunk = grasps[start : start + CHUNK]
        layout = lay_out(library, len(chunk), (0.0,) * kind + (1.0,), chunk)
        handled = library.shapes.patch_centres[chunk.shape] @ layout.rotation[:, 0].mT + layout.translation[:, :1]
        places = on_plane(torch.cat([layout.skin[:, library.rig.mesh_indices], handled], 1))
        extent = (places.amax(1) - places.amin(1)).amax(1)
        scenes = render(library, replace(layout, tan=(1.5 * extent).maximum(1.4 * places.abs().amax((1, 2)))), SIZE)
        for row in torch.nonzero(scenes.visible.amin(1) * SIZE**2 > LEAST_PIXELS)[:, 0].tolist():
            focal, middle, shape = SIZE / 2 / float(scenes.tan[row]), (SIZE - 1) / 2, int(chunk.shape[row])
            frame = Frame(
                name=str(start + row),
                image=scenes.image[row].permute(1, 2, 0).contiguous().numpy(),
                intrinsics=(focal, focal, middle, middle),
                side="left" if scenes.left[row] else "right",
                object=library.names[shape] if shape < len(library.names) else None,
                rotation=scenes.rotation[row, 0].numpy(),
                translation=scenes.translation[row, 0].numpy(),
                wrist=scenes.joints[row, 0].numpy(),
                joints=scenes.joints[row].numpy(),
                vertices=scenes.vertices[row].numpy(),
            )
            frames.append(frame)
    return frames


def render_images(material: Path, count: int) -> list[Pixels]:
    """Scenes of every kind, as training sees them."""
    torch.manual_seed(0)
    library = Library(material, torch.device("cpu"), 512)
    return [render(library, lay_out(library, 1)).image[0].permute(1, 2, 0).contiguous().numpy() for _ in range(count)]
