"""Exact depth images of a prediction's meshes."""

import numpy as np

from handhold.geometry.raster import depth_image


def depth_of(camera, *meshes, wall=2.0):
    """Metres (H, W) of things with `vertices` and `faces`, before a wall."""
    return np.minimum(depth_image(camera, [(mesh.vertices, mesh.faces) for mesh in meshes]), wall)
