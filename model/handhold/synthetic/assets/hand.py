"""Build handhold's hand from Anny's arm. A reference in MANO's topology says only where vertices and joints belong."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import trimesh
from scipy import optimize
from torch import Tensor

from handhold.arrays import Floats
from handhold.bundle.hand_model import HandModel
from handhold.geometry.skeleton import TIP_JOINTS, TIP_VERTICES, wrist_rotation
from handhold.synthetic.assets.anny_arm import anny_arm
from handhold.synthetic.assets.registration import FINGER_JOINTS, flatten, match_vertices
from handhold.synthetic.assets.remesh import boundary_edges, triangulate
from handhold.synthetic.scenes.poses import free_poses, grasp_poses, random_builds, with_arm
from handhold.synthetic.scenes.rig import BONE_PARENTS, FINGERS, PALM, Build, Rig


def _random_hands(count: int) -> tuple[Tensor, Build]:
    cpu = torch.device("cpu")
    return with_arm(torch.cat([free_poses(count // 2, cpu), grasp_poses(count // 2, cpu)])), random_builds(count, cpu)


def _regressor(rig: Rig, kept: Tensor, joints: Floats) -> Floats:
    """Weights (21, 778) that follow `joints`, each fixed to the bone before it, through many poses."""
    torch.manual_seed(0)
    angles, build = _random_hands(600)
    angles[::2] = 0  # half stay flat, where the joints are known exactly
    build = Build(0 * build.blend, build.stretch)
    posed = rig.skin(angles, build, kept)[0].numpy()
    bones = [PALM if joint == 0 else BONE_PARENTS[FINGERS.start + joint - 1 - (joint - 1) // 4] for joint in range(20)]
    maps = rig.bones(angles, build)[:, bones].numpy()
    regressor = np.zeros((21, len(kept)))
    for joint in set(range(21)) - set(TIP_JOINTS):
        near = np.argsort(np.linalg.norm(rig.vertices[kept].numpy() - joints[joint], axis=1))[:70]
        offsets = posed[:, near] - (maps[:, joint] @ np.r_[joints[joint], 1])[:, None]
        fit = offsets.transpose(0, 2, 1).reshape(-1, len(near)) * 1000 / len(posed) ** 0.5
        system = np.vstack([np.full(len(near), 100), fit, 3 * np.eye(len(near))])  # sum to 1, fit, and spread out
        weights = optimize.nnls(system, 100 * np.eye(len(system))[0])[0]
        regressor[joint, near] = weights / weights.sum()
    regressor[list(TIP_JOINTS), list(TIP_VERTICES)] = 1
    return regressor.astype(np.float32)


def build_hand(reference_mesh: Path, reference_regressor: Path) -> tuple[Rig, HandModel]:
    """The rig and the served hand, given a flat right hand in MANO's topology (metres) and a 21×778 regressor."""
    reference = trimesh.load_mesh(reference_mesh, process=False, maintain_order=True)
    joints = np.load(reference_regressor) @ reference.vertices
    rotation = wrist_rotation(joints, "right")
    reference = trimesh.Trimesh((reference.vertices - joints[0]) @ rotation, reference.faces, process=False)
    joints = (joints - joints[0]) @ rotation

    rig = flatten(anny_arm(), reference, joints)
    # Anny's fingers turn 4 to 15 mm nearer the back of the hand, which would shorten MANO's bones as they bend.
    rig.pivots[FINGERS] = torch.tensor(joints[FINGER_JOINTS]).float()
    kept = match_vertices(rig, reference)
    arm = trimesh.Trimesh(rig.vertices, rig.faces, process=False)
    rim = kept[boundary_edges(reference)[:, 0]]
    nearest_rim = rim[np.linalg.norm(arm.vertices[:, None, ::2] - arm.vertices[rim, ::2], axis=-1).argmin(1)]
    beyond = np.flatnonzero(arm.vertices[:, 1] < arm.vertices[nearest_rim, 1] - 0.002)
    vertices, weights = rig.vertices.numpy()[kept], rig.weights.numpy()[kept]
    regressor = _regressor(rig, torch.from_numpy(kept), joints)
    weights = np.hstack([weights[:, : FINGERS.start].sum(1, keepdims=True), weights[:, FINGERS]])
    hand = HandModel(vertices, triangulate(arm, kept, rim, beyond).astype(np.int32), regressor, weights)
    return replace(rig, mesh_indices=torch.from_numpy(kept), regressor=torch.from_numpy(regressor)), hand


def joint_disagreement(rig: Rig, regressor: Floats, count: int = 1000) -> Floats:
    """Distances (count, 21) in metres between the rig's joints and another regressor's, on random hands."""
    vertices = rig.skin(*_random_hands(count), rig.mesh_indices)[0].numpy()
    distances: Floats = np.linalg.norm((rig.regressor.numpy() - regressor) @ vertices, axis=-1)
    return distances
