"""Wide renders of given grasps, as labelled frames."""

from dataclasses import replace
from pathlib import Path

import torch

from handhold.arrays import Pixels
from handhold.datasets.frames import Frame
from handhold.synthetic.scenes.grasps import Grasps
from handhold.synthetic.scenes.layout import lay_out
from handhold.synthetic.scenes.library import Library
from handhold.synthetic.scenes.render import render
from handhold.training.crops import on_plane

SIZE, LEAST_PIXELS = 640, 400
SEED = 987_654  # of textures, light and cameras; no training run uses it


def render_frames(library: Library, grasps: Grasps, kind: int) -> list[Frame]:
    """A scene of `kind` for each grasp, with hand and object in about a third of its width.

    Scenes that hide nearly all of the hand or the object are left out.
    """
    frames = []
    for number in range(len(grasps)):
        grasp = grasps[number : number + 1]
        layout = lay_out(library, 1, (0.0,) * kind + (1.0,), grasp)
        handled = library.shapes.patch_centres[grasp.shape] @ layout.rotation[:, 0].mT + layout.translation[:, :1]
        places = on_plane(torch.cat([layout.skin[:, library.rig.mesh_indices], handled], 1))
        extent = (places.amax(1) - places.amin(1)).amax(1)
        scene = render(library, replace(layout, tan=(1.5 * extent).maximum(1.4 * places.abs().amax((1, 2)))), SIZE)
        if scene.visible.min() * SIZE**2 > LEAST_PIXELS:
            focal, middle, shape = SIZE / 2 / float(scene.tan), (SIZE - 1) / 2, int(grasp.shape)
            frame = Frame(
                name=str(number),
                image=scene.image[0].permute(1, 2, 0).contiguous().numpy(),
                intrinsics=(focal, focal, middle, middle),
                side="left" if scene.left else "right",
                object=library.names[shape] if shape < len(library.names) else None,
                rotation=scene.rotation[0, 0].numpy(),
                translation=scene.translation[0, 0].numpy(),
                wrist=scene.joints[0, 0].numpy(),
                joints=scene.joints[0].numpy(),
                vertices=scene.vertices[0].numpy(),
            )
            frames.append(frame)
    return frames


def render_images(material: Path, count: int) -> list[Pixels]:
    """Scenes of every kind, as training sees them."""
    torch.manual_seed(0)
    library = Library(material, torch.device("cpu"), 512)
    return [render(library, lay_out(library, 1)).image[0].permute(1, 2, 0).contiguous().numpy() for _ in range(count)]
