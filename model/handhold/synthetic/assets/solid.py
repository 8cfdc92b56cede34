"""Turn a raw scan, with its gaps, inner shells and overlaps, into one closed surface."""

import igl
import numpy as np
import trimesh
from scipy import ndimage
from skimage.measure import marching_cubes
from skimage.morphology import ball

from handhold.arrays import Floats

VOXELS_ACROSS = 170  # along the side of a square with the scan's area
SWELL = 0.6  # voxels; over half, so that a sheet with no thickness leaves no holes in the grid
THINNEST_WALL = 1.0  # voxels


def close_surface(scan: trimesh.Trimesh) -> trimesh.Trimesh:
    """A dense, watertight, outward-wound mesh of the scan's largest solid piece, in the scan's frame and units."""
    voxel = float(np.sqrt(scan.area)) / VOXELS_ACROSS
    origin = scan.bounds[0] - 4 * voxel
    shape = np.ceil(scan.extents / voxel).astype(int) + 9
    field = _signed_field(scan, origin + np.moveaxis(np.indices(shape), 0, -1) * voxel, 4 * voxel) / voxel - SWELL
    field = ndimage.grey_opening(field, footprint=ball(1))  # seals cracks and pinholes
    field[ndimage.binary_fill_holes(field < 0) & (field >= 0)] = -1
    field[np.abs(field) < 0.02] = 0.02  # keeps vertices apart
    vertices, faces, _, _ = marching_cubes(field, 0)
    pieces = trimesh.Trimesh(vertices, faces, process=False).split(repair=False)
    solid = max(pieces, key=lambda piece: piece.volume)
    return trimesh.Trimesh(origin + _shrunk_vertices(solid) * voxel, solid.faces, process=False)


def _signed_field(scan: trimesh.Trimesh, grid: Floats, limit: float) -> Floats:
    """Distances to the scan at points (..., 3), at most `limit`. Winding numbers give the sign, so gaps do not leak."""
    points = grid.reshape(-1, 3).astype(np.float64)
    vertices, faces = np.asarray(scan.vertices), np.asarray(scan.faces)
    distance = igl.signed_distance(points, vertices, faces, igl.SIGNED_DISTANCE_TYPE_UNSIGNED, 0, limit)[0]
    inside = np.abs(igl.fast_winding_number(vertices, faces, points)) > 0.5
    field: Floats = np.where(inside, -1, 1) * np.nan_to_num(distance, nan=limit)
    return field.reshape(grid.shape[:-1])


def _shrunk_vertices(mesh: trimesh.Trimesh) -> Floats:
    """Undo the swelling, except where a wall would become too thin. In voxels: libigl's rays miss tiny triangles."""
    vertices, faces, normals = np.asarray(mesh.vertices), np.asarray(mesh.faces), np.asarray(mesh.vertex_normals)
    tree = igl.AABB()
    tree.init(vertices, faces)
    thickness = tree.intersect_ray_first(vertices, faces, vertices - normals / 20, -normals)[1]
    step = np.clip((np.nan_to_num(thickness, nan=0) - THINNEST_WALL) / 2, 0, SWELL)
    shrunk: Floats = vertices - normals * step[:, None]
    return shrunk
