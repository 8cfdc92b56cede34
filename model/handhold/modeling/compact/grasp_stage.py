"""Bring the rough hand and object into one metric frame, and refine both."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from handhold.geometry.depth import fuse_depths
from handhold.modeling.compact.hand_stage import HandStage
from handhold.modeling.compact.object_stage import ObjectStage
from handhold.modeling.layers.refiner import Nodes, Refiner, RefinerConfig, sample_at
from handhold.modeling.layers.rotations import from_small_turn

UNIT = 0.1  # metres to each unit of the nodes' places
NEIGHBOURS = 9
COMPACT_REFINER = RefinerConfig(width=48, attention_channels=32, attention_kernel=1, nearness=8.0, averaged=True)


class Pair(NamedTuple):
    """Fields of `RoughHand` and `RoughObject`, each in its own crop's frame, and how the two crops relate."""

    hand_vertices: Tensor
    hand_depth_error: Tensor
    hand_reach: Tensor
    hand_reach_error: Tensor
    hand_features: Tensor
    hand_summary: Tensor
    hand_tan: Tensor
    object_number: Tensor
    object_rotation: Tensor
    object_translation: Tensor
    object_depth_error: Tensor
    object_features: Tensor
    object_summary: Tensor
    object_tan: Tensor
    object_to_hand: Tensor  # (B, 3, 3); mirrors when the hand is a left one


class Grasp(NamedTuple):
    """The hand in its crop's frame and the object's pose in its own, in metres."""

    vertices: Tensor  # (B, 778, 3)
    rotation: Tensor  # (B, 3, 3)
    translation: Tensor  # (B, 3)
    touching: Tensor  # (B,) logit
    joined_vertices: Tensor  # the rough results at their joined depths
    joined_translation: Tensor


class GraspStage(nn.Module):
    templates: Tensor
    template_normals: Tensor
    template_neighbours: Tensor
    hand_neighbours: Tensor
    regressor: Tensor

    def __init__(self, objects: int, config: RefinerConfig = COMPACT_REFINER) -> None:
        super().__init__()
        width, summaries = config.width, HandStage.SUMMARY + ObjectStage.SUMMARY + 18
        self.hand_pixels = nn.Conv2d(HandStage.WIDTH, 24, 1)
        self.object_pixels = nn.Conv2d(ObjectStage.WIDTH, 24, 1)
        self.shared = nn.Sequential(nn.Linear(summaries, 128), nn.SiLU(), nn.Linear(128, 2 * width + 3))
        self.touching = nn.Sequential(nn.Linear(summaries + 1, 64), nn.SiLU(), nn.Linear(64, 1))
        self.hand_identity = nn.Parameter(0.3 * torch.randn(778, width))
        self.hand_input, self.object_input = nn.Linear(24 + 6, width), nn.Linear(24 + 12, width)
        self.refiner = Refiner(width, width, config)
        for branch in (self.refiner.hand, self.refiner.object):
            branch.last.second.weight.data *= 0.1
        self.register_buffer("templates", torch.zeros(objects, 1000, 3))
        self.register_buffer("template_normals", torch.zeros(objects, 1000, 3))
        self.register_buffer("template_neighbours", torch.zeros(objects, 1000, NEIGHBOURS, dtype=torch.int16))
        self.register_buffer("hand_neighbours", torch.zeros(1, 778, NEIGHBOURS, dtype=torch.int16))
        self.register_buffer("regressor", torch.zeros(21, 778))

    def forward(self, pair: Pair) -> Grasp:
        def pick(table: Tensor) -> Tensor:
            # Indexing exports as GatherND, which before ONNX Runtime 1.31 reads freed memory in a CUDA graph.
            return table.index_select(0, pair.object_number)

        full_precision = torch.autocast(pair.hand_tan.device.type, enabled=False)
        with full_precision:
            joints = self.regressor @ pair.hand_vertices
            range_ratio = pair.object_translation.norm(dim=1) / joints.mean(1).norm(dim=1)
            log_errors = pair.hand_depth_error, pair.object_depth_error, pair.hand_reach_error
            hand_factor, object_factor, gap, _ = fuse_depths(
                torch, range_ratio, pair.hand_reach, pair.hand_tan, *log_errors
            )
            vertices = pair.hand_vertices * hand_factor[:, None, None]
            translation = pair.object_translation * object_factor[:, None]
            template, to_hand = pick(self.templates), pair.object_to_hand.mT
            arms = template @ pair.object_rotation.mT
            centre = vertices.mean(1, keepdim=True)
            origin = (translation[:, None] @ to_hand - centre) / UNIT
            hand_places, object_arms = (vertices - centre) / UNIT, arms @ to_hand / UNIT
            object_places = origin + object_arms
            normals = pick(self.template_normals) @ pair.object_rotation.mT @ to_hand
            seen = arms + pair.object_translation[:, None]
            hand_pixels = vertices[..., :2] / (vertices[..., 2:] * pair.hand_tan[:, None, None])
            object_pixels = seen[..., :2] / (seen[..., 2:] * pair.object_tan[:, None, None])
        errors = [pair.hand_depth_error + 3, pair.object_depth_error + 3, pair.hand_reach_error]
        facts = torch.stack([10 * gap, 10 * hand_factor.log(), pair.hand_reach, *errors], 1)
        summaries = [pair.hand_summary, pair.object_summary, facts, 2 * origin[:, 0], pair.object_to_hand.flatten(1)]
        shared = self.shared(torch.cat(summaries, 1))[:, None]
        gaps = hand_places[:, ::12].mT[..., None] - object_places[:, ::8].mT[:, :, None]
        nearest = gaps.square().sum(1).amin((1, 2)).sqrt()
        touching = self.touching(torch.cat([*summaries, 4 * nearest[:, None]], 1))[:, 0].float()
        for_hand, for_object = shared[..., 3:].chunk(2, 2)
        hand_inputs = [
            sample_at(self.hand_pixels(pair.hand_features).float(), hand_pixels),
            2 * hand_places,
            2 * (hand_places - origin),
        ]
        object_inputs = [
            sample_at(self.object_pixels(pair.object_features).float(), object_pixels),
            2 * object_places,
            2 * object_arms,
            normals,
            template / UNIT,
        ]
        offsets, votes = self.refiner(
            Nodes(
                self.hand_input(torch.cat(hand_inputs, 2)) + for_hand + self.hand_identity,
                hand_places,
                self.hand_neighbours.long(),
            ),
            Nodes(
                self.object_input(torch.cat(object_inputs, 2)) + for_object,
                object_places,
                pick(self.template_neighbours.long()),
            ),
        )
        with full_precision:
            weight, shift, turn = votes.float().split([1, 3, 3], 2)
            weight = weight.softmax(1)
            # Votes are cast in the hand's frame. A turn is an axial vector, so a mirror also reverses it.
            turn = (weight * (turn + torch.linalg.cross(object_arms, shift))).sum(1, keepdim=True) @ pair.object_to_hand
            handedness = (torch.linalg.cross(to_hand[:, 0], to_hand[:, 1]) * to_hand[:, 2]).sum(1, keepdim=True)
            shift = ((weight * shift).sum(1, keepdim=True) + shared[..., :3]) @ pair.object_to_hand
            rotation = from_small_turn(0.1 * handedness * turn[:, 0]) @ pair.object_rotation
            return Grasp(
                vertices + 0.01 * offsets.float(),
                rotation,
                translation + 0.02 * shift[:, 0],
                touching,
                vertices,
                translation,
            )
