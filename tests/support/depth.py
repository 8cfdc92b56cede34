"""Exact depth images of a prediction's meshes."""

import numpy as np

from handhold.geometry.raster import rasterise


def depth_of(camera, *meshes, wall=2.0):
    """Metres (H, W) of things with `vertices` and `faces`, before a wall."""
    triangles = np.concatenate([mesh.vertices[mesh.faces] for mesh in meshes])
    nothing = np.empty((len(triangles), 3, 0))
    depth = rasterise(camera.project(triangles), triangles[..., 2], nothing, camera.width, camera.height).depth
    return np.minimum(depth, wall)
