"""The paper's losses. Its only published weight is the silhouette's; the others are ours."""

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from handhold.modeling.paper.config import DEPTH_REACH, LIXELS, SIZE
from handhold.modeling.paper.network import PaperNetwork
from handhold.training.frames import HAND_VERTICES, Meshes
from handhold.training.losses import Terms, length, mesh_losses, silhouette_loss
from handhold.training.optimizer import mixed_precision
from handhold.training.paper.batches import PaperBatch

NEAREST = 0.05  # metres; keeps an untrained object's projection finite
OVERLAPPING = 0.02  # metres of corner loss; the silhouette would only push an object that is further off out of view


def project(points: Tensor, matrix: Tensor) -> Tensor:
    """The crop's pixels (B, N, 2)."""
    return (points @ matrix.mT)[..., :2] / points[..., 2:].clamp(min=NEAREST)


def _in_metres(lixels: Tensor, batch: PaperBatch) -> Tensor:
    """`pipeline.paper_crop.from_lixels`, batched and with gradients."""
    depth = batch.points[:, :1, 2:] + (lixels[..., 2:] / (LIXELS / 2) - 1) * DEPTH_REACH
    rays = (lixels[..., :2] * (SIZE / LIXELS) - batch.matrix[:, None, :2, 2]) / batch.matrix[:, None, [0, 1], [0, 1]]
    return torch.cat([rays * depth, depth], 2)


def corner_loss(
    corners: Tensor, turns: Tensor, pose: tuple[Tensor, Tensor], truth: tuple[Tensor, Tensor]
) -> tuple[Tensor, Tensor]:
    """The least mean error (B,) of `corners` (B, 8, 3) over `turns` (B, K, 3, 3), and the true rotation that has it."""
    rotations = truth[0][:, None] @ turns
    misses = corners[:, None] @ (pose[0][:, None] - rotations).mT + (pose[1] - truth[1])[:, None, None]
    least, best = misses.abs().mean((2, 3)).min(1)
    return least, rotations[torch.arange(len(best)), best]


class PaperLosses(nn.Module):
    """The network with its losses. Only the network runs in bfloat16, where it is fast."""

    def __init__(self, network: PaperNetwork, meshes: Meshes) -> None:
        super().__init__()
        self.network, self.meshes = network, meshes

    def _true_mask(self, batch: PaperBatch) -> Tensor:
        """The part of the object that the hand leaves visible, drawn from the labels."""
        posed = self.meshes.posed(batch.number, batch.rotation, batch.translation)
        points = torch.cat([batch.points[:, 21:], posed], 1)
        seen = self.meshes.seen_vertices(project(points, batch.matrix), points[..., 2:], batch.number, SIZE)
        return (seen >= HAND_VERTICES).long()

    def forward(self, batch: PaperBatch) -> Terms:
        network, meshes, mask = self.network, self.meshes, self._true_mask(batch)
        with mixed_precision(batch.image.device):
            image, hand, held = network.encode(batch.image)
            found = network.decode(image, hand, held, batch.number)
            joints, mask_logits = network.joint_head(hand.layer4)[0], network.mask_head(held)
        true_joints, true_hand, true_object = batch.lixels.split([21, HAND_VERTICES, 1000], 1)
        refined = found.rough_hand + found.offsets
        vertices, true_vertices = _in_metres(refined, batch), batch.points[:, 21:]
        lean, stretch = mesh_losses(vertices, true_vertices, meshes.hand_faces)

        translation = batch.points[:, 0] + found.translation
        poses = (found.rotation, translation), (batch.rotation, batch.translation)
        corners, rotation = corner_loss(meshes.corners[batch.number], meshes.turns[batch.number], *poses)
        posed, true_posed = (meshes.posed(batch.number, *pose) for pose in poses)
        outline, true_outline = (project(points, batch.matrix) * 2 / SIZE - 1 for points in (posed, true_posed))
        nearest_posed = meshes.posed(batch.number, rotation, batch.translation)

        def rough_error(lixels: Tensor, truth: Tensor) -> Tensor:
            return (lixels - truth.clamp(0, LIXELS - 1)).abs().mean()

        return {
            "rough_joints": rough_error(joints, true_joints),
            "rough_hand": rough_error(found.rough_hand, true_hand),
            "rough_object": rough_error(found.rough_object, true_object),
            "hand": (refined - true_hand).abs().mean(),
            "joints": (meshes.regressor @ refined - true_joints).abs().mean(),
            "normals": 0.3 * lean.mean(),
            "edges": 100 * stretch.mean(),
            "mask": cross_entropy(mask_logits.float(), mask),
            "rotation": (found.rotation - rotation).abs().mean(),
            "translation": 10 * (translation - batch.translation).abs().mean(),
            "corners": 30 * corners.mean(),
            "silhouette": 10 * (silhouette_loss(outline, true_outline) * (corners < OVERLAPPING)).mean(),
            "hand_mm": 1000 * length(vertices - true_vertices).mean(),
            "object_mm": 1000 * length(posed - nearest_posed).mean(),
        }
