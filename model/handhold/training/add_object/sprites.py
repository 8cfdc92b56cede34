"""Meshes drawn once from many sides, without light. Lighting and pasting a sprite costs a fiftieth of a scene."""

from dataclasses import dataclass

import cv2
import numpy as np
import trimesh
from numpy.random import Generator
from scipy.spatial.distance import cdist
from scipy.spatial.transform import Rotation

from handhold.arrays import Floats, Ints
from handhold.bundle.templates import Template
from handhold.bundle.views import Views
from handhold.geometry.raster import rasterise
from handhold.geometry.vectors import lengths
from handhold.modeling.compact.config import PATCHES
from handhold.training.add_object.material import painted
from handhold.training.add_object.scan import Scan

SIDE, RADIUS = 112, 54.0  # pixels: of a sprite, and of the unit ball in it
MIDDLE = (SIDE - 1) / 2
DISTANCE = 12.0  # radii from the camera: between a thing in the hand and a thing across a table
OUTLINE_POINTS, INNER_POINTS = 96, 96  # of each view
GAMMA = 2.2  # between sRGB and light
_EDGE_BLUR = 1.5  # pixels over which the direction of an outline is averaged
_SHADOW_BIAS = 0.04  # radii by which a vertex may lie behind a sprite's surface and still count as showing


@dataclass(frozen=True)
class Sprite:
    """The N pixels that a mesh within the unit ball covers."""

    pixels: Ints  # (N,) flat indices in a square of `SIDE`
    points: Floats  # (N, 3) in the mesh's frame
    normals: Floats  # (N, 3) in the camera's
    values: Floats  # (N, C) as given at the corners

    def image(self, values: Floats) -> Floats:
        """A square (SIDE, SIDE, C) that holds `values` (N, C) at its pixels, and 0 elsewhere."""
        image = np.zeros((SIDE * SIDE, values.shape[1]), np.float32)
        image[self.pixels] = values
        return image.reshape(SIDE, SIDE, -1)


def _projected(points: Floats) -> Floats:
    """The pixels (..., 2) of `points` (..., 3), which are in the camera's axes and measured from the ball's centre."""
    pixels: Floats = MIDDLE + RADIUS * points[..., :2] / (1 + points[..., 2:] / DISTANCE)
    return pixels


def draw(mesh: trimesh.Trimesh, rotation: Floats, values: Floats | None = None) -> Sprite:
    """`mesh` lies in the unit ball, and `values` (F, 3, C) at the corners of its faces."""
    front = (mesh.face_normals * (mesh.triangles_center + DISTANCE * rotation[2])).sum(1) < 0
    corners, normals = mesh.triangles[front], mesh.vertex_normals[mesh.faces[front]] @ rotation.T
    turned, varying = corners @ rotation.T, [corners, normals] + ([] if values is None else [values[front]])
    raster = rasterise(_projected(turned), DISTANCE + turned[..., 2], np.concatenate(varying, 2), SIDE, SIDE)
    covered = raster.face >= 0
    points, normals, found = np.split(raster.values[covered], [3, 6], 1)
    return Sprite(np.flatnonzero(covered).astype(np.int32), points, normals / (lengths(normals)[:, None] + 1e-6), found)


def lit(rng: Generator, sprite: Sprite, albedo: Floats, openness: Floats | float = 1.0) -> Floats:
    """sRGB and coverage (SIDE, SIDE, 4) from 0 to 1 under random lamps. `albedo` (N, 3) or (3,) is in linear RGB."""
    lamps = rng.normal([0, 0, -0.7], 0.7, (3, 3)).astype(np.float32)
    lamps /= lengths(lamps)[:, None]
    powers = (rng.dirichlet(np.ones(3))[:, None] * np.exp(rng.normal(0, 0.08, (3, 3)))).astype(np.float32)
    ambient, shadowed = float(rng.uniform(0.1, 0.9)), openness ** float(rng.uniform(0.3, 2))
    light = ambient + 2 * (1 - ambient) * np.maximum(sprite.normals @ lamps.T, 0) @ powers
    halfway = lamps - np.array([0, 0, 1], np.float32)
    facing = sprite.normals @ (halfway / lengths(halfway)[:, None]).T
    gloss, strength = float(np.exp(rng.uniform(2, 5.5))), float(rng.choice([0, 0.1, 0.3, 1]))
    highlights = strength * (gloss / 100) ** 0.5 * np.exp(np.maximum(gloss * (facing - 1), -20)) @ powers
    exposure = float(np.exp(rng.normal(-0.15, 0.45)))
    colours = np.minimum(exposure * shadowed * (albedo * light + highlights), 1) ** (1 / GAMMA)
    return sprite.image(np.column_stack([colours, np.ones(len(colours), np.float32)]))


def _farthest_first(points: Floats, count: int) -> Ints:
    """The rows of `count` of `points`, each as far as can be from those before it."""
    rows, gaps = [0], np.full(len(points), np.inf)
    while len(rows) < count:
        gaps = np.minimum(gaps, lengths(points - points[rows[-1]]))
        rows.append(int(gaps.argmax()))
    return np.array(rows)


def _all_around(count: int) -> Floats:
    """Rotations (count, 3, 3) to cameras on a Fibonacci spiral."""
    steps = np.arange(count) + 0.5
    angles = np.column_stack([steps * np.pi * (3 - 5**0.5), np.arccos(1 - 2 * steps / count)])
    rotations = Rotation.from_euler("zx", angles).as_matrix()
    return np.asarray(rotations[_farthest_first(rotations[:, 2], count)], np.float32)


def _openness(mesh: trimesh.Trimesh, rotations: Floats) -> Floats:
    """Ambient occlusion (V,): of the light that comes evenly from all `rotations`, the share that a vertex gets."""
    reached, offered = np.full((2, len(mesh.vertices)), 1e-3)
    for rotation in rotations:
        sprite, turned = draw(mesh, rotation), mesh.vertices @ rotation.T
        nearness = sprite.image(2 - sprite.points @ rotation[2:].T)[..., 0]
        columns, rows = np.rint(_projected(turned)).astype(int).T
        facing = np.maximum(-mesh.vertex_normals @ rotation[2], 0)
        offered += facing
        reached += facing * (2 - turned[:, 2] + _SHADOW_BIAS > nearness[rows, columns])
    return np.asarray(reached / offered)


def _outline(sprite: Sprite, rotation: Floats) -> tuple[Floats, Floats]:
    """Points (OUTLINE_POINTS, 3) along the silhouette's edge, holes included, and the outward directions there."""
    mask = sprite.image(np.ones((len(sprite.pixels), 1)))[..., 0]
    edge = np.vstack(cv2.findContours(mask.astype(np.uint8), cv2.RETR_LIST, cv2.CHAIN_APPROX_NONE)[0])[:, 0]
    columns, rows = edge[np.arange(OUTLINE_POINTS) * len(edge) // OUTLINE_POINTS].T
    down, across = np.gradient(cv2.GaussianBlur(mask, (0, 0), _EDGE_BLUR, borderType=cv2.BORDER_CONSTANT))
    normals = -np.column_stack([across[rows, columns], down[rows, columns]])
    normals /= lengths(normals)[:, None] + 1e-9
    inset = np.abs(normals).max(1, keepdims=True) / 2 / RADIUS  # of an edge pixel's centre from the edge, on average
    return sprite.image(sprite.points)[rows, columns] + inset * normals @ rotation[:2], normals @ rotation[:2]


def draw_all_around(template: Template, scan: Scan, count: int) -> tuple[list[Sprite], Views]:
    """`template` and `scan` are centred. The sprites' values are the albedo (3) in linear RGB, and the openness."""
    mesh = trimesh.Trimesh(template.vertices / template.radius, template.faces, process=False)
    rotations, (_, uv, texture) = _all_around(count), painted(template, scan)
    albedo = (np.asarray(texture, np.float32) / 255) ** GAMMA
    corners = np.dstack([uv.reshape(-1, 3, 2) * len(albedo), _openness(mesh, rotations[:64])[mesh.faces]])
    samples = trimesh.sample.sample_surface(mesh, 4000, seed=0)[0]
    centres, rng = samples[_farthest_first(samples, PATCHES)], np.random.default_rng(0)
    sprites, rows = [], []
    for rotation in rotations:
        sprite = draw(mesh, rotation, corners)
        across, down = sprite.values[:, :2].astype(int).clip(0, len(albedo) - 1).T
        values = np.column_stack([albedo[down, across], sprite.values[:, 2].clip(0, 1)])
        sprites.append(Sprite(sprite.pixels, sprite.points, sprite.normals, values))
        # Steps of the golden ratio through the pixels spread any number of them evenly.
        inner = (len(values) * ((np.arange(INNER_POINTS) * (5**0.5 - 1) / 2 + rng.random()) % 1)).astype(int)
        points, colours = sprite.points[inner], values[inner, :3] ** (1 / GAMMA)
        patches = cdist(points, centres).argmin(1).astype(np.uint8)
        rows.append((len(values) / RADIUS**2, *_outline(sprite, rotation), points, patches, colours))
    areas, outlines, normals, points, patches, colours = map(np.array, zip(*rows, strict=True))
    return sprites, Views(rotations, areas, outlines, normals, points, patches, colours, centres)
