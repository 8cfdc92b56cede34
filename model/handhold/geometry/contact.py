"""Signed distances to an object's triangles, and from them where and how deeply a hand touches it."""

import atexit
import math
from collections.abc import Callable, Mapping
from functools import cached_property, lru_cache
from itertools import product
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import igl
import numpy as np
from scipy.sparse import csc_array
from scipy.spatial import KDTree

from handhold.arrays import Floats, Ints
from handhold.bundle.templates import Template
from handhold.geometry.triangles import area_vectors, unit
from handhold.geometry.vectors import lengths
from handhold.results import Contact, HeldObject

ON_SURFACE = 1e-9  # metres
FINEST_CELL, MOST_CELLS = 0.006, 12_000  # metres, and cubes in a box
SPARE_CELLS = 2  # between the mesh and each side of that box
PARTS = {"thumb": 1, "index": 2, "middle": 3, "ring": 4, "little": 5, "palm": 0}
CORNER_BITS = np.array([1, 2, 4])
BOX_DIRECTIONS = unit(np.array([step for step in product((-1.0, 0.0, 1.0), repeat=3) if any(step)]))
THIRDS = np.full(3, 1 / 3)


class Surface:
    """A watertight template, ready for queries from any number of threads. All is in its model frame, in metres.

    One with a name is used again and again, so it keeps a grid of distances that spares most queries. For the
    estimated surface of a single picture, that grid would cost more than it saves.
    """

    def __init__(self, template: Template) -> None:
        self._has_grid = bool(template.name)
        self._vertices = np.ascontiguousarray(template.vertices, np.float64)
        self._faces = np.ascontiguousarray(template.faces, np.int64)
        self._topology = _topology_of(self._faces.tobytes())
        self._normals = _pseudonormals(self._vertices, self._faces, self._topology)

    def query(self, points: Floats) -> tuple[Floats, Floats]:
        """Signed distances (N,), negative inside, and outward unit directions (N, 3) for finite points (N, 3).

        The nearest point of the surface is `point - distance * direction`.
        """
        distances, offsets, normals = self._nearest(points)
        away = (abs(distances) > ON_SURFACE)[:, None]
        return distances, np.divide(offsets, distances[:, None], out=unit(normals), where=away)

    def within(self, points: Floats, limit: float) -> tuple[Ints, Floats]:
        """Rows (K,) of `points` (N, 3) and their signed distances. Far points are most of the work, and left out.

        The rows hold every point whose signed distance is at most `limit`, and the point with the least.
        """
        if self._has_grid:
            lower, least_at_most = self._grid.bounds(points)
        else:
            lower = self._beyond_box(points)
            least_at_most = float(self._nearest(points[lower.argmin(), None])[0][0])
        rows = (lower <= max(limit, least_at_most) + ON_SURFACE).nonzero()[0]
        return rows, self._nearest(points[rows])[0]

    def roughly_within(self, points: Floats, limit: float) -> tuple[Ints, Floats, Floats]:
        """As `within`, with directions (K, 3), and several times as quickly: each point is measured to a tangent plane.

        That is exact over a flat face, and may be a few millimetres off beside a sharp edge.
        """
        if self._has_grid:
            distances, directions = self._grid.tangents(points)
            rows = (distances <= max(limit, float(distances.min()))).nonzero()[0]
            return rows, distances[rows], directions[rows]
        lower = self._beyond_box(points)
        rows = (lower <= max(limit, float(lower.min()))).nonzero()[0]
        nearest = self._vertex_tree.query(points[rows])[1]
        directions = unit(self._normals[nearest])
        return rows, np.vecdot(points[rows] - self._vertices[nearest], directions), directions

    def _nearest(self, points: Floats) -> tuple[Floats, Floats, Floats]:
        """Signed distances (N,), the offsets (N, 3) from the nearest points of the surface, and the normals there."""
        points = np.ascontiguousarray(points, np.float64)
        squared, face, nearest = self._face_tree.squared_distance(self._vertices, self._faces, points)
        a, b, c = self._vertices.take(self._faces.take(face, 0).T, 0)
        corners = (igl.barycentric_coordinates(nearest, a, b, c) > 1e-9) @ CORNER_BITS
        normals, offsets = self._normals.take(self._topology.features[face, corners], 0), points - nearest
        return np.copysign(np.sqrt(squared), np.vecdot(offsets, normals)), offsets, normals

    def _beyond_box(self, points: Floats) -> Floats:
        """A lower bound (N,) on each point's signed distance, from planes that box the mesh in from 26 directions."""
        lower: Floats = (BOX_DIRECTIONS @ points.T - self._box).max(0)
        return lower

    @cached_property
    def _box(self) -> Floats:
        return np.asarray((BOX_DIRECTIONS @ self._vertices.T).max(1, keepdims=True))

    @cached_property
    def _face_tree(self) -> Any:
        tree = igl.AABB()
        tree.init(self._vertices, self._faces)
        return tree

    @cached_property
    def _vertex_tree(self) -> KDTree:
        return KDTree(self._vertices, balanced_tree=False)

    @cached_property
    def _grid(self) -> "_DistanceGrid":
        return _DistanceGrid(self._vertices, self.query)


class _DistanceGrid:
    """The answers of `query` at the corners of cubes that fill a box around `vertices`."""

    def __init__(self, vertices: Floats, query: Callable[[Floats], tuple[Floats, Floats]]) -> None:
        size = np.ptp(vertices, axis=0)
        self._cell = max(FINEST_CELL, float(size.prod() / MOST_CELLS) ** (1 / 3))
        self._low = (vertices.min(0) - SPARE_CELLS * self._cell)[:, None]
        counts = np.ceil(size / self._cell).astype(int) + 2 * SPARE_CELLS + 1
        self._last, self._strides = counts[:, None] - 1.0, np.array([counts[1] * counts[2], counts[2], 1.0])
        nodes = (self._low + self._cell * np.indices(counts.tolist()).reshape(3, -1)).T
        self._distances, directions = query(nodes)
        # Each plane is a direction, and the signed distance of the origin.
        self._planes = np.c_[directions, self._distances - np.vecdot(nodes, directions)].astype(np.float32)

    def bounds(self, points: Floats) -> tuple[Floats, float]:
        """A lower bound (N,) on each point's signed distance, and an upper bound on the least of them."""
        places, boxed, nodes, rows = self._look_up(points)
        known, offsets = self._distances.take(rows), boxed - nodes
        best = known.argmin()
        upper = known[best] + self._cell * math.dist(places[:, best], nodes[:, best])
        return known - self._cell * np.sqrt((offsets * offsets).sum(0)), upper

    def tangents(self, points: Floats) -> tuple[Floats, Floats]:
        """Signed distances (N,) to the planes that touch the mesh nearest to their nodes, and their normals (N, 3)."""
        planes = self._planes.take(self._look_up(points)[-1], 0).astype(float)
        return np.vecdot(planes[:, :3], points) + planes[:, 3], planes[:, :3]

    def _look_up(self, points: Floats) -> tuple[Floats, Floats, Floats, Ints]:
        """In cells (3, N): the points, their nearest places in the box, and the nearest nodes. Then their rows."""
        places = (points.T.copy() - self._low) / self._cell  # with long rows, which NumPy runs along much faster
        boxed = np.minimum(np.maximum(places, 0), self._last)  # no farther from the mesh than the point itself
        nodes = np.rint(boxed)
        return places, boxed, nodes, (self._strides @ nodes).astype(np.intp)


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


class _Topology(NamedTuple):
    """A mesh's features are its vertices, then its edges, then its faces."""

    features: Ints  # (F, 8) for each face's corners, edges and inside, indexed by the bits of the corners involved
    edges: Ints  # (F, 3) numbered from 0, each from that corner to the next


@lru_cache(maxsize=4)  # All the surfaces of things without a name have the same faces.
def _topology_of(face_bytes: bytes) -> _Topology:
    faces = np.frombuffer(face_bytes, np.int64).reshape(-1, 3)
    following, count = np.roll(faces, -1, axis=1), faces.max() + 1
    keys, edges = np.unique(np.minimum(faces, following) * count + np.maximum(faces, following), return_inverse=True)
    features = (count + len(keys) + np.arange(len(faces)))[:, None].repeat(8, axis=1)
    features[:, [1, 2, 4]], features[:, [3, 6, 5]] = faces, count + edges
    return _Topology(features, edges)


def _pseudonormals(vertices: Floats, faces: Ints, topology: _Topology) -> Floats:
    """A normal (features, 3), of any length, for each feature.

    A face's own normal gives the wrong side near sharp edges; these never do (Bærentzen and Aanæs 2005).
    """
    areas = area_vectors(vertices, faces)
    face_normals, corners = unit(areas), vertices.T.take(faces.T, 1)  # (xyz, corner, F)
    sides = np.roll(corners, -1, axis=1) - corners
    angles = np.arctan2(2 * lengths(areas), -(sides * np.roll(sides, 1, axis=1)).sum(0))
    starts = np.arange(0, faces.size + 1, 3)
    at_vertices = csc_array((angles.T.ravel(), faces.ravel(), starts)) @ face_normals
    at_edges = csc_array((np.ones(faces.size), topology.edges.ravel(), starts)) @ face_normals
    return np.concatenate([at_vertices, at_edges, face_normals])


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
    rows, distances = surface.within((hand_vertices - translation) @ rotation, threshold)
    vertices, depths = rows[distances <= threshold], np.maximum(-distances, 0)
    touching = np.zeros(len(hand_vertices))
    touching[vertices] = 1
    shares = touching.take(hand_faces) @ THIRDS
    faces = shares.nonzero()[0]
    areas = lengths(area_vectors(hand_vertices, hand_faces.take(faces, 0)))
    counts = np.bincount(vertex_parts[vertices], minlength=len(PARTS)).tolist()
    return Contact(
        in_contact=len(vertices) > 0,
        threshold=float(threshold),
        min_distance=max(0.0, float(distances.min())),
        max_penetration=float(depths.max()),
        mean_penetration=float(depths.sum() / len(hand_vertices)),
        area=float(areas @ shares[faces]),
        hand_vertex_indices=vertices,
        parts={name: counts[number] for name, number in PARTS.items()},
    )
