"""Train the networks for things without a name. Renders teach the whole solid; photographs teach its outline."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, grid_sample, interpolate, max_pool2d, normalize

from handhold.arrays import Floats
from handhold.bundle.hand_model import HandModel
from handhold.modeling.checkpoint import Progress
from handhold.modeling.compact.config import SHAPE_CELLS, SHAPE_MARGIN
from handhold.modeling.compact.grasp_stage import NEIGHBOURS
from handhold.modeling.compact.shape_stage import Grip, ShapeStage, SurfaceStage
from handhold.modeling.large.config import INPUT_SIZE
from handhold.modeling.large.heads import LargeShapeHead
from handhold.modeling.layers.graph import neighbour_table, sum_neighbours
from handhold.modeling.layers.rotations import from_small_turn
from handhold.pipeline.config import ShapeConfig
from handhold.pipeline.crops import View
from handhold.pipeline.shape import rough_surface
from handhold.synthetic.scenes import parts
from handhold.synthetic.scenes.chance import chance, uniform
from handhold.synthetic.scenes.layout import BARE, GRASP
from handhold.synthetic.scenes.library import Library
from handhold.synthetic.scenes.render import Scenes
from handhold.synthetic.scenes.shapes import Shapes, is_for_testing
from handhold.training.augmentation import cut, to_crop, view_grid
from handhold.training.compact.batches import LEAST_VISIBLE, Aims, draw
from handhold.training.everyday.examples import Examples, Photographs
from handhold.training.features import FeatureCache, Samples, Tokenizer, depthwise_in_float32
from handhold.training.loop import Schedule, fit
from handhold.training.losses import Terms, dice_loss, length, masked_mean, smoothed_binary_entropy
from handhold.training.optimizer import batch_size, mixed_precision

MIX = (0.72, 0.08, 0.2)  # of the renders: grasps, reaching hands and bare ones
WIDEST = 2.3  # times the usual field of view, or the wide crop would be mostly padding
PHOTOGRAPH_SHARE = 0.28
TRUNK_RATE = 0.1  # of the learning rate; more would cost what the trunk knows of real things
SURFACE_POINTS, CHAMFER_POINTS = 6000, 500  # that stand for a true surface: in its maps, and in the refinement's loss
LEAST_THICKNESS = 0.04  # crop coordinates, about 8 mm: a cell at the rim holds too few points to measure
TRUSTED = 0.55  # the teacher's chance of a held thing, from which its outline is learnt
UNSEEN_SHARE = 0.0015  # of a scene; whether a thing that shows less is held cannot be told
DOUBTFUL = (0.25, 0.7)  # the teacher's chances of a held thing that decide no threshold
THRESHOLDS = (0.5, 0.6, 0.7)  # that are tried. None is under even odds: a false thing is worse than a missed one
CONTACT = 0.006  # metres from the true surface's points within which a vertex of the hand touches it
WRONG_SIDE_SHARE = 0.2
JOINT_NOISE, HAND_TURN = 0.035, 0.3  # at most, in crop coordinates and radians: the hand stage's errors on photographs


class ShapeBatch(NamedTuple):
    image: Tensor
    tan: Tensor
    view: Tensor  # (B, 3, 3) from the scene's camera to the crop's
    joints: Tensor  # (B, 21, 3) in crop coordinates, with errors like the hand stage's
    held: Tensor  # (B,) a chance, or NaN
    outline: Tensor  # (B, 48, 48)
    outlined: Tensor  # (B,) it is known
    solid: Tensor  # (B, 3, 48, 48): the middle's z, the log thickness, and where those are known
    surface: Tensor  # (B, N, 3) a rendered thing's points, in metres in the crop's frame


def _surface_points(shapes: Shapes) -> Tensor:
    """Points (shapes, `SURFACE_POINTS`, 3), spread evenly."""
    sampled = []
    for vertices, faces in zip(shapes.vertices, shapes.faces, strict=True):
        a, b, c = (corners := vertices[faces]).unbind(1)
        chosen = corners[draw(1e6 * length(torch.linalg.cross(b - a, c - a)) * (faces.sum(1) > 0), SURFACE_POINTS)]
        sampled.append((normalize(torch.empty_like(chosen[..., :1]).exponential_(), 1, 1) * chosen).sum(1))
    return torch.stack(sampled)


def _solid_maps(points: Tensor) -> tuple[Tensor, Tensor]:
    """`outline` and `solid` for a surface's points (B, N, 3) in crop coordinates. Depths have half the cells."""

    def highest(values: Tensor, cells: int) -> Tensor:
        """In each cell, and −∞ in an empty one. Points outside the crop fall into a rim that is cut away."""
        column, row = (((points[..., :2] + 1) * cells / 2).floor().clamp(-1, cells) + 1).long().unbind(2)
        maps = points.new_full((len(points), (cells + 2) ** 2), -torch.inf)
        maps.scatter_reduce_(1, row * (cells + 2) + column, values, "amax")
        return maps.view(-1, 1, cells + 2, cells + 2)[..., 1:-1, 1:-1]

    dots = highest(points[..., 2], SHAPE_CELLS).isfinite().float()
    outline = -max_pool2d(-max_pool2d(dots, 3, 1, 1), 3, 1, 1)
    far, near = highest(points[..., 2], SHAPE_CELLS // 2), -highest(-points[..., 2], SHAPE_CELLS // 2)
    solid = torch.cat([(near + far) / 2, (far - near).clamp(min=LEAST_THICKNESS).log(), torch.ones_like(far)], 1)
    return outline[:, 0], interpolate(torch.where(far.isfinite(), solid, 0), scale_factor=2) * outline


class ShapeBatches:
    """Of crops of `side` pixels. No render shows a hand with a shape that `is_for_testing`."""

    def __init__(self, library: Library, photographs: Photographs, side: int) -> None:
        learnt = [not is_for_testing(shape, len(library.names)) for shape in library.grasps.shape.tolist()]
        grasps = library.grasps[torch.tensor(learnt, device=library.device)]
        self._examples = Examples(library, photographs, MIX, grasps, WIDEST)
        self._points, self._side = _surface_points(library.shapes), side
        hands = photographs.hands
        holds, empty = hands.held > TRUSTED, hands.held <= TRUSTED  # neither, if it is NaN
        # Holding and empty hands count alike, however many there are of each.
        self._weights = normalize(hands.weights * holds, 1, 0) + normalize(hands.weights * empty, 1, 0)

    def crops(self, scenes: Scenes, held: Tensor, aims: Aims, error: float = 1.0) -> ShapeBatch:
        (view, tan), count, device = aims.views(SHAPE_MARGIN), len(held), held.device
        joints, rendered = scenes.joints @ view.mT, (scenes.kind == GRASP)[:, None, None]
        depth = joints[..., 2].mean(1)
        surface = (self._points[scenes.shape[:, 0]] @ scenes.rotation[:, 0].mT + scenes.translation[:, :1]) @ view.mT
        outline, solid = _solid_maps(to_crop(torch.where(rendered, surface, joints[:, :1]), depth, tan))
        grid = view_grid(view, tan, scenes.tan, SHAPE_CELLS)
        drawn = grid_sample(scenes.labels[:, 1:] / 255, grid, align_corners=False)[:, 0]
        outlined = (scenes.kind == GRASP) | ((scenes.kind > BARE) & (held > TRUSTED) & (drawn.amax((1, 2)) > 0.5))
        places, error_size = to_crop(joints, depth, tan), error * uniform(0, 1, (count, 1, 1), device)
        middle, turn = places.mean(1, keepdim=True), torch.randn(count, 3, device=device) * error_size[:, 0]
        turn[:, 2] /= 4  # a turn about the line of sight is easy to see
        places = (places - middle) @ from_small_turn(HAND_TURN * turn) + middle
        places += JOINT_NOISE * error_size * torch.randn_like(places)
        places[..., 2] *= torch.where(aims.mirrored == scenes.left, 1, -1)[
            :, None
        ]  # it is always given as a right hand
        image = cut(scenes.image, view_grid(view, tan, scenes.tan, self._side))
        targets = torch.where(rendered, outline, drawn), outlined, solid * rendered[..., None], surface
        return ShapeBatch(image, tan, view, places, held, *targets)

    def grasps(self, count: int) -> tuple[ShapeBatch, Scenes]:
        """Rendered ones, mirrored the right way."""
        pool = self._examples.renders(count)
        scenes = pool[draw(((pool.kind == GRASP) & (pool.visible > LEAST_VISIBLE).all(1)).float(), count)]
        aims = Aims.at(scenes.joints, scenes.left).jittered(0.08, 0.3)
        return self.crops(self._examples.varied(scenes, None), torch.ones_like(scenes.tan), aims, error=0.6), scenes

    def __call__(self, count: int) -> ShapeBatch:
        photographed = round(PHOTOGRAPH_SHARE * count)
        pool, hands = self._examples.renders(count - photographed), self._examples.photographs.hands
        seen = (pool.visible[:, 0] > LEAST_VISIBLE) & ((pool.kind != GRASP) | (pool.visible[:, 1] > UNSEEN_SHARE))
        renders, rows = pool[draw(seen.float(), count - photographed)], draw(self._weights, photographed)
        photos, held = hands.scenes[rows], hands.held[rows].nan_to_num()
        # A new background must spare a held thing, or the whole picture while nobody knows where that is.
        outline, may_hold = photos.labels[:, 1] > 64, (held > DOUBTFUL[0])[:, None, None]
        spared = may_hold & (outline | ~outline.any(1, keepdim=True).any(2, keepdim=True))
        part = torch.where((photos.labels[:, 0] == parts.FIRST_THING) & ~may_hold, parts.NOTHING, photos.labels[:, 0])
        part = torch.where(spared & (part == parts.NOTHING), parts.FIRST_THING, part)
        scenes = Scenes.join([renders, replace(photos, labels=torch.stack([part, photos.labels[:, 1]], 1))])
        wrong = chance(WRONG_SIDE_SHARE, (count,), held.device)
        aims = Aims.at(scenes.joints, scenes.left ^ wrong).jittered(0.1, 0.35)
        return self.crops(self._examples.varied(scenes, None), torch.cat([(renders.kind == GRASP).float(), held]), aims)


def _terms(held: Tensor, maps: Tensor, batch: ShapeBatch) -> Terms:
    middle, thickness, measured = batch.solid.unbind(1)
    entropy = binary_cross_entropy_with_logits(maps[:, 0], batch.outline, reduction="none").mean((1, 2))
    shares = measured / (measured.sum((1, 2), keepdim=True) + 4)  # a small thing counts as much as a large one
    depth_errors = 5 * (maps[:, 1] - middle).abs() + 0.7 * (maps[:, 2] - thickness).abs()
    return {
        "outline": masked_mean(6 * entropy + 1.5 * dice_loss(maps[:, 0].sigmoid(), batch.outline), batch.outlined),
        "solid": (depth_errors * shares).sum() / (shares.sum() + 1e-6),
        "held": smoothed_binary_entropy(held, batch.held).mean(),
    }


def _fit(
    network: nn.Module,
    run: Callable[[ShapeBatch], tuple[Tensor, Tensor]],
    rates: dict[nn.Parameter, float],
    batches: ShapeBatches,
    schedule: Schedule,
    path: Path,
) -> Progress:
    device = next(iter(rates)).device
    size = batch_size(device, 24, 192)

    def losses(_: Generator) -> Terms:
        with torch.autocast(device.type, enabled=False):
            batch = batches(size)
        return _terms(*run(batch), batch)

    return fit(network, losses, size, rates, schedule, path)


def train_shape_stage(stage: ShapeStage, batches: ShapeBatches, schedule: Schedule, path: Path) -> Progress:
    """Of the trunk, only the later half's 1×1 convolutions learn: the rest is dear to train, and general already."""

    def run(batch: ShapeBatch) -> tuple[Tensor, Tensor]:
        stage.stages.eval()  # its norms keep ImageNet's statistics
        rough = stage(batch.image, batch.joints)
        return rough.held, rough.maps

    trunk = [weights for weights in stage.stages[2:].parameters() if weights.shape[2:] == (1, 1)]
    head = [weights for name, weights in stage.named_parameters() if not name.startswith("stages.")]
    stage.to(memory_format=torch.channels_last).stages.requires_grad_(False)  # type: ignore[call-overload]
    depthwise_in_float32(stage.stages[2:], stage.decoder)
    return _fit(stage, run, dict.fromkeys(trunk, TRUNK_RATE) | dict.fromkeys(head, 1.0), batches, schedule, path)


def train_large_shape(
    head: LargeShapeHead, backbone: Tokenizer, library: Library, photos: Photographs, schedule: Schedule, path: Path
) -> Progress:
    batches, rates = ShapeBatches(library, photos, INPUT_SIZE), dict.fromkeys(head.parameters(), 1.0)
    return _fit(head, lambda batch: head(backbone(batch.image)), rates, batches, schedule, path)


@torch.no_grad()
def choose_held_chance(stage: ShapeStage, batches: ShapeBatches, scenes: Scenes, held: Tensor) -> float:
    """The threshold that errs least on `scenes`, which are held out, where their labels `held` are not in doubt."""
    chances = []
    for rows in torch.arange(len(held), device=held.device).split(batch_size(held.device, 8)):
        some = scenes[rows]
        batch = batches.crops(some, held[rows], Aims.at(some.joints, some.left), error=0)
        chances.append(stage(batch.image, batch.joints).held.sigmoid())
    clear = (held < DOUBTFUL[0]) | (held > DOUBTFUL[1])
    return min(THRESHOLDS, key=lambda least: int((((torch.cat(chances) >= least) != (held > 0.5)) & clear).sum()))


def _nearest(points: Tensor, others: Tensor) -> Tensor:
    """Each point's distance (B, N) to the nearest of `others` (B, M, 3)."""
    with torch.no_grad(), torch.autocast(points.device.type, enabled=False):
        rows = torch.cdist(points - others[:, :1], others - others[:, :1]).min(2).indices
    return length(points - others.take_along_dim(rows[..., None], 1))


@torch.no_grad()
def _grips(stage: ShapeStage, batches: ShapeBatches, spread: Tensor, count: int) -> Samples:
    """The refinement's inputs and truth in the crop's frame. The rough hand is the true mesh, bent to rough joints."""
    batch, scenes = batches.grasps(count)
    with mixed_precision(spread.device):
        rough = stage.eval()(batch.image, batch.joints)
    joints, hand = scenes.joints @ batch.view.mT, scenes.vertices @ batch.view.mT
    rows: list[tuple[Floats, ...]] = []
    given = (batch.view, batch.tan, joints[..., 2].mean(1), batch.joints, rough.maps)
    for rotation, tan, depth, places, maps in zip(*(tensor.cpu().numpy() for tensor in given), strict=True):
        view = View(rotation, float(tan))
        rows.append((view.from_crop(places, depth), *rough_surface(maps, view, depth, ShapeConfig())))
    rough_joints, surface, centre = (torch.tensor(np.stack(column)).to(hand) for column in zip(*rows, strict=True))
    inputs = hand + spread @ (rough_joints - joints), surface, centre, batch.tan, rough.features, rough.summary
    touching = _nearest(hand, batch.surface[:, : 4 * CHAMFER_POINTS]) < CONTACT
    truth = {"true_hand": hand, "true_surface": batch.surface[:, :CHAMFER_POINTS], "touching": touching}
    return Grip(*inputs)._asdict() | truth


def train_surface_stage(
    surface: SurfaceStage,
    stage: ShapeStage,
    hand: HandModel,
    batches: ShapeBatches,
    samples: int,
    schedule: Schedule,
    folder: Path,
) -> Progress:
    """`folder` keeps what `stage` makes of `samples` rendered grasps, and the checkpoint."""
    device = stage.mean.device
    surface.hand_neighbours[0] = neighbour_table(torch.tensor(hand.faces).long(), 778, NEIGHBOURS)
    neighbours, size = surface.surface_neighbours.long(), batch_size(device, 12, 64)
    counts, spread = (
        (neighbours < neighbours.shape[1]).sum(2, keepdim=True),
        torch.tensor(hand.joint_spread).to(stage.mean),
    )

    def losses(rng: Generator) -> Terms:
        batch = {name: values.to(device) for name, values in grips.draw(rng, size).items()}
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

    grips = FeatureCache(folder / "features", lambda _, count: _grips(stage, batches, spread, count), samples, device)
    rates = dict.fromkeys(surface.parameters(), 1.0)
    return fit(surface, losses, size, rates, schedule, folder / "surface.safetensors")
