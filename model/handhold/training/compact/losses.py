"""The losses and metrics of every stage of the compact network."""

from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, one_hot

from handhold.bundle.hand_model import HandModel
from handhold.bundle.templates import Template
from handhold.geometry.skeleton import PARENTS
from handhold.modeling.compact.grasp_stage import COMPACT_REFINER, Grasp, GraspStage, Pair
from handhold.modeling.compact.locator import Located
from handhold.modeling.compact.network import CompactNetwork, set_meshes
from handhold.modeling.compact.object_stage import RoughObject
from handhold.modeling.layers.hand_head import HandHead, HandLixels, RoughHand, unproject
from handhold.synthetic.scenes.library import Library
from handhold.synthetic.scenes.raster import on_plane
from handhold.training.augmentation import to_crop
from handhold.training.compact.batches import HandBatch, LocatorBatch, ObjectBatch
from handhold.training.losses import (
    Terms,
    error_likelihood,
    length,
    lixel_cross_entropy,
    masked_mean,
    mesh_losses,
    silhouette_loss,
    smoothed_binary_entropy,
)
from handhold.training.optimizer import mixed_precision

TOUCHING = 0.008  # metres between the nearest vertices of hand and object, which lie about this far apart on each
FULL_WEIGHT_CELLS = 3  # a thing on fewer cells of the locator's maps is too small to count fully


def _over_cells(values: Tensor, cells: Tensor) -> Tensor:
    """The mean over images of the mean over their `cells`, so that small things count as much as large ones."""
    counts = cells.sum((1, 2))
    return masked_mean(torch.where(cells, values, 0).sum((1, 2)) / counts.clamp(min=FULL_WEIGHT_CELLS), counts > 0)


def _circle_error(circles: Tensor, truth: Tensor) -> Tensor:
    error = (circles - truth).abs()
    return error[:, :2].sum(1) / (truth[:, 2].exp() + 0.05) + error[:, 2:].sum(1)


def locator_terms(found: Located, batch: LocatorBatch) -> Terms:
    names = cross_entropy(found.name_cells, batch.name_cells, reduction="none")
    handled_name = cross_entropy(found.handled_name, batch.handled_name, reduction="none", label_smoothing=0.01)
    return {
        "locate_present": masked_mean(
            smoothed_binary_entropy(found.hand_present, batch.hand_present), batch.hand_certain
        ),
        "locate_name": 0.5 * masked_mean(handled_name, batch.handled_certain),
        "locate_cells": 4
        * (
            smoothed_binary_entropy(found.hand_cells[:, 0], batch.hand_cells)
            + smoothed_binary_entropy(found.handled_cells[:, 0], batch.handled_cells)
        ).mean(),
        "locate_cell_names": 1.5 * names.mean() + 0.2 * _over_cells(names, batch.thing_cells),
        "locate_side": _over_cells(
            smoothed_binary_entropy(found.hand_cells[:, 1], batch.right[:, None, None]), batch.hand_cells
        ),
        "locate_hand": _over_cells(_circle_error(found.hand_circles, batch.hand_circles), batch.hand_cells),
        "locate_object": _over_cells(_circle_error(found.object_circles, batch.object_circles), batch.thing_cells),
    }


def _from_wrist(points: Tensor, joints: Tensor) -> Tensor:
    return points - joints[:, :1]


class HandLosses(nn.Module):
    """Of either model's hand. A crop that is mirrored the wrong way teaches only the side and the projection."""

    regressor: Tensor
    faces: Tensor
    parents: Tensor
    shared_joints: Tensor

    def __init__(self, regressor: Tensor, faces: Tensor) -> None:
        super().__init__()
        joint = torch.arange(21)
        # MediaPipe, which labels the photographs, puts the wrist and the knuckles elsewhere than MANO does.
        shared = (joint % 4 != 1) & (joint > 2)
        tables = {"regressor": regressor, "faces": faces, "parents": torch.tensor(PARENTS), "shared_joints": shared}
        for name, table in tables.items():
            self.register_buffer(name, table.clone(), persistent=False)

    def _proportions(self, joints: Tensor) -> Tensor:
        """The bones' shares (B, 21) of their summed length."""
        bones = length(joints - joints.index_select(1, self.parents))
        return bones / bones.sum(1, keepdim=True)

    def forward(self, head: HandHead, rough: RoughHand, lixels: HandLixels, batch: HandBatch) -> Terms:
        solid, exact, flat = batch.solid & batch.right, batch.exact & batch.right, batch.posed & ~batch.solid
        true_joints = batch.points[:, :21]
        depth = true_joints[..., 2].mean(1)
        truth = to_crop(batch.points, depth, batch.tan)
        regressed, error = self.regressor @ lixels.points[:, 21:], (lixels.points - truth).abs()
        joint_errors = error[:, :21] + (regressed - truth[:, :21]).abs()
        axes = zip(lixels.logits, head.lixels.places(), truth.unbind(2), strict=True)
        bins = sum(lixel_cross_entropy(logits[..., :21], places, true[:, :21]).mean(1) for logits, places, true in axes)
        log_half_side = (depth * batch.tan).log()
        at_true_size = unproject(lixels.points[:, 21:], log_half_side, batch.tan)
        lean, stretch = mesh_losses(at_true_size, batch.points[:, 21:], self.faces)
        joints = self.regressor @ rough.vertices
        miss = length(_from_wrist(joints, joints) - _from_wrist(true_joints, true_joints))
        size_error = lixels.log_half_side - log_half_side
        reach_error = rough.reach - (batch.object_range / length(true_joints.mean(1))).log() / batch.tan
        spreads = error_likelihood(miss + 0.002, rough.joint_error).mean(1)
        spreads = spreads + error_likelihood(size_error, rough.depth_error)
        reach = reach_error.abs() + 0.1 * error_likelihood(reach_error, rough.reach_error)
        # Where only the projection is known, the bones' usual proportions say how much each is foreshortened.
        usual = (self._proportions(true_joints) * exact[:, None]).sum(0) / exact.sum().clamp(min=1)
        disproportion = (self._proportions(regressed) - usual).abs().sum(1)
        return {
            "hand_present": smoothed_binary_entropy(rough.present, batch.present).mean(),
            "hand_side": masked_mean(smoothed_binary_entropy(rough.right, batch.right), batch.posed),
            "hand_joints": 8 * masked_mean(joint_errors.mean((1, 2)), solid),
            "hand_vertices": 12 * masked_mean(error[:, 21:].mean((1, 2)), solid),
            "hand_lixels": 4 * masked_mean((lixels.uncorrected - truth).abs().mean((1, 2)), solid),
            "hand_bins": 0.15 * masked_mean(torch.as_tensor(bins), solid),
            "hand_mirrored": 2.5 * masked_mean(error[..., :2].mean((1, 2)), batch.solid & ~batch.right),
            "hand_photos": 12 * (joint_errors[..., :2].mean(2) * (flat[:, None] & self.shared_joints)).mean(),
            "hand_proportions": 3 * (disproportion * (flat & batch.right)).mean(),
            "hand_normals": 0.7 * masked_mean(lean, solid),
            "hand_edges": 100 * masked_mean(stretch, solid),
            "hand_size": 2 * masked_mean(size_error.abs(), solid),
            "hand_spreads": 0.1 * masked_mean(spreads, exact),
            "hand_reach": 0.7 * masked_mean(reach, solid & batch.handles),
            "hand_mm": 1000 * masked_mean(miss.mean(1), exact),
        }


class CompactLosses(nn.Module):
    """The network with its losses.

    With `ablation`, a second refinement stage without attention learns from the same rough results.
    """

    faces: Tensor

    def __init__(self, network: CompactNetwork, faces: Tensor, ablation: bool) -> None:
        super().__init__()
        self.network = network
        objects = len(network.grasp.templates)
        self.ablation = GraspStage(objects, replace(COMPACT_REFINER, attention_channels=0)) if ablation else None
        self.register_buffer("faces", faces, persistent=False)
        self.hand_losses = HandLosses(network.grasp.regressor, faces)

    def _object_terms(self, rough: RoughObject, batch: ObjectBatch) -> Terms:
        stage = self.network.object
        known = batch.name < len(stage.patch_centres)
        closeness = batch.rotation.flatten(1) @ stage.rotations.flatten(1).T
        candidates = -((22 * closeness).softmax(1) * rough.candidates.log_softmax(1)).sum(1)
        turn = length((rough.rotation - batch.rotation).flatten(1)) / 2**0.5
        depth_error = (rough.translation[:, 2] / batch.translation[:, 2]).log()
        centre_error = (on_plane(rough.translation) - on_plane(batch.translation)).abs().sum(1) / batch.tan
        mask = cross_entropy(rough.mask, batch.mask, reduction="none").mean((1, 2))
        best = closeness.gather(1, rough.candidates.argmax(1, keepdim=True))[:, 0]
        return {
            "object_name": 0.5 * cross_entropy(rough.names, batch.name, label_smoothing=0.01),
            "object_mask": 3 * masked_mean(mask, known),
            "object_candidates": 0.3 * masked_mean(candidates, known),
            "object_rotation": 2 * masked_mean(turn, known),
            "object_translation": masked_mean(3 * centre_error + 6 * depth_error.abs(), known),
            "object_spread": 0.1 * masked_mean(error_likelihood(depth_error, rough.depth_error), known),
            "object_depth_mm": 1000 * masked_mean(depth_error.abs() * batch.translation[:, 2], known),
            "object_candidate_deg": masked_mean(((best - 1) / 2).clamp(-1, 1).acos().rad2deg(), known),
        }

    def _grasp_terms(self, name: str, grasp: Grasp, pair: Pair, hand: HandBatch, held: ObjectBatch) -> Terms:
        stage = self.network.grasp
        template, tan = stage.templates[pair.object_number], held.tan[:, None, None]
        true_joints, true_vertices = hand.points[:, :21], hand.points[:, 21:]
        true_object = template @ held.rotation.mT + held.translation[:, None]

        def misses(vertices: Tensor, posed: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            joints = stage.regressor @ vertices
            pairs = [
                (joints, true_joints),
                (vertices, true_vertices),
                (posed @ pair.object_to_hand.mT, true_object @ pair.object_to_hand.mT),
            ]
            a, b, c = (
                length(_from_wrist(ours, joints) - _from_wrist(true, true_joints)).mean() for ours, true in pairs
            )
            return a, b, c

        posed = template @ grasp.rotation.mT + grasp.translation[:, None]
        joints, vertices, points = misses(grasp.vertices, posed)
        before = misses(grasp.joined_vertices, template @ pair.object_rotation.mT + grasp.joined_translation[:, None])
        lean, stretch = mesh_losses(grasp.vertices, true_vertices, self.faces)
        drift = (on_plane(grasp.vertices) - on_plane(true_vertices)).abs().mean((1, 2)) / hand.tan
        object_drift = (on_plane(posed) - on_plane(true_object)).abs().mean((1, 2)) / held.tan
        centred = (
            grasp.vertices - grasp.vertices.mean(1, keepdim=True) - true_vertices + true_vertices.mean(1, keepdim=True)
        )
        between = (posed - true_object) @ pair.object_to_hand.mT - (grasp.vertices - true_vertices).mean(
            1, keepdim=True
        )
        touching = torch.cdist(true_vertices, true_object @ pair.object_to_hand.mT).amin((1, 2)) < TOUCHING
        return {
            f"{name}_touching": 0.3 * smoothed_binary_entropy(grasp.touching, touching).mean(),
            f"{name}_hand": 25 * (joints + vertices) + 50 * length(centred).mean() + 8 * drift.mean(),
            f"{name}_mesh": 0.7 * lean.mean() + 100 * stretch.mean(),
            f"{name}_object": 20 * (points + length(between).mean()) + 2 * object_drift.mean(),
            f"{name}_silhouette": 10 * silhouette_loss(on_plane(posed) / tan, on_plane(true_object) / tan).mean(),
            f"{name}_hand_mm": 1000 * joints,
            f"{name}_object_mm": 1000 * points,
            "joined_hand_mm": 1000 * before[0],
            "joined_object_mm": 1000 * before[2],
        }

    def stages(self) -> dict[str, nn.Module]:
        """The parts that learn. No gradient passes from one to another."""
        network = self.network
        stages = {"locator": network.locator, "hand": network.hand, "object": network.object, "refined": network.grasp}
        return stages if self.ablation is None else stages | {"ablation": self.ablation}

    def locator(self, batch: LocatorBatch) -> Terms:
        with mixed_precision(self.faces.device):
            found = self.network.locator(batch.image)
        return locator_terms(found, batch)

    def hand(self, batch: HandBatch) -> tuple[Terms, RoughHand]:
        with mixed_precision(self.faces.device):
            rough, lixels = self.network.hand(batch.image, batch.tan)
        return self.hand_losses(self.network.hand, rough, lixels, batch), rough

    def object(self, batch: ObjectBatch) -> tuple[Terms, RoughObject]:
        objects = len(self.network.grasp.templates)
        told = 1e4 * one_hot(batch.name, objects + 1)[:, :objects]
        with mixed_precision(self.faces.device):
            rough = self.network.object(batch.image, batch.tan, told, batch.guess)
        return self._object_terms(rough, batch), rough

    def grasp(
        self, name: str, hands: HandBatch, things: ObjectBatch, hand: RoughHand, held: RoughObject, paired: int
    ) -> Terms:
        """`name` is "refined" or "ablation". The first `paired` rows of both batches show the same scenes."""
        hands, things = HandBatch(*(v[:paired] for v in hands)), ObjectBatch(*(v[:paired] for v in things))
        rough = [
            *(hand.vertices, hand.depth_error, hand.reach, hand.reach_error, hand.features, hand.summary),
            hands.tan,
            *(held.number, held.rotation, held.translation, held.depth_error, held.features, held.summary),
            things.tan,
            hands.view @ things.view.mT,
        ]
        pair = Pair(*(value[:paired].detach() for value in rough))
        with mixed_precision(self.faces.device):
            grasp = self.stages()[name](pair)
        return self._grasp_terms(name, grasp, pair, hands, things)


def with_losses(
    network: CompactNetwork, hand: HandModel, templates: list[Template], library: Library, ablation: bool = False
) -> CompactLosses:
    """Give `network` its meshes and its losses, on the library's device. `templates` are the library's objects."""
    set_meshes(network.grasp, hand, templates)
    model = CompactLosses(network, torch.tensor(hand.faces).long(), ablation)
    if model.ablation is not None:
        set_meshes(model.ablation, hand, templates)
    if network.hand.corrector is not None:
        network.hand.corrector.spread[:] = torch.tensor(hand.joint_spread)
    network.object.patch_centres[:] = library.shapes.patch_centres[: len(templates)]
    return model.to(library.device, memory_format=torch.channels_last)  # type: ignore[call-overload,no-any-return]
