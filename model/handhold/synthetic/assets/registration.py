"""Lay the rig flat on a reference hand, and find the places on its skin that match the reference's vertices."""

from dataclasses import replace

import numpy as np
import torch
import trimesh
from scipy import optimize, sparse
from scipy.spatial import KDTree
from torch import Tensor

from handhold.arrays import Floats, Ints
from handhold.geometry.skeleton import BONE_JOINTS
from handhold.modeling.layers.rotations import about_axis, from_axes, from_small_turn
from handhold.synthetic.scenes.rig import BONES, FINGERS, FOREARM, PALM, UPPER_ARM, Build, Rig

FINGER_JOINTS = list(BONE_JOINTS[1:])


def _nearest(points: Floats, normals: Floats, among: Floats, their_normals: Floats) -> Ints:
    """For each point, the nearest of `among` that faces about the same way."""
    return np.asarray(KDTree(np.hstack([among, 0.006 * their_normals])).query(np.hstack([points, 0.006 * normals]))[1])


def _baked(rig: Rig, angles: Tensor, stretch: Tensor, rotation: Tensor, shift: Tensor) -> Rig:
    """The rig with this pose as its rest pose."""
    blends = torch.eye(len(rig.vertex_blends) + 1)[:, 1:]
    build = Build(blends, stretch.expand(len(blends), -1, -1))
    angles = angles.expand(len(blends), -1, -1)
    maps = rig.bones(angles, build)
    pivots = rig.pivots + torch.einsum("bs,sjc->bjc", blends, rig.pivot_blends)
    pivots = ((maps[..., :3] @ pivots[..., None])[..., 0] + maps[..., 3]) @ rotation.T + shift
    vertices = rig.skin(angles, build)[0] @ rotation.T + shift
    axes = rotation @ maps[0, ..., :3] @ rig.axes
    normals = trimesh.Trimesh(vertices[0], rig.faces, process=False).vertex_normals
    return replace(
        rig,
        vertices=vertices[0],
        normals=torch.tensor(normals, dtype=torch.float32),
        pivots=pivots[0],
        axes=from_axes(axes[..., 1], axes[..., 2]),
        vertex_blends=vertices[1:] - vertices[0],
        pivot_blends=pivots[1:] - pivots[0],
    )


def flatten(rig: Rig, reference: trimesh.Trimesh, joints: Floats) -> Rig:
    """Pose and stretch the bones until the skin lies on `reference`, whose joints (21, 3) are in the wrist's frame."""
    target, target_joints = torch.tensor(reference.vertices).float(), torch.tensor(joints).float()
    target_normals = torch.tensor(reference.vertex_normals).float()
    angles, log_stretch = torch.zeros(1, BONES, 3), torch.zeros(1, BONES, 3)
    turn, shift, size = torch.zeros(3), torch.zeros(3), torch.zeros(())
    optimizer = torch.optim.Adam([p.requires_grad_() for p in (angles, log_stretch, turn, shift, size)], 0.01)
    free = torch.ones(BONES, 3)
    free[[PALM, UPPER_ARM]] = free[:, 1] = 0
    free[5, 1] = 1
    steps = 500
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = 0.02 * (1 - step / steps)
        rotation = from_small_turn(turn) @ rig.axes[PALM].T
        offset = 0.1 * shift - rotation @ rig.pivots[PALM]
        build = Build(torch.zeros(1, len(rig.vertex_blends)), (log_stretch + size).exp())
        maps = rig.bones(angles * free, build)[0]
        pivots = ((maps[..., :3] @ rig.pivots[..., None])[..., 0] + maps[..., 3]) @ rotation.T + offset
        skin, normals = (part[0] @ rotation.T for part in rig.skin(angles * free, build))
        skin = skin + offset
        loss = (pivots[FINGERS] - target_joints[FINGER_JOINTS]).square().sum(1).mean() * (1 if step < 100 else 0.05)
        loss += 4e-4 * log_stretch.square().mean() + 2e-5 * angles.square().mean()
        if step >= 100:
            ours = (skin.detach().numpy(), normals.detach().numpy())
            theirs = (reference.vertices, reference.vertex_normals)
            loss += (skin[_nearest(*theirs, *ours)] - target).square().sum(1).mean()
            match = _nearest(*ours, *theirs)
            gap = ((skin - target[match]) * target_normals[match]).sum(1)
            loss += 0.5 * gap[skin[:, 1] > 0].square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    with torch.no_grad():
        flat = _baked(rig, angles * free, build.stretch, rotation, offset)
    # Flexing the wrist and the elbow then turns about the palm's own axes.
    flat.axes[[PALM, FOREARM]] = torch.eye(3)
    # A finger's flexion axis tilts a little, so that curled fingers converge on the base of the thumb.
    tilt = torch.tensor([0.0, 0.0, 0.0, 0.06, 0.15]).repeat_interleave(3)
    flat.axes[FINGERS] @= about_axis(1, tilt)
    return flat


def match_vertices(rig: Rig, reference: trimesh.Trimesh) -> Ints:
    """A different vertex of the rig for each reference vertex, after sliding the reference smoothly onto the skin."""
    skin, normals = rig.vertices.numpy(), rig.normals.numpy()
    count = len(reference.vertices)
    laplacian = sparse.csgraph.laplacian(reference.edges_sparse.maximum(reference.edges_sparse.T).astype(float))
    places = np.array(reference.vertices)
    for stiffness in np.geomspace(10, 0.3, 12):
        pull = skin[_nearest(places, reference.vertex_normals, skin, normals)] - reference.vertices
        places = reference.vertices + sparse.linalg.spsolve((sparse.eye(count) + stiffness * laplacian).tocsc(), pull)
    cost = ((places[:, None] - skin) ** 2).sum(-1) + 1e-5 * (1 - reference.vertex_normals @ normals.T)
    return np.asarray(optimize.linear_sum_assignment(cost)[1])
