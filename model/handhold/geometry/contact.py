"""Exact signed distances to an object's triangles, and from them where and how deeply a hand touches it."""

import atexit
import math
from collections.abc import Mapping
from functools import cached_property
from itertools import product
from weakref import WeakKeyDictionary

import igl
import numpy as np

from handhold.arrays import Floats, Ints
from handhold.bundle.templates import Template
from handhold.geometry.triangles import area_vectors, sum_at, unit
from handhold.geometry.vectors import lengths
from handhold.results import Contact, HeldObject

ON_SURFACE = 1e-9  # metres
FINEST_CELL, MOST_CELLS = 0.006, 12_000  # metres, and cubes in a box
PARTS = {"thumb": 1, "index": 2, "middle": 3, "ring": 4, "little": 5, "palm": 0}
CORNER_BITS = np.array([1, 2, 4])
BOX_DIRECTIONS = unit(np.array([step for step in product((-1.0, 0.0, 1.0), repeat=3) if any(step)])).T


class Surface:
    """A watertight template, ready for queries from any number of threads.

    One with a name is used again and again, so it keeps a grid of distances that spares most queries. For the
    estimated surface of a single picture, that grid would cost more than it saves.
    """

    def __init__(self, template: Template) -> None:
        self._has_grid = bool(template.name)
        self._vertices = np.ascontiguousarray(template.vertices, np.float64)
        self._faces = np.ascontiguousarray(template.faces, np.int64)
        self._normals = _pseudonormals(self._vertices, self._faces).astype(np.float32)
        self._tree = igl.AABB()
        self._tree.init(self._vertices, self._faces)
        self._cell = max(FINEST_CELL, float(template.size.prod() / MOST_CELLS) ** (1 / 3))
        self._low = self._vertices.min(0) - 2 * self._cell
        self._last = np.ceil(np.ptp(self._vertices, axis=0) / self._cell) + 4
        self._strides = np.array([(self._last[1] + 1) * (self._last[2] + 1), self._last[2] + 1, 1])

    @cached_property
    def _grid(self) -> Floats:
        """Signed distances at the corners of cubes that fill a box around the mesh, flattened."""
        return self.query(self._low + self._cell * np.indices((self._last + 1).astype(int).tolist()).reshape(3, -1).T)[
            0
        ]

    def within(self, points: Floats, limit: float) -> tuple[Ints, Floats, Floats]:
        """Rows (K,) of `points` (N, 3) and `query`'s answer for them. Far points are most of the work, and left out.

        The rows hold every point whose signed distance is at most `limit`, and the point with the least.
        """
        lower, least_at_most = self._bounds_by_grid(points) if self._has_grid else self._bounds_by_box(points)
        rows = np.flatnonzero(lower <= max(limit, least_at_most) + ON_SURFACE)
        return rows, *self.query(points[rows])

    def _bounds_by_grid(self, points: Floats) -> tuple[Floats, float]:
        """A lower bound (N,) on each point's signed distance, and an upper bound on the least of them."""
        places = (points - self._low) / self._cell
        boxed = np.minimum(np.maximum(places, 0), self._last)  # no farther from the mesh than the point itself
        nodes = np.rint(boxed)
        known = self._grid[(nodes @ self._strides).astype(np.intp)]
        best = known.argmin()
        upper = known[best] + self._cell * math.dist(places[best], nodes[best])
        return known - self._cell * lengths(boxed - nodes), upper

    def _bounds_by_box(self, points: Floats) -> tuple[Floats, float]:
        """The same, from how far each point lies beyond the planes that box the mesh in from 26 directions."""
        heights = self._vertices @ BOX_DIRECTIONS
        lower = (points @ BOX_DIRECTIONS - heights.max(0)).max(1)
        return lower, float(self.query(points[lower.argmin(), None])[0][0])

    def query(self, points: Floats) -> tuple[Floats, Floats]:
        """Signed distances (N,), negative inside, and outward unit directions (N, 3) for finite points (N, 3).

        All are in the model frame, in metres. The nearest point of the surface is `point - distance * direction`.
        """
        points = np.ascontiguousarray(points, np.float64)
        squared, face, nearest = self._tree.squared_distance(self._vertices, self._faces, points)
        a, b, c = np.take(self._vertices, self._faces[face].T, axis=0)
        corners = (igl.barycentric_coordinates(nearest, a, b, c) > 1e-9) @ CORNER_BITS
        normals = self._normals[face, corners]
        offsets = points - nearest
        distances = np.copysign(np.sqrt(squared), np.einsum("ij,ij->i", offsets, normals))
        away = (squared > ON_SURFACE**2)[:, None]
        return distances, np.divide(offsets, distances[:, None], out=normals.astype(np.float64), where=away)


_surfaces = WeakKeyDictionary[Template, Surface]()
atexit.register(_surfaces.clear)  # or libigl reports the trees of templates that outlive it as leaks


def surface_of(template: Template) -> Surface:
    """Built once for each template, and kept as long as that is."""
    if template not in _surfaces:
        _surfaces[template] = Surface(template)
    return _surfaces[template]


def template_of(held: HeldObject, known: Mapping[str, Template]) -> Template:
    """The one of `known` that has its name, or else its own surface."""
    return known[held.name] if held.name else Template("", held.model_vertices, held.faces)


def _pseudonormals(vertices: Floats, faces: Ints) -> Floats:
    """Unit normals (F, 8, 3) of each face's corners, edges and inside, indexed by the bits of the corners involved.

    A face's own normal gives the wrong side near sharp edges; these never do (Bærentzen and Aanæs 2005).
    """
    face_normals = unit(area_vectors(vertices, faces))
    repeated = face_normals.repeat(3, axis=0)
    following = np.roll(faces, -1, axis=1)
    sides = unit(vertices[following] - vertices[faces])
    angles = np.arccos(np.clip(-np.sum(sides * np.roll(sides, 1, axis=1), axis=2), -1, 1))
    keys = np.minimum(faces, following) * len(vertices) + np.maximum(faces, following)
    edges, edge_of = np.unique(keys, return_inverse=True)
    normals = face_normals[:, None].repeat(8, axis=1)
    normals[:, [1, 2, 4]] = unit(sum_at(faces.ravel(), repeated * angles.reshape(-1, 1), len(vertices)))[faces]
    normals[:, [3, 6, 5]] = unit(sum_at(edge_of.ravel(), repeated, len(edges)))[edge_of]
    return normals


def measure_contact(
    hand_vertices: Floats,
    hand_faces: Ints,
    vertex_parts: Ints,
    surface: Surface,
    rotation: Floats,
    translation: Floats,
    threshold: float,
) -> Contact:
    """Contact of a hand (camera frame, metres) with `surface`, posed as `rotation @ point + translation`.

    `vertex_parts` (V,) holds the numbers of `PARTS`. A vertex touches if it is inside, or within `threshold` of the
    surface, and then adds a third of each of its faces to the area.
    """
    rows, distances, _ = surface.within((hand_vertices - translation) @ rotation, threshold)
    touching = np.zeros(len(hand_vertices), np.int8)
    touching[rows] = distances <= threshold
    depths = np.where(distances < 0, -distances, 0)
    corners = touching[hand_faces[:, 0]] + touching[hand_faces[:, 1]] + touching[hand_faces[:, 2]]
    faces, vertices = np.flatnonzero(corners), np.flatnonzero(touching)
    areas = np.linalg.norm(area_vectors(hand_vertices, hand_faces[faces]), axis=1)
    counts = np.bincount(vertex_parts[vertices], minlength=len(PARTS))
    return Contact(
        in_contact=len(vertices) > 0,
        threshold=float(threshold),
        min_distance=max(0.0, float(distances.min())),
        max_penetration=float(depths.max()),
        mean_penetration=float(depths.sum() / len(hand_vertices)),
        area=float(areas @ corners[faces] / 3),
        hand_vertex_indices=vertices,
        parts={name: int(counts[number]) for name, number in PARTS.items()},
    )
