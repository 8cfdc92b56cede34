"""Training pictures for an added object: its sprites among hands and other things, over photographs and clutter.

Images here are float32 sRGB from 0 to 1. A layer has a fourth channel, its coverage, which its colours include.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib.resources import files

import cv2
import numpy as np
import torch
import trimesh
from numpy.random import Generator
from scipy.spatial.transform import Rotation

from handhold.arrays import Floats, Pixels
from handhold.backends import Arrays
from handhold.bundle.templates import Template
from handhold.images import load_image
from handhold.modeling.compact.added_config import CELL_STRIDE, CROP_MARGIN, MASK_SIZE, SEARCHED_RADII, TILE_SIZE
from handhold.modeling.compact.config import PADDING, TYPICAL_RADIUS
from handhold.synthetic.assets.material import made_up_shape
from handhold.synthetic.scenes.poses import grasp_poses, random_builds, with_arm
from handhold.synthetic.scenes.rig import RIG_FILE, Rig
from handhold.synthetic.scenes.skin import TONES
from handhold.synthetic.scenes.textures import clutter
from handhold.training.add_object.sprites import GAMMA, MIDDLE, RADIUS, SIDE, Sprite, draw, lit
from handhold.training.augmentation import log_uniform

# Real photographs that come inside scikit-image. They teach what is not the object, without a download.
PHOTOGRAPHS = ("astronaut.png", "chelsea.png", "coffee.png", "motorcycle_left.png", "rocket.jpg", "ihc.png")
HAND_RADIUS = 0.13  # metres around the grip that a hand's sprite shows
LEAST_SHOWN = 0.35  # of the object's silhouette; an occluder that would leave less is left out
EMPTY_SHARE = 0.15  # of the crops and tiles, which show no such object
BOXED_SHARE = 0.25
CELLS = TILE_SIZE // CELL_STRIDE
_CELL_LINE = (np.arange(CELLS) + 0.5) * CELL_STRIDE - 0.5
_CELL_PLACES = np.stack(np.meshgrid(_CELL_LINE, _CELL_LINE))
_TILE_MIDDLE = (TILE_SIZE - 1) / 2


@dataclass(frozen=True)
class Placement:
    """Of a sprite's ball, in pixels of a collage."""

    centre: Floats
    radius: float
    angle: float

    def warp(self, image: Floats, stride: int = 1, interpolation: int = cv2.INTER_LINEAR) -> Floats:
        """A sprite's `image` where it lies in the collage, in cells of `stride` pixels."""
        cos, sin = np.cos(self.angle), np.sin(self.angle)
        linear = self.radius / RADIUS / stride * np.array([[cos, -sin], [sin, cos]])
        shift = (self.centre + 0.5) / stride - 0.5 - linear.sum(1) * MIDDLE
        if stride == 1 and self.radius < RADIUS / 2:
            image = np.asarray(cv2.blur(image, (3, 3)))  # or it would alias
        return np.asarray(cv2.warpAffine(image, np.c_[linear, shift], (TILE_SIZE // stride,) * 2, flags=interpolation))


@dataclass
class Collage:
    image: Floats  # (128, 128, 4); the last channel is how much of the object shows
    silhouette: Floats  # (128, 128) of the object, hidden or not
    circles: Floats  # (3, 16, 16) as in the heads' votes
    points: Floats  # (16, 16, 4): the object's surface at each cell's centre in radii, and 1 where there is one

    def cover(self, layer: Floats, is_object: bool = False) -> None:
        coverage = cv2.extractChannel(layer, 3)
        behind = cv2.multiply(self.image, cv2.merge([1 - coverage] * 4))
        self.image = np.asarray(cv2.add(behind, layer if is_object else cv2.multiply(layer, np.array([1.0, 1, 1, 0]))))

    def occlude(self, layer: Floats) -> None:
        if (self.image[..., 3] * (1 - layer[..., 3])).sum() >= LEAST_SHOWN * self.silhouette.sum():
            self.cover(layer)


def _near(rng: Generator, centre: Floats, spread: float, radius: float) -> Placement:
    return Placement(rng.normal(centre, spread), radius, rng.uniform(0, 2 * np.pi))


def _draw_hands(rng: Generator, count: int) -> list[tuple[Sprite, Floats]]:
    """Grasping hands about their grips, each with the depths (N, 1) of its pixels."""
    rig, cpu, hands = Rig.load(RIG_FILE), torch.device("cpu"), []
    skins = rig.skin(with_arm(grasp_poses(count, cpu)), random_builds(count, cpu))[0]
    for skin in skins:
        joints = rig.regressor @ skin[rig.mesh_indices]
        grip = (joints[4] + joints[8::4].mean(0)) / 2  # between the thumb's tip and the fingers'
        mesh = trimesh.Trimesh((skin - grip).numpy() / HAND_RADIUS, rig.faces.numpy(), process=False)
        rotation = Rotation.random(random_state=rng).as_matrix()
        sprite = draw(mesh, rotation)
        hands.append((sprite, sprite.points @ rotation[2:].T))
    return hands


def _draw_things(rng: Generator, others: Sequence[Template], count: int) -> list[Sprite]:
    shapes = [trimesh.Trimesh(other.vertices, other.faces, process=False) for other in others]
    shapes += [made_up_shape(rng) for _ in range(count // 8 + 1)]
    for shape in shapes:
        shape.apply_translation(-shape.bounds.mean(0))
        shape.apply_scale(1 / np.linalg.norm(shape.vertices, axis=1).max())
    rotations = Rotation.random(count, random_state=rng).as_matrix()
    return [draw(shapes[rng.integers(len(shapes))], rotation) for rotation in rotations]


class Collager:
    """`sprites` show the object, whose radius is `radius` metres. The shapes of `others` teach what it is not.

    `variety` is the number of sprites of other things; hands and backgrounds are a third as many.
    """

    def __init__(
        self, sprites: list[Sprite], radius: float, others: Sequence[Template], rooms: list[Pixels], variety: int
    ) -> None:
        rng = np.random.default_rng(0)
        self._sprites, self._hand_scale = sprites, HAND_RADIUS / radius
        photographs = rooms + [load_image(files("skimage.data").joinpath(name).read_bytes()) for name in PHOTOGRAPHS]
        self._backgrounds = photographs, [clutter(rng, photographs * (n % 2)) for n in range(variety // 3)]
        things = _draw_things(rng, others, variety)
        self._strangers = [lit(rng, thing, self._any_albedo(rng, thing)) for thing in things * 3]
        self._decoys = [lit(rng, thing, self._like_albedo(rng, thing)) for thing in things * 3]
        self._hands = []
        for hand, depths in _draw_hands(rng, variety // 3) * 3:
            tone = np.array(TONES[rng.integers(len(TONES))]) / 255 * np.exp(rng.normal(0, 0.04, 3))
            layer = lit(rng, hand, tone**GAMMA)
            near = hand.image((depths < rng.uniform(-0.1, 0.2)).astype(np.float32))
            self._hands.append((layer, np.multiply(layer, near)))

    def crop(self, rng: Generator) -> Arrays:
        """As the surface head sees the object: roughly centred, and roughly filling the crop."""
        radius = TILE_SIZE / 2 / CROP_MARGIN * np.exp(rng.normal(0, rng.choice([0.06, 0.17])))
        place = _near(rng, np.full(2, _TILE_MIDDLE), rng.choice([0.04, 0.14]) * radius, radius)
        return self._compose(rng, [place], log_uniform(rng, 0.35, 1.4))

    def tile(self, rng: Generator) -> Arrays:
        """As the search head sees it: anywhere, at any size, and several times if it is small."""
        radius = log_uniform(rng, *SEARCHED_RADII)
        centres = rng.uniform(0, TILE_SIZE, (1 + rng.integers(int(TILE_SIZE / 2 / radius) + 1), 2))
        places = [_near(rng, centre, 0, radius * rng.uniform(0.85, 1.2)) for centre in centres]
        return self._compose(rng, places, log_uniform(rng, 0.55, 1.8))

    def _compose(self, rng: Generator, places: list[Placement], detail: float) -> Arrays:
        """The image as bytes, and its labels. `detail` is the camera's pixels for each of the collage's."""
        size, empty = (TILE_SIZE, TILE_SIZE), rng.random() < EMPTY_SHARE
        collage = Collage(
            self._background(rng), np.zeros(size, np.float32), np.zeros((3, CELLS, CELLS)), np.zeros((CELLS, CELLS, 4))
        )
        for _ in range(rng.integers(1 + int(1.5 * TILE_SIZE / places[0].radius))):
            anywhere = _near(rng, rng.uniform(0, TILE_SIZE, 2), 0, places[0].radius * log_uniform(rng, 0.5, 1.8))
            collage.cover(anywhere.warp(self._thing(rng, decoy_share=0.15 if len(places) == 1 else 0.3)))
        for place in places:
            self._add(rng, collage, place, empty)
        masks = cv2.resize(cv2.merge([collage.silhouette, collage.image[..., 3]]), (MASK_SIZE, MASK_SIZE))
        image = _photographed(rng, np.asarray(cv2.cvtColor(collage.image, cv2.COLOR_RGBA2RGB)), detail)
        if rng.random() < BOXED_SHARE:
            _cut_to_box(rng, image, collage.silhouette)
        return {
            "image": image,
            "masks": masks.transpose(2, 0, 1),
            "circles": collage.circles,
            "points": collage.points.transpose(2, 0, 1),
        }

    def _add(self, rng: Generator, collage: Collage, place: Placement, empty: bool) -> None:
        """The object, or if `empty` perhaps another thing in its place; a hand around it, or things before it."""
        fronts = []
        if rng.random() < 0.35:
            whole, near = self._hands[rng.integers(len(self._hands))]
            grip = _near(rng, place.centre, 0.3 * place.radius, place.radius * self._hand_scale)
            collage.cover(grip.warp(whole))
            fronts.append(grip.warp(near))
        for _ in range(rng.choice([0, 0, 1, 1, 2]) if not fronts else 0):
            beside = _near(rng, place.centre, 0.8 * place.radius, place.radius * log_uniform(rng, 0.5, 1.5))
            fronts.append(beside.warp(self._thing(rng, decoy_share=0.03)))
        if not empty:
            self._add_object(rng, collage, place)
        elif rng.random() < 0.75:
            collage.cover(place.warp(self._thing(rng, decoy_share=0.7)))
        for front in fronts:
            collage.occlude(front)

    def _add_object(self, rng: Generator, collage: Collage, place: Placement) -> None:
        sprite = self._sprites[rng.integers(len(self._sprites))]
        # A scanner's colours are another camera's: often paler or darker, and with the scanning light baked in.
        albedo = sprite.values[:, :3] ** float(np.exp(rng.normal(0, 0.15)))
        albedo = albedo * np.exp(rng.normal(0, 0.06, 3)).astype(np.float32) + float(rng.uniform(0, 0.01))
        if rng.random() < 0.5:  # other things cast shadows on it
            bumps = int(rng.integers(3, 7))
            shade = cv2.resize(
                rng.standard_normal((bumps, bumps), np.float32), (SIDE, SIDE), interpolation=cv2.INTER_CUBIC
            )
            albedo *= 1 - float(rng.uniform(0.2, 0.75)) * shade.reshape(-1, 1)[sprite.pixels].clip(0, 1)
        layer = place.warp(lit(rng, sprite, albedo, sprite.values[:, 3:]))
        if rng.random() < 0.6:
            outline = _near(rng, place.centre, 0.12 * place.radius, place.radius)
            moved = np.c_[np.eye(2), outline.centre - place.centre]
            shadow = cv2.warpAffine(cv2.extractChannel(layer, 3), moved, (TILE_SIZE, TILE_SIZE))
            shadow = cv2.blur(shadow, (1 + int(rng.uniform(0.05, 0.5) * place.radius),) * 2)
            collage.image[..., :3] *= 1 - float(rng.uniform(0.1, 0.7)) * shadow[..., None]
        collage.cover(layer, is_object=True)
        collage.silhouette = np.maximum(collage.silhouette, layer[..., 3])
        labelled = sprite.image(np.column_stack([sprite.points, np.ones(len(sprite.points), np.float32)]))
        points = place.warp(labelled, CELL_STRIDE, cv2.INTER_NEAREST)
        collage.points = np.where(points[..., 3:] > 0, points, collage.points)
        covered = cv2.resize(layer, (CELLS, CELLS), interpolation=cv2.INTER_AREA)[..., 3] > 0
        collage.circles[:2, covered] = (place.centre[:, None] - _CELL_PLACES[:, covered]) / place.radius
        collage.circles[2, covered] = np.log(place.radius / TYPICAL_RADIUS)

    def _thing(self, rng: Generator, decoy_share: float) -> Floats:
        layers = self._decoys if rng.random() < decoy_share else self._strangers
        return layers[rng.integers(len(layers))]

    def _piece(self, rng: Generator, side: int) -> Floats:
        """A square (side, side, 3) of a photograph or of clutter, often in other colours."""
        sources = self._backgrounds[rng.integers(2)]
        source, angle = sources[rng.integers(len(sources))], rng.uniform(0, 360)
        centre = rng.uniform(0, source.shape[1::-1])
        matrix = np.asarray(cv2.getRotationMatrix2D(centre.tolist(), angle, log_uniform(rng, 0.45, 1.5)), float)
        matrix[:, 2] += side / 2 - centre
        piece = cv2.warpAffine(source, matrix, (side, side), borderMode=cv2.BORDER_REFLECT).astype(np.float32)
        mixing = np.eye(3)[rng.permutation(3)] if rng.random() < 0.5 else np.eye(3)
        mixing = 1 / 3 + (mixing - 1 / 3) * log_uniform(rng, 0.4, 1.6)  # more or less vivid
        return np.asarray(cv2.transform(piece, mixing * log_uniform(rng, 0.45, 1.4) / 255)).clip(0, 1)

    def _background(self, rng: Generator) -> Floats:
        image = self._piece(rng, TILE_SIZE)
        if rng.random() < 0.12:  # in the object's own colour, which alone must not suffice
            grey = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)[..., None]
            image = np.asarray(grey / (grey.mean() + 0.05) * self._own_colour(rng) ** (1 / GAMMA))
        return np.asarray(cv2.merge([image, np.zeros((TILE_SIZE, TILE_SIZE), np.float32)]))

    def _own_colour(self, rng: Generator) -> Floats:
        values = self._sprites[rng.integers(len(self._sprites))].values
        return np.asarray(values[rng.integers(len(values)), :3])

    def _any_albedo(self, rng: Generator, thing: Sprite) -> Floats:
        if rng.random() < 0.5:
            return rng.random(3).astype(np.float32) ** 3
        return np.asarray(self._piece(rng, SIDE).reshape(-1, 3)[thing.pixels] ** GAMMA)

    def _like_albedo(self, rng: Generator, thing: Sprite) -> Floats:
        """Blotches of two of the object's colours."""
        blotches = self._piece(rng, SIDE).reshape(-1, 3)[thing.pixels, :1]
        return np.where(blotches > np.median(blotches), self._own_colour(rng), self._own_colour(rng))


def _photographed(rng: Generator, image: Floats, detail: float) -> Pixels:
    """Through a camera with `detail` pixels for each of `image`'s: blurred, sharpened, noisy and compressed."""
    side = round(TILE_SIZE * min(detail, 1))
    image = np.asarray(cv2.GaussianBlur(image, (0, 0), log_uniform(rng, 0.3, 0.75) / detail))
    image = np.asarray(cv2.resize(image, (side, side)))
    if rng.random() < 0.4:
        image += float(rng.uniform(0.3, 1.2)) * (image - cv2.GaussianBlur(image, (5, 5), 0))
    image += log_uniform(rng, 0.005, 0.06) * (rng.random(image.shape, np.float32) - 0.5)
    gains = 255 * np.exp(rng.normal(0, 0.03, 3) + rng.normal(0, 0.1))
    pixels = cv2.convertScaleAbs(cv2.transform(np.maximum(image, 0), np.diag(gains)))
    if rng.random() < 0.7:
        encoded = cv2.imencode(".jpg", pixels[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, int(rng.integers(50, 96))])[1]
        pixels = np.asarray(cv2.imdecode(encoded, cv2.IMREAD_COLOR_RGB))
    pixels = cv2.resize(pixels, (TILE_SIZE, TILE_SIZE))
    return np.asarray(pixels, np.uint8)


def _cut_to_box(rng: Generator, image: Pixels, silhouette: Floats) -> None:
    """Blank what lies outside a box around `silhouette`, as a user's `box` does. Crops of it may be turned."""
    rows, columns = np.nonzero(silhouette[::2, ::2])
    inner = 2.0 * np.column_stack([columns, rows]) if len(rows) else rng.normal(_TILE_MIDDLE, 25, (8, 2))
    turn = cv2.getRotationMatrix2D((0, 0), rng.choice([0, rng.uniform(0, 90)]), 1)[:, :2]
    turned, margins = inner @ turn.T, 2 + rng.choice([3, 25]) * rng.random((2, 2))
    (left, top), (right, bottom) = turned.min(0) - margins[0], turned.max(0) + margins[1]
    corners = np.array([[left, top], [right, top], [right, bottom], [left, bottom]]) @ turn
    image[cv2.fillConvexPoly(np.zeros(silhouette.shape, np.uint8), corners.astype(np.int32), (1,)) == 0] = PADDING
