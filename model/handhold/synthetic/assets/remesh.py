"""Triangulate chosen vertices of a dense surface, by collapsing all the others into them."""

from collections import defaultdict

import numpy as np
import trimesh
from scipy import sparse

from handhold.arrays import Floats, Ints

MAX_DEGREE = 8


class _Sphere:
    """A closed manifold: `left[a][b]` is the third corner of the face that holds the directed edge a → b."""

    def __init__(self, faces: list[list[int]]) -> None:
        self.left: dict[int, dict[int, int]] = defaultdict(dict)
        for face in faces:
            self._add(*face)

    def _add(self, a: int, b: int, c: int) -> None:
        self.left[a][b], self.left[b][c], self.left[c][a] = c, a, b

    def _remove(self, a: int, b: int, c: int) -> None:
        del self.left[a][b], self.left[b][c], self.left[c][a]

    def collapse(self, gone: int, kept: int) -> bool:
        if kept not in self.left[gone] or len(self.left[gone].keys() & self.left[kept].keys()) != 2:
            return False
        fan = list(self.left[gone].items())
        for b, c in fan:
            self._remove(gone, b, c)
        for b, c in fan:
            if kept not in (b, c):
                self._add(kept, b, c)
        del self.left[gone]
        return True

    def flip(self, a: int, b: int) -> None:
        c, d = self.left[a][b], self.left[b][a]
        if d not in self.left[c]:
            self._remove(a, b, c)
            self._remove(b, a, d)
            self._add(a, d, c)
            self._add(b, c, d)

    def faces(self) -> list[tuple[int, int, int]]:
        return [(a, b, c) for a, fan in self.left.items() for b, c in fan.items() if a < min(b, c)]


def _improve(sphere: _Sphere, points: Floats, normals: Floats, cap: int) -> None:
    """Flip edges towards short ones, faces that follow the true normals, and few neighbours."""

    def cost(a: int, b: int, c: int) -> float:
        corners = points[[a, b, c]]
        normal = np.cross(corners[1] - corners[0], corners[2] - corners[0])
        agreement = (normals[[a, b, c]] @ normal).mean() / np.linalg.norm(normal)
        return float(np.log(((corners - corners[[1, 2, 0]]) ** 2).sum()) + 3 * (1 - agreement))

    def crowding(vertex: int, change: int) -> float:
        return 3.0 * max(0, len(sphere.left[vertex]) + change - MAX_DEGREE) ** 2

    for _ in range(8):
        for a, b in [(a, b) for a, fan in sphere.left.items() for b in fan if a < b]:
            if b not in sphere.left[a]:
                continue
            c, d = sphere.left[a][b], sphere.left[b][a]
            if cap in (a, b, c, d):
                continue
            before = cost(a, b, c) + cost(b, a, d) + sum(crowding(v, 0) for v in (a, b, c, d))
            after = cost(a, d, c) + cost(b, c, d) + crowding(a, -1) + crowding(b, -1) + crowding(c, 1) + crowding(d, 1)
            if after < before:
                sphere.flip(a, b)


def boundary_edges(mesh: trimesh.Trimesh) -> Ints:
    """The directed edges (E, 2) that only one face holds."""
    return np.asarray(mesh.edges[trimesh.grouping.group_rows(mesh.edges_sorted, require_count=1)])


def triangulate(mesh: trimesh.Trimesh, kept: Ints, rim: Ints, beyond: Ints) -> Ints:
    """Faces (F, 3) that index into `kept`, vertices of a `mesh` with one hole.

    `rim` are the kept vertices that border the result; `beyond` are vertices past it, on the side of the hole.
    """
    cap = len(mesh.vertices)
    sphere = _Sphere(mesh.faces.tolist() + [[b, a, cap] for a, b in boundary_edges(mesh).tolist()])
    lengths = sparse.csr_array((mesh.edges_unique_length, mesh.edges_unique.T), shape=(cap, cap))
    distance, _, owner = sparse.csgraph.dijkstra(
        lengths, directed=False, indices=np.union1d(kept, beyond), min_only=True, return_predecessors=True
    )
    owner[np.isin(owner, np.setdiff1d(beyond, kept))] = cap
    pending = [v for v in np.argsort(distance).tolist() if owner[v] != v]
    while pending:
        stuck = [v for v in pending if not sphere.collapse(v, int(owner[v]))]
        if len(stuck) == len(pending):  # what a cell cannot take goes to a neighbouring one
            stuck.remove(next(v for v in stuck if any(sphere.collapse(v, n) for n in list(sphere.left[v]))))
        pending = stuck
    for vertex in set(sphere.left[cap]) - set(rim.tolist()):
        sphere.flip(cap, vertex)
    if set(sphere.left[cap]) != set(rim.tolist()):
        raise ValueError("the kept vertices do not leave the rim as their border")
    _improve(sphere, mesh.vertices, mesh.vertex_normals, cap)
    position = {vertex: index for index, vertex in enumerate(kept.tolist())}
    return np.array(sorted([position[v] for v in face] for face in sphere.faces() if cap not in face))
