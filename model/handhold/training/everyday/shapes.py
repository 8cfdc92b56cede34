"""Train the stages for things without a name. Renders teach the whole solid; photographs teach its outline."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import cv2
import numpy as np
import torch
import trimesh
from numpy.random import Generator
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from handhold.arrays import Floats
from handhold.bundle.hand_model import HandModel
from handhold.modeling.checkpoint import Progress
from handhold.modeling.compact.config import SHAPE_CELLS, SHAPE_MARGIN, SHAPE_SIZE
from handhold.modeling.compact.grasp_stage import NEIGHBOURS
from handhold.modeling.compact.shape_stage import Grip, ShapeStage, SurfaceStage
from handhold.modeling.layers.graph import neighbour_table, sum_neighbours
from handhold.pipeline.config import ShapeConfig
from handhold.pipeline.crops import Circle, Picture, View, knuckle_direction
from handhold.pipeline.shape import rough_surface
from handhold.synthetic.scenes.shapes import Shapes
from handhold.training.augmentation import LEAST_HAND_RADIUS, recoloured
from handhold.training.everyday.collages import Pool
from handhold.training.everyday.hand_crops import Aim, HandCrop, Mask
from handhold.training.everyday.held_labels import HandPool, HandSource, HeldLabel, read_held
from handhold.training.everyday.labels import ARM, FIRST_HAND, HELD, as_images
from handhold.training.features import FeatureCache, Samples, depthwise_in_float32
from handhold.training.loop import Schedule, fit
from handhold.training.losses import Terms, dice_loss, length, masked_mean, smoothed_binary_entropy
from handhold.training.optimizer import mixed_precision

BATCH, SURFACE_BATCH = 24, 12
MIX = {"grasp": 0.45, "reach": 0.04, "rendered empty": 0.08, "holding": 0.14, "empty": 0.16, "other": 0.13}
TRUNK_RATE = 0.1  # of the learning rate; more would cost what the trunk knows of real things
SURFACE_POINTS, CHAMFER_POINTS = 6000, 500  # that stand for a true surface: in its maps, and in the refinement's loss
LEAST_THICKNESS = 0.04  # crop coordinates, about 8 mm: a cell at the rim holds too few points to measure
TRUSTED = 0.55  # the teacher's chance of a held thing, from which its mask is learnt
UNSEEN_WEIGHT = 0.15  # of "no thing" behind the hand and outside a photograph: nobody knows, but it is likely
DOUBTFUL = (0.25, 0.7)  # the teacher's chances of a held thing that decide no threshold
THRESHOLDS = (0.5, 0.6, 0.7)  # that are tried. None is under even odds: a false thing is worse than a missed one
CONTACT = 0.006  # metres from the true surface's points within which a vertex of the hand touches it
WRONG_SIDE_SHARE, NEW_BACKGROUND_SHARE, CUT_OFF_SHARE = 0.2, 0.6, 0.3
JOINT_NOISE = 0.025  # crop coordinates, at most; the hand stage errs more on photographs than on renders


@dataclass(frozen=True)
class ShapeExample:
    crop: HandCrop
    label: HeldLabel
    joints: Floats  # (21, 3) in crop coordinates
    # (5, 48, 48): the outline and where it is known; the middle's z, the log thickness, and where those are known.
    maps: Floats
    surface: Floats | None  # (N, 3) a rendered thing's points in the picture's camera


def _solid_maps(points: Floats) -> Floats:
    """The maps of `ShapeExample` for a surface's points (N, 3) in crop coordinates. Depths have half the cells."""
    cells, half = np.floor((points[:, :2] + 1) * SHAPE_CELLS / 2).astype(int), SHAPE_CELLS // 2
    seen = ((cells >= 0) & (cells < SHAPE_CELLS)).all(1)
    (columns, rows), depths = cells[seen].T, points[seen, 2]
    dots = np.zeros((SHAPE_CELLS, SHAPE_CELLS), np.uint8)
    dots[rows, columns] = 1
    outline = cv2.morphologyEx(dots, cv2.MORPH_CLOSE, np.ones((3, 3), np.uint8))
    near, far, flat = np.full(half**2, np.inf), np.full(half**2, -np.inf), rows // 2 * half + columns // 2
    np.minimum.at(near, flat, depths)
    np.maximum.at(far, flat, depths)
    known = np.isfinite(near)
    near[~known] = far[~known] = 0
    coarse = np.stack([(near + far) / 2, np.log((far - near).clip(LEAST_THICKNESS)), known]).reshape(3, half, half)
    middle, thickness, measured = coarse.repeat(2, 1).repeat(2, 2)
    return np.stack([outline, np.ones_like(outline), middle, thickness, measured * outline])


def _outline_maps(crop: HandCrop, mask: Floats) -> tuple[Floats, Mask]:
    """The maps for a teacher's `mask` (S, S) of what shows, and the outline: its hull, as fingers hide parts."""
    hull = np.zeros(mask.shape, np.uint8)
    cv2.fillConvexPoly(hull, cv2.convexHull(cv2.findNonZero((mask > 0.5).astype(np.uint8))), (1,))
    seen = crop.mask(crop.source.parts < FIRST_HAND) | (hull > 0)
    known = np.where(seen, 1, UNSEEN_WEIGHT)
    maps = np.zeros((5, SHAPE_CELLS, SHAPE_CELLS))
    for row, full in enumerate([np.maximum(mask, 0.9 * hull), known]):
        maps[row] = cv2.resize(full.astype(np.float32), maps.shape[1:], interpolation=cv2.INTER_AREA)
    return maps, cv2.dilate(hull, np.ones((5, 5), np.uint8)) > 0


class ShapeExamples:
    """`labels` is the folder of `label_held`, and `shapes` are those that the renders show."""

    def __init__(self, hands: Sequence[HandSource], labels: Path, shapes: Shapes, backgrounds: Pool) -> None:
        self.hands, self._labels, self._shapes, self._backgrounds = hands, labels, shapes, backgrounds
        self._points = cache(self._sample_surface)

    def _sample_surface(self, shape: int) -> Floats:
        mesh = trimesh.Trimesh(self._shapes.vertices[shape].numpy(), self._shapes.faces[shape].numpy(), process=False)
        return np.asarray(trimesh.sample.sample_surface(mesh, SURFACE_POINTS, seed=0)[0])

    def example(self, hand: HandSource, rng: Generator | None = None) -> ShapeExample:
        """Without `rng`, just as serving would crop it."""
        picture, label = hand.load()[0], read_held(hand, self._labels)
        places = Picture(picture.pixels, picture.intrinsics).project(label.joints)
        around, least = Circle.around(places), LEAST_HAND_RADIUS * picture.intrinsics[0] / label.joints[:, 2].mean()
        aim, left = Aim(Circle(around.centre, max(around.radius, float(least))), knuckle_direction(places)), label.left
        if rng:
            aim, left = aim.jittered(rng, 0.1, 0.4), left != (rng.random() < WRONG_SIDE_SHARE)
        crop = HandCrop(picture, aim, SHAPE_MARGIN, left, SHAPE_SIZE)
        maps: Floats = np.zeros((5, SHAPE_CELLS, SHAPE_CELLS))
        surface = None
        kept = crop.mask((picture.parts >= ARM) & ((picture.parts != HELD) | bool(picture.truth)))
        if (truth := picture.truth) and hand.kind != "rendered empty":
            surface = self._points(int(truth.shape[0])) @ truth.rotation.T + truth.translation
            solid = _solid_maps(crop.view.to_crop(surface, crop.view.depth_of(truth.joints)))
            if hand.kind == "grasp":
                maps = solid
            else:  # a thing that the hand only reaches for stays in the picture, and is not held
                kept |= cv2.resize(solid[0], (SHAPE_SIZE, SHAPE_SIZE)) > 0.5
        elif label.mask is not None and label.view and label.held > TRUSTED:
            mask = crop.resampled(label.mask, label.view) / 255
            if mask.max() > 0.5:
                maps, outline = _outline_maps(crop, mask)
                kept |= outline
        joints = crop.view.to_crop(label.joints, crop.view.depth_of(label.joints))
        if rng:
            joints += rng.normal(0, JOINT_NOISE * rng.random(), joints.shape)
            if hand.kind != "other" and rng.random() < NEW_BACKGROUND_SHARE:
                crop.pixels = recoloured(rng, crop.pixels, 0.5)
                crop.show_through(rng, kept, self._backgrounds)
            if rng.random() < CUT_OFF_SHARE:
                crop.cut_off(rng, int(rng.integers(1, 4)), (0.4, 1.0))
            crop.photograph(rng)
        return ShapeExample(crop, label, joints, maps, surface)


def _stacked(arrays: Sequence[Floats | float], device: torch.device) -> Tensor:
    return torch.tensor(np.array(arrays), dtype=torch.float32, device=device)


def _inputs(batch: Sequence[ShapeExample], device: torch.device) -> tuple[Tensor, Tensor]:
    return as_images([one.crop.pixels for one in batch]).to(device), _stacked([one.joints for one in batch], device)


def _learnt_parameters(stage: ShapeStage) -> dict[nn.Parameter, float]:
    """Of the trunk, only the later half's 1×1 convolutions: the rest is dear to train, and general already."""
    trunk = [w for w in stage.stages[2:].parameters() if w.shape[2:] == (1, 1)]
    head = [weights for name, weights in stage.named_parameters() if not name.startswith("stages.")]
    return dict.fromkeys(trunk, TRUNK_RATE) | dict.fromkeys(head, 1.0)


def train_shape_stage(stage: ShapeStage, examples: ShapeExamples, schedule: Schedule, path: Path) -> Progress:
    pool, rates, device = HandPool(examples.hands, MIX), _learnt_parameters(stage), stage.mean.device
    stage.stages.requires_grad_(False)
    depthwise_in_float32(stage.stages[2:], stage.decoder)

    def losses(rng: Generator) -> Terms:
        batch = [examples.example(pool.draw(rng), rng) for _ in range(BATCH)]
        stage.stages.eval()  # its norms keep ImageNet's statistics
        rough = stage(*_inputs(batch, device))
        outline, known, middle, thickness, measured = _stacked([one.maps for one in batch], device).unbind(1)
        entropy = binary_cross_entropy_with_logits(rough.maps[:, 0], outline, known, reduction="sum")
        shares = measured / (measured.sum((1, 2), keepdim=True) + 4)  # a small thing counts as much as a large one
        depth_errors = 5 * (rough.maps[:, 1] - middle).abs() + 0.7 * (rough.maps[:, 2] - thickness).abs()
        dice = dice_loss(rough.maps[:, 0].sigmoid() * known, outline * known)
        return {
            "outline": 6 * entropy / (known.sum() + 1) + 1.5 * masked_mean(dice, known.amax((1, 2)) > 0),
            "solid": (depth_errors * shares).sum() / (shares.sum() + 1e-6),
            "held": smoothed_binary_entropy(rough.held, _stacked([one.label.held for one in batch], device)).mean(),
        }

    return fit(stage.to(memory_format=torch.channels_last), losses, BATCH, rates, schedule, path)  # type: ignore[call-overload]


@torch.no_grad()
def choose_held_chance(stage: ShapeStage, examples: ShapeExamples) -> float:
    """The threshold that errs least on `examples`, which are held out, where their labels are not in doubt."""
    plain = (examples.example(hand) for hand in examples.hands)
    rows = [
        (stage(*_inputs([one], stage.mean.device)).held.sigmoid().item(), one.label.held > 0.5)
        for one in plain
        if not DOUBTFUL[0] < one.label.held < DOUBTFUL[1]
    ]
    mistakes = [sum((chance >= threshold) != holds for chance, holds in rows) for threshold in THRESHOLDS]
    return THRESHOLDS[int(np.argmin(mistakes))]


def _grip(example: ShapeExample, maps: Floats, spread: Floats) -> dict[str, Floats]:
    """The refinement's inputs and truth in the crop's frame. The rough hand is the true mesh, bent to rough joints."""
    view: View = example.crop.view
    truth, depth = example.crop.source.truth, view.depth_of(example.label.joints)
    assert truth and example.surface is not None
    to_crop = view.rotation.T * depth / view.depth_of(truth.joints)  # one picture cannot tell the scale
    hand, bend = truth.vertices @ to_crop, example.label.joints @ view.rotation.T - truth.joints @ to_crop
    surface, centre = rough_surface(maps, view, depth, ShapeConfig())
    inputs = {"hand": hand + spread @ bend, "surface": surface, "centre": centre, "tan": np.array(view.tan)}
    return inputs | {"true_hand": hand, "true_surface": example.surface[: 4 * CHAMFER_POINTS] @ to_crop}


def _nearest(points: Tensor, others: Tensor) -> Tensor:
    """Each point's distance (B, N) to the nearest of `others` (B, M, 3)."""
    with torch.no_grad(), torch.autocast(points.device.type, enabled=False):
        rows = torch.cdist(points - others[:, :1], others - others[:, :1]).min(2).indices
    return length(points - others.take_along_dim(rows[..., None], 1))


def train_surface_stage(
    surface: SurfaceStage,
    stage: ShapeStage,
    hand: HandModel,
    examples: ShapeExamples,
    samples: int,
    schedule: Schedule,
    folder: Path,
) -> Progress:
    """`folder` keeps what `stage` makes of `samples` rendered grasps, and the checkpoint."""
    pool, device, spread = HandPool(examples.hands, {"grasp": 1}), stage.mean.device, hand.joint_spread
    surface.hand_neighbours[0] = neighbour_table(torch.tensor(hand.faces).long(), 778, NEIGHBOURS)
    neighbours = surface.surface_neighbours.long()
    counts = (neighbours < neighbours.shape[1]).sum(2, keepdim=True)

    @torch.no_grad()
    def make(rng: Generator, count: int) -> Samples:
        batch = [examples.example(pool.draw(rng), rng) for _ in range(count)]
        with mixed_precision(device):
            rough = stage.eval()(*_inputs(batch, device))
        grips = [_grip(one, maps, spread) for one, maps in zip(batch, rough.maps.cpu().numpy(), strict=True)]
        made = {name: _stacked([grip[name] for grip in grips], device) for name in grips[0]}
        touching = _nearest(made["true_hand"], made["true_surface"]) < CONTACT
        made["true_surface"] = made["true_surface"][:, :CHAMFER_POINTS]
        return made | {"touching": touching, "features": rough.features.half(), "summary": rough.summary.half()}

    def losses(rng: Generator) -> Terms:
        batch = {name: values.to(device) for name, values in grips.draw(rng, SURFACE_BATCH).items()}
        vertices, points = surface(Grip(*(batch[name] for name in Grip._fields)))
        true_points, touching = batch["true_surface"], batch["touching"][:, ::2] > 0
        chamfer = (_nearest(points[:, ::3], true_points).mean() + _nearest(true_points, points).mean()) / 2
        with torch.autocast(device.type, enabled=False):
            moves = points - batch["surface"]
            roughness = length(moves - sum_neighbours(moves, neighbours) / counts).mean()
        return {
            "surface": 100 * (chamfer + roughness),
            # The Chamfer distance alone shrinks a surface whose place is in doubt.
            "size": 200 * (points.std(1) - true_points.std(1)).abs().mean(),
            "hand": 60 * length(vertices - batch["true_hand"]).mean(),
            "contact": 15 * masked_mean(_nearest(vertices[:, ::2], points), touching),
            "surface_mm": 1000 * chamfer,
        }

    grips, rates = FeatureCache(folder / "features", make, samples), dict.fromkeys(surface.parameters(), 1.0)
    return fit(surface, losses, SURFACE_BATCH, rates, schedule, folder / "surface.safetensors")
