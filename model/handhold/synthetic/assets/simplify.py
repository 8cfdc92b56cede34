"""Reduce a closed mesh to an exact number of vertices, with even triangles and few edges at each vertex.

The graph layers have room for nine neighbours of a vertex, and libigl cannot bound that number. On the YCB drill and
mug, its `qslim` stays nearer the surface (0.10 mm on average, against 0.18 here) in half the time. But it gives up to
ten neighbours, and slivers: the worst triangle's quality is 0.04, against 0.31. Its `decimate` gives eleven, and lies
0.55 mm off.
"""

import heapq

import igl
import numpy as np
import trimesh

from handhold.arrays import Floats, Ints
from handhold.errors import InputError

EVENNESS = 0.01  # the weight of even spacing against staying on the surface
HEAD_START = 6  # the plain, fast pass stops at this multiple of the wanted count


def simplify(mesh: trimesh.Trimesh, count: int, max_degree: int) -> trimesh.Trimesh:
    """Collapse edges, cheapest first by quadric error, until `count` vertices are left. The genus is kept."""
    centre, scale = mesh.centroid, mesh.scale
    dense = trimesh.Trimesh((mesh.vertices - centre) / scale, mesh.faces, process=False)
    vertices, faces, _, _ = igl.decimate(
        np.asfortranarray(dense.vertices), np.asfortranarray(dense.faces, np.int32), 2 * HEAD_START * count
    )
    vertices = igl.point_mesh_squared_distance(vertices, np.asarray(dense.vertices), np.asarray(dense.faces))[2]
    coarse = _Collapsible(trimesh.Trimesh(vertices, faces, process=False), max_degree)
    while len(coarse.rings) > count:
        before = len(coarse.rings)
        coarse.flip_edges()
        coarse.collapse_edges(max(count, before // 2))
        if len(coarse.rings) == before:
            break
    coarse.flip_edges()
    if len(coarse.rings) != count or max(map(len, coarse.rings.values())) > max_degree:
        raise InputError("bad_mesh", f"The mesh is too intricate for {count} vertices; remove small holes and parts.")
    vertices, faces = coarse.arrays()
    return trimesh.Trimesh(vertices * scale + centre, faces, process=False)


class _Collapsible:
    """A closed manifold. `rings[a][b]` is `c` for each face (a, b, c), so a ring's keys are the neighbours of `a`."""

    def __init__(self, mesh: trimesh.Trimesh, max_degree: int) -> None:
        self.max_degree = max_degree
        self.points = np.array(mesh.vertices)
        self.rings: dict[int, dict[int, int]] = {vertex: {} for vertex in range(len(self.points))}
        for face in mesh.faces.tolist():
            self._add_face(*face)
        # Each vertex's error is a quadratic form in (x, y, z, 1): distance to its faces' planes, and to itself.
        planes = np.c_[mesh.face_normals, -np.sum(mesh.face_normals * mesh.triangles_center, axis=1)]
        products = (planes[:, :, None] * planes[:, None] * mesh.area_faces[:, None, None]).reshape(-1, 16)
        offsets = np.concatenate([np.tile(np.eye(3), (len(self.points), 1, 1)), -self.points[:, :, None]], axis=2)
        areas = mesh.faces_sparse @ mesh.area_faces
        self.quadrics = (mesh.faces_sparse @ products).reshape(-1, 4, 4)
        self.quadrics += EVENNESS * areas[:, None, None] * (offsets.transpose(0, 2, 1) @ offsets)

    def arrays(self) -> tuple[Floats, Ints]:
        kept = list(self.rings)
        faces = [(a, b, c) for a, ring in self.rings.items() for b, c in ring.items() if a < b and a < c]
        return self.points[kept], np.searchsorted(kept, faces)

    def collapse_edges(self, count: int) -> None:
        changes = dict.fromkeys(self.rings, 0)

        def priced(edges: list[tuple[int, int]]) -> list[tuple[float, int, int, int, list[float]]]:
            quadrics = self.quadrics[np.array(edges)].sum(axis=1)
            best = np.linalg.solve(quadrics[:, :3, :3], -quadrics[:, :3, 3:])[..., 0]
            costs = np.sum(best * quadrics[:, :3, 3], axis=1) + quadrics[:, 3, 3]
            rows = zip(costs.tolist(), edges, best.tolist(), strict=True)
            return [(cost, a, b, changes[a] + changes[b], point) for cost, (a, b), point in rows]

        queue = sorted(priced(self._edges()))
        while queue and len(self.rings) > count:
            _, a, b, stamp, point = heapq.heappop(queue)
            if b in self.rings.get(a, ()) and stamp == changes[a] + changes[b] and self._collapse(a, b, point):
                changes[a] += 1
                for entry in priced([(a, other) for other in self.rings[a]]):
                    heapq.heappush(queue, entry)

    def flip_edges(self) -> None:
        """Flip edges that relieve a crowded vertex, or that fatten triangles without changing the shape much."""
        for _ in range(3):
            edges = self._edges()
            quads = np.array([(a, b, self.rings[a][b], self.rings[b][a]) for a, b in edges])
            old_normals, old_quality = _shapes(self.points[quads[:, [[0, 1, 2], [1, 0, 3]]]])
            new_normals, new_quality = _shapes(self.points[quads[:, [[2, 0, 3], [3, 1, 2]]]])
            agreement = (old_normals @ new_normals.transpose(0, 2, 1)).min(axis=(1, 2))
            gain = new_quality.min(axis=1) - old_quality.min(axis=1)
            sliver = old_quality.min(axis=1) < 0.3
            fatter = (gain > 0.05) & (agreement > np.where(sliver, 0.5, 0.97))
            for index in np.argsort(-gain - agreement):
                a, b, c, d = quads[index].tolist()
                if self.rings[a].get(b) != c or self.rings[b].get(a) != d or d in self.rings[c]:
                    continue
                ends, tips = (len(self.rings[a]), len(self.rings[b])), (len(self.rings[c]), len(self.rings[d]))
                crowded = max(ends) > self.max_degree and agreement[index] > 0
                if (fatter[index] or crowded) and min(ends) > 4 and max(tips) < self.max_degree:
                    del self.rings[a][b], self.rings[b][a]
                    self._add_face(c, a, d)
                    self._add_face(d, b, c)

    def _collapse(self, a: int, b: int, point: list[float]) -> bool:
        """Merge `b` into `a` at `point`, unless that would pinch, crowd or fold the surface."""
        ring_a, ring_b = self.rings[a], self.rings[b]
        shared = ring_a.keys() & ring_b.keys()
        if len(shared) != 2 or len(ring_a) + len(ring_b) - 4 > self.max_degree:
            return False
        if any(len(self.rings[vertex]) <= 3 for vertex in shared):
            return False
        faces = [(v, c, d) for v in (a, b) for c, d in self.rings[v].items() if c not in (a, b) and d not in (a, b)]
        triangles = self.points[np.array([faces, faces])]
        triangles[1, :, 0] = point
        normals, quality = _shapes(triangles)
        if np.any((np.sum(normals[0] * normals[1], axis=1) < 0.2) & (quality[0] > 0.1)):
            return False
        del self.rings[b]
        for neighbour in ring_b:
            del self.rings[neighbour][b]
        for _, c, d in faces:
            self._add_face(a, c, d)
        self.points[a] = point
        self.quadrics[a] += self.quadrics[b]
        return True

    def _edges(self) -> list[tuple[int, int]]:
        return [(a, b) for a, ring in self.rings.items() for b in ring if a < b]

    def _add_face(self, a: int, b: int, c: int) -> None:
        self.rings[a][b], self.rings[b][c], self.rings[c][a] = c, a, b


def _shapes(triangles: Floats) -> tuple[Floats, Floats]:
    """Unit normals (..., 3) and quality (...), from 0 for a sliver to 1 for equal sides, of triangles (..., 3, 3)."""
    sides = triangles[..., [1, 2, 0], :] - triangles
    normals = np.cross(sides[..., 0, :], sides[..., 1, :])
    doubled_area = np.linalg.norm(normals, axis=-1) + 1e-30
    return normals / doubled_area[..., None], 2 * np.sqrt(3) * doubled_area / np.sum(sides**2, axis=(-1, -2))
