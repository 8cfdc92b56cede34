"""Pose the rig like recorded hands, so that test scenes show grasps that the generator did not make."""

from pathlib import Path

import numpy as np
import torch

from handhold.geometry.skeleton import wrist_rotation
from handhold.modeling.layers.rotations import from_small_turn
from handhold.synthetic.scenes.grasps import Grasps, mirror_signs
from handhold.synthetic.scenes.poses import BLENDS, grasp_poses, with_arm
from handhold.synthetic.scenes.rig import BONES, RING_METACARPAL, Build, Rig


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
