"""Test scenes: the rig posed like recorded hands, which training never saw, rendered as labelled frames."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from handhold.arrays import Pixels
from handhold.datasets.frames import Frame
from handhold.geometry.skeleton import wrist_rotation
from handhold.modeling.layers.rotations import from_small_turn
from handhold.synthetic.scenes.grasps import Grasps, mirror_signs
from handhold.synthetic.scenes.layout import GRASP, lay_out
from handhold.synthetic.scenes.library import Library
from handhold.synthetic.scenes.poses import BLENDS, grasp_poses, with_arm
from handhold.synthetic.scenes.raster import on_plane
from handhold.synthetic.scenes.render import render, render_depth
from handhold.synthetic.scenes.rig import BONES, RING_METACARPAL, Build, Rig

SIZE, LEAST_PIXELS = 640, 400
SEED = 987_654  # of textures, light and cameras; no training run uses it


def fit_grasps(rig: Rig, recorded: Path, names: list[str], each: int) -> Grasps:
    """`each` grasps of every object in an npz of `joints` (N, 21, 3) in the object's frame, `side` and `object`."""
    with np.load(recorded) as file:
        rng = np.random.default_rng(0)
        rows = np.concatenate([rng.permutation(np.flatnonzero(file["object"] == name))[:each] for name in names])
        joints, sides, objects = (file[key][rows] for key in ("joints", "side", "object"))
    count, cpu, target = len(rows), torch.device("cpu"), torch.tensor(joints).float()
    left = torch.tensor(sides == "left")
    start = torch.tensor(np.array([wrist_rotation(*hand) for hand in zip(joints, sides, strict=True)])).float()
    typical = with_arm(grasp_poses(256, cpu).mean(0).repeat(count, 1, 1))
    bend, motion = torch.zeros_like(typical, requires_grad=True), torch.zeros(count, 7, requires_grad=True)
    optimizer, steps = torch.optim.Adam([bend, motion]), 120
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = 0.05 * (1 - step / steps)
        angles = typical + bend * (torch.arange(BONES) >= RING_METACARPAL)[:, None]
        build = Build(torch.zeros(count, BLENDS), (0.2 * motion[:, 6, None, None]).exp().expand(-1, BONES, 3))
        rotation, translation = start @ from_small_turn(0.3 * motion[:, :3]), target[:, 0] + 0.02 * motion[:, 3:6]
        posed = rig.regressor @ rig.skin(angles, build, rig.mesh_indices)[0]
        error = (posed * mirror_signs(left)) @ rotation.mT + translation[:, None] - target
        optimizer.zero_grad()
        (error.square().sum() + 1e-4 * (bend.square() * torch.tensor([1, 10, 3])).sum()).backward()
        optimizer.step()
    fitted = (tensor.detach() for tensor in (angles, build.blend, build.stretch, rotation, translation))
    return Grasps(torch.tensor([names.index(name) for name in objects]), left, *fitted)


def render_frames(library: Library, grasps: Grasps, kind: int, with_depth: bool = False) -> list[Frame]:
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
        layout = replace(layout, tan=(1.5 * extent).maximum(1.4 * places.abs().amax((1, 2))))
        depth = render_depth(library, layout, SIZE)[0].numpy().copy() if with_depth else None
        scene = render(library, layout, SIZE)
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
                touching=True if kind == GRASP else None,  # a reaching hand may brush its object
                depth=depth,
            )
            frames.append(frame)
    return frames


def render_images(material: Path, count: int) -> list[Pixels]:
    """Scenes of every kind, as training sees them."""
    torch.manual_seed(0)
    library = Library(material, torch.device("cpu"), 512)
    return [render(library, lay_out(library, 1)).image[0].permute(1, 2, 0).contiguous().numpy() for _ in range(count)]
