"""Build handhold's hand from Anny's arm. A reference in MANO's topology says only where vertices and joints belong."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import trimesh
from scipy import optimize
from torch import Tensor

from handhold.arrays import Floats
from handhold.assets.anny_arm import anny_arm
from handhold.assets.registration import flatten, match_vertices
from handhold.assets.remesh import boundary_edges, triangulate
from handhold.hand_model import HandModel
from handhold.scenes.poses import free_poses, grasp_poses, random_builds, with_arm
from handhold.scenes.rig import FINGERS, Rig
from handhold.skeleton import TIP_JOINTS, TIP_VERTICES, wrist_rotation


def _regressor(vertices: Floats, joints: Floats) -> Floats:
    """Weights (21, 778) that put each joint among the vertices around it, spread as evenly as they can be."""
    regressor = np.zeros((21, len(vertices)))
    for row, joint in zip(regressor, joints, strict=True):
        offsets = vertices - joint
        distance = np.linalg.norm(offsets, axis=1)
        near = np.argsort(distance)[:60]
        penalty = np.diag((distance[near] / distance[near].mean()) ** 2)
        system = np.vstack([2000 * offsets[near].T, np.full(len(near), 100), penalty])
        weights = optimize.nnls(system, np.r_[0, 0, 0, 100, np.zeros(len(near))])[0]
        row[near] = weights / weights.sum()
    regressor[list(TIP_JOINTS)] = np.eye(len(vertices))[list(TIP_VERTICES)]
    return regressor.astype(np.float32)


def build_hand(reference_mesh: Path, reference_regressor: Path) -> tuple[Rig, HandModel]:
    """The rig and the served hand, given a flat right hand in MANO's topology (metres) and a 21×778 regressor."""
    reference = trimesh.load_mesh(reference_mesh, process=False, maintain_order=True)
    joints = np.load(reference_regressor) @ reference.vertices
    rotation = wrist_rotation(joints, "right")
    reference = trimesh.Trimesh((reference.vertices - joints[0]) @ rotation, reference.faces, process=False)
    joints = (joints - joints[0]) @ rotation

    rig = flatten(anny_arm(), reference, joints)
    kept = match_vertices(rig, reference)
    arm = trimesh.Trimesh(rig.vertices, rig.faces, process=False)
    rim = kept[boundary_edges(reference)[:, 0]]
    nearest_rim = rim[np.linalg.norm(arm.vertices[:, None, ::2] - arm.vertices[rim, ::2], axis=-1).argmin(1)]
    beyond = np.flatnonzero(arm.vertices[:, 1] < arm.vertices[nearest_rim, 1] - 0.002)
    vertices, weights = rig.vertices.numpy()[kept], rig.weights.numpy()[kept]
    regressor = _regressor(vertices, joints)
    weights = np.hstack([weights[:, : FINGERS.start].sum(1, keepdims=True), weights[:, FINGERS]])
    hand = HandModel(vertices, triangulate(arm, kept, rim, beyond).astype(np.int32), regressor, weights)
    return replace(rig, mesh_indices=torch.from_numpy(kept), regressor=torch.from_numpy(regressor)), hand


def joint_disagreement(rig: Rig, regressor: Floats, poses: int = 500) -> Tensor:
    """Distances (2·poses, 21) in metres between the rig's joints and another regressor's, on random hands."""
    device = rig.vertices.device
    angles = with_arm(torch.cat([free_poses(poses, device), grasp_poses(poses, device)]))
    vertices, _ = rig.skin(angles, random_builds(len(angles), device), rig.mesh_indices)
    return torch.linalg.vector_norm((rig.regressor - torch.tensor(regressor).float()) @ vertices, dim=-1)  # type: ignore[no-any-return]
