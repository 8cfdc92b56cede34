"""Batches for the compact network's stages, cut from scenes. Every batch of one size has the same shapes."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from handhold.modeling.compact.config import (
    HAND_MARGIN,
    HAND_SIZE,
    LOCATOR_SIZE,
    OBJECT_MARGIN,
    OBJECT_SIZE,
    PATCHES,
)
from handhold.modeling.layers.rotations import from_small_turn
from handhold.pipeline.crops import Circle, Picture
from handhold.synthetic.scenes.chance import chance, log_uniform, uniform
from handhold.synthetic.scenes.layout import (
    BARE,
    EMPTY,
    GRASP,
    PHOTO,
    REACH,
    TAUGHT,
    THING,
    THINGS,
    UNPOSED,
    lay_out,
)
from handhold.synthetic.scenes.library import Library
from handhold.synthetic.scenes.parts import FIRST_THING, HAND, NOTHING
from handhold.synthetic.scenes.raster import cell_places, on_plane
from handhold.synthetic.scenes.render import SCENE_SIZE, Scenes, render
from handhold.training.augmentation import (
    circle,
    covered,
    cut,
    cut_labels,
    hand_circle,
    view_grid,
    view_rotation,
)
from handhold.training.frames import HAND_VERTICES, GraspFrame, Meshes, Source

LEAST_VISIBLE = 0.002  # share of a scene; a hand or thing that shows less is not cropped
LEAST_HAND_CELLS = 2  # of the locator's maps; of a hand on fewer, either answer is fair
WRONG_SIDE_SHARE = 0.15  # of the crops that are mirrored the wrong way, to teach the hand stage its side
POOR_SHARE = 0.12  # of the crops of hands, which lie far off and turned anyhow
REUSE = 4  # crops that each encoder takes of a scene, on average
RENDERED_BATCHES, POOLED_RENDERS = 2, 96  # batches of scenes in one render; renders in the pool
FRAME_MARGINS = (1.0, 1.7)  # half the side of a frame's scene, in radii of the hand and the object together


class ScenePool:
    """Holds up to `chunks` results of `make`, which renders a fixed number of scenes. A new one replaces the oldest."""

    def __init__(self, make: Callable[[], Scenes], chunks: int) -> None:
        first = make()
        self._make, self.chunk, self.chunks, self.renders = make, len(first.tan), chunks, 1
        rest = self.chunk * (chunks - 1)
        self._store = Scenes(*(torch.cat([t, t.new_empty(rest, *t.shape[1:])]) for t in first.tensors()))

    def renew(self) -> None:
        start = self.renders % self.chunks * self.chunk
        for kept, new in zip(self._store.tensors(), self._make().tensors(), strict=True):
            kept[start : start + self.chunk] = new
        self.renders += 1

    @property
    def scenes(self) -> Scenes:
        return self._store[: min(self.renders, self.chunks) * self.chunk]


class LocatorBatch(NamedTuple):
    """Targets for `Located`. Maps are (B, 24, 24) or (B, C, 24, 24)."""

    image: Tensor
    hand_present: Tensor
    hand_certain: Tensor  # false when so little of a hand shows that either answer is fair
    handled_name: Tensor
    handled_certain: Tensor
    hand_cells: Tensor
    right: Tensor
    hand_circles: Tensor
    handled_cells: Tensor
    name_cells: Tensor
    thing_cells: Tensor
    object_circles: Tensor


class HandBatch(NamedTuple):
    image: Tensor
    tan: Tensor
    view: Tensor  # (B, 3, 3) from the scene's camera to the crop's
    present: Tensor
    right: Tensor
    posed: Tensor  # (B,) the side and the projected joints are known
    solid: Tensor  # (B,) so are depths and vertices
    exact: Tensor  # (B,) and they are a render's, not a teacher's
    points: Tensor  # (B, 799, 3) joints then vertices, in the crop's frame
    handles: Tensor  # (B,)
    object_range: Tensor  # (B,)


class ObjectBatch(NamedTuple):
    image: Tensor
    tan: Tensor
    view: Tensor
    name: Tensor  # (B,) the last is "none"
    mask: Tensor  # (B, 20, 20)
    rotation: Tensor
    translation: Tensor
    guess: Tensor


class Batch(NamedTuple):
    """The first quarter of `hand` and of `object` show the same scenes, and go on to the refinement."""

    locator: LocatorBatch
    hand: HandBatch
    object: ObjectBatch


def _thing_circles(scenes: Scenes, library: Library) -> tuple[Tensor, Tensor]:
    points = library.shapes.patch_centres[scenes.shape] @ scenes.rotation.mT + scenes.translation[:, :, None]
    centre, radius = circle(on_plane(points))
    return centre, radius + 0.008 / scenes.translation[..., 2]


def _locator_batch(scenes: Scenes, library: Library) -> LocatorBatch:
    count, device, none = len(scenes.tan), library.device, len(library.names)
    zoom = log_uniform(0.8, 1.15, (count, 1, 1, 1), device)
    shift = uniform(-1, 1, (count, 1, 1, 2), device) * (1 - zoom).abs()
    window = 1 - chance(0.2, (count, 1, 1, 2), device) * uniform(0, 0.45, (count, 1, 1, 2), device)

    def grid(size: int) -> Tensor:
        places = cell_places(size, device)
        return torch.where(places.abs() < window, places * zoom + shift, 2)

    part = cut_labels(scenes.labels[:, :1], grid(LOCATOR_SIZE // 8))[:, 0]
    cells = cell_places(LOCATOR_SIZE // 8, device)
    scale = zoom * scenes.tan[:, None, None, None]

    def circles(centre: Tensor, radius: Tensor) -> Tensor:
        offset = centre / scale - shift / zoom - cells
        return torch.cat([offset, (radius / scale).log().expand_as(offset[..., :1])], 3).permute(0, 3, 1, 2)

    centre, radius, direction = hand_circle(scenes.joints)
    hand_circles = circles(centre[:, None, None], radius[:, None, None, None])
    hand_circles = torch.cat([hand_circles, direction[:, :, None, None].expand(-1, -1, *part.shape[1:])], 1)
    rows, slot = torch.arange(count, device=device)[:, None, None], (part - FIRST_THING).clamp(min=0)
    centre, radius = _thing_circles(scenes, library)
    names = torch.where(part >= FIRST_THING, scenes.shape[rows, slot].clamp(max=none), none)
    hand, handled = part == HAND, (part == FIRST_THING) & (scenes.kind != PHOTO)[:, None, None]
    has_hand, has_thing = (
        (scenes.kind <= BARE) | (scenes.kind == PHOTO),
        (scenes.kind <= REACH) | (scenes.kind == THING),
    )
    return LocatorBatch(
        cut(scenes.image, grid(LOCATOR_SIZE)),
        has_hand,
        ~has_hand | (hand.sum((1, 2)) >= LEAST_HAND_CELLS),
        torch.where(has_thing, scenes.shape[:, 0].clamp(max=none), none),
        torch.where(has_thing, handled.any(2).any(1), (scenes.kind != PHOTO) | (scenes.visible[:, 1] == 0)),
        hand,
        ~scenes.left,
        hand_circles,
        handled,
        names,
        (part == FIRST_THING) | (names < none),
        circles(centre[rows, slot], radius[rows, slot, None]),
    )


def jittered(centre: Tensor, radius: Tensor, amount: float | Tensor) -> tuple[Tensor, Tensor]:
    """Circles whose centres, in radii, and log radii are off by about `amount`: a number, or one (B, 1) for each."""
    count, device = len(radius), radius.device
    noise = amount * torch.randn(count, 3, device=device).clamp(-2.5, 2.5) * uniform(0.3, 1.4, (count, 1), device)
    return centre + noise[:, :2] * radius[:, None], radius * noise[:, 2].exp()


class Aims(NamedTuple):
    """Where B crops of hands look, on the plane at unit depth of their scenes' cameras."""

    centre: Tensor  # (B, 2)
    radius: Tensor  # (B,)
    direction: Tensor  # (B, 2) that points down in the crop
    mirrored: Tensor  # (B,)

    @staticmethod
    def at(joints: Tensor, mirrored: Tensor) -> "Aims":
        return Aims(*hand_circle(joints), mirrored)

    def jittered(self, amount: float | Tensor, turn: float | Tensor) -> "Aims":
        """`turn` is about the deviation in radians."""
        direction = self.direction + turn * torch.randn_like(self.direction)
        return Aims(*jittered(self.centre, self.radius, amount), direction, self.mirrored)

    def views(self, margin: float) -> tuple[Tensor, Tensor]:
        """The crops' rotations (B, 3, 3) and tans (B,)."""
        roll = torch.atan2(-self.direction[:, 0], self.direction[:, 1])
        return view_rotation(self.centre, roll, self.mirrored), margin * self.radius


def hand_aims(scenes: Scenes, wrong_from: int, wrong_share: float = WRONG_SIDE_SHARE) -> Aims:
    """As poor as a detector's. Those before row `wrong_from` are good enough to refine, and mirror the right way."""
    count, device = len(scenes.tan), scenes.tan.device
    free = torch.arange(count, device=device) >= wrong_from
    wrong = free & chance(wrong_share * count / max(1, count - wrong_from), (count,), device)
    poor = (free & chance(POOR_SHARE, (count,), device))[:, None]
    turn = torch.where(poor, 1.2, uniform(0.05, 0.4, (count, 1), device))
    return Aims.at(scenes.joints, scenes.left ^ wrong).jittered(torch.where(poor, 0.22, 0.11), turn)


def hand_crops(scenes: Scenes, aims: Aims) -> HandBatch:
    (view, tan), kind = aims.views(HAND_MARGIN), scenes.kind
    present = (kind <= BARE) | (kind >= PHOTO)
    return HandBatch(
        cut(scenes.image, view_grid(view, tan, scenes.tan, HAND_SIZE)),
        tan,
        view,
        present,
        aims.mirrored == scenes.left,
        present & (kind != UNPOSED),
        (kind <= BARE) | (kind == TAUGHT),
        kind <= BARE,
        torch.cat([scenes.joints, scenes.vertices], 1) @ view.mT,
        kind <= REACH,
        scenes.translation[:, 0].norm(dim=1),
    )


def hand_batch(scenes: Scenes, wrong_from: int) -> HandBatch:
    batch = hand_crops(scenes, hand_aims(scenes, wrong_from))
    return batch._replace(image=covered(batch.image))


def object_batch(scenes: Scenes, library: Library) -> ObjectBatch:
    count, device, none = len(scenes.tan), library.device, len(library.names)
    centres, radii = _thing_circles(scenes, library)
    centre, radius = jittered(centres[:, 0], radii[:, 0], 0.11)
    view = view_rotation(centre, 0.2 * torch.randn_like(radius), torch.zeros_like(scenes.left))
    tan = OBJECT_MARGIN * radius
    part, patch = cut_labels(scenes.labels, view_grid(view, tan, scenes.tan, OBJECT_SIZE // 8)).unbind(1)
    rotation = view @ scenes.rotation[:, 0]
    turn = torch.randn(count, 3, device=device) * uniform(0.05, 0.33, (count, 1), device)
    return ObjectBatch(
        cut(scenes.image, view_grid(view, tan, scenes.tan, OBJECT_SIZE)),
        tan,
        view,
        torch.where(scenes.visible[:, 1] > 0, scenes.shape[:, 0].clamp(max=none), none),
        torch.where(part == FIRST_THING, patch, PATCHES),
        rotation,
        (view @ scenes.translation[:, 0, :, None])[..., 0],
        from_small_turn(turn) @ rotation,
    )


def draw(weights: Tensor, count: int) -> Tensor:
    """Row numbers (count,), each as likely as its weight."""
    return torch.multinomial(weights + 1e-9, count, replacement=True)


def draw_rows(scenes: Scenes, objects: int, size: int, paired: int) -> tuple[Tensor, Tensor]:
    """`size` scenes that suit the hand's stage, and as many for the object's. The first `paired` are the same."""
    kind, (hand, thing) = scenes.kind, (scenes.visible > LEAST_VISIBLE).T
    both = draw((hand & thing & (scenes.shape[:, 0] < objects) & (kind <= REACH)).float(), paired)
    hands = draw(hand * (1 + 0.6 * (kind >= BARE)) + 0.6 * ((kind == THING) | (kind == EMPTY)), size - paired)
    things = draw(thing * (kind != PHOTO) + 0.2 * ((kind == BARE) | (kind == EMPTY)), size - paired)
    return torch.cat([both, hands]), torch.cat([both, things])


def draw_batch(scenes: Scenes, library: Library, size: int) -> Batch:
    """`size` crops for each encoder."""
    hands, things = draw_rows(scenes, len(library.names), size, size // 4)
    return Batch(
        _locator_batch(scenes[draw(1.0 + (scenes.kind == EMPTY), size)], library),
        hand_batch(scenes[hands], size // 4),
        object_batch(scenes[things], library),
    )


def as_scenes(grasps: list[GraspFrame], meshes: Meshes, patch_centres: Tensor) -> Scenes:
    """Each frame as a camera that looks at its grasp would see it. Pixel labels are drawn from the meshes."""
    rows = []
    for grasp, margin in zip(grasps, torch.empty(len(grasps)).uniform_(*FRAME_MARGINS).tolist(), strict=True):
        picture = Picture(grasp.frame.image, grasp.frame.intrinsics)
        view = picture.view_of(Circle.around(picture.project(np.vstack([grasp.points, grasp.object_vertices]))), margin)
        solids = (grasp.points @ view.rotation.T, view.rotation @ grasp.rotation, view.rotation @ grasp.translation)
        rows.append((picture.crop(view, SCENE_SIZE), grasp.frame.side == "left", grasp.number, view.tan, *solids))
    image, left, number, *floats = (
        torch.tensor(np.stack(c), device=patch_centres.device) for c in zip(*rows, strict=True)
    )
    tan, points, rotation, translation = (tensor.float() for tensor in floats)

    both = torch.cat([points[:, 21:], meshes.posed(number, rotation, translation)], 1)
    pixels = (on_plane(both) / tan[:, None, None] + 1) * (SCENE_SIZE / 2) - 0.5
    seen = meshes.seen_vertices(pixels, both[..., 2:], number, SCENE_SIZE)
    part = torch.where(seen >= HAND_VERTICES, FIRST_THING, torch.where(seen >= 0, HAND, NOTHING))
    patches = torch.cdist(meshes.vertices[number], patch_centres[number]).argmin(2)
    patch = patches.gather(1, (seen - HAND_VERTICES).clamp(min=0).flatten(1)).view_as(seen)
    return Scenes(
        image.permute(0, 3, 1, 2),
        torch.stack([part, patch], 1).byte(),
        torch.stack([(part == label).float().mean((1, 2)) for label in (HAND, FIRST_THING)], 1),
        tan,
        torch.full_like(number, GRASP),
        left,
        points[:, 21:],
        points[:, :21],
        *(torch.stack([thing] * THINGS, 1) for thing in (number, rotation, translation)),  # only the first is drawn
    )


class SceneBatches:
    """Batches from a pool of rendered scenes, which is renewed as they are drawn."""

    def __init__(self, library: Library, size: int) -> None:
        self._library, self._size = library, size
        self._pool = ScenePool(lambda: render(library, lay_out(library, RENDERED_BATCHES * size)), POOLED_RENDERS)

    def __call__(self, step: int) -> Batch:
        if step % (RENDERED_BATCHES * REUSE) == 0:
            self._pool.renew()
        return draw_batch(self._pool.scenes, self._library, self._size)


class FrameBatches:
    """Batches of an epoch's labelled frames, which become scenes, and of its fresh scenes."""

    def __init__(self, source: Source, library: Library, meshes: Meshes, patch_centres: Tensor, size: int) -> None:
        self._source, self._library, self._size = source, library, size
        self._meshes, self._patch_centres = meshes, patch_centres

    def __call__(self, step: int) -> Batch:
        frames, scenes = self._source.draw(step * self._size, self._size)
        parts = [as_scenes(frames, self._meshes, self._patch_centres)] if frames else []
        parts += [render(self._library, lay_out(self._library, scenes))] if scenes else []
        return draw_batch(Scenes.join(parts), self._library, self._size)
