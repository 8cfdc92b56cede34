"""A scan to test with."""

import numpy as np
import trimesh
from PIL import Image

ORIGIN = np.array([0.4, -0.2, 0.1])  # scanners seldom centre what they save
RED, BLUE = (220, 20, 20), (20, 20, 220)


def brick(kind="texture", scale=1.0):
    """Red where z is low, and blue where it is high."""
    mesh = trimesh.creation.box([0.04, 0.06, 0.1]).subdivide().subdivide().subdivide()
    if kind == "texture":
        image = Image.fromarray(np.repeat([[BLUE] * 8, [RED] * 8], 32, axis=0).astype(np.uint8))
        uv = np.c_[np.full(len(mesh.vertices), 0.5), 0.5 + 9 * mesh.vertices[:, 2]]
        mesh.visual = trimesh.visual.TextureVisuals(uv, image=image)
    elif kind == "vertex":
        mesh.visual.vertex_colors = np.where(mesh.vertices[:, 2:] < 0, RED, BLUE).astype(np.uint8)
    elif kind == "face":
        mesh.visual.face_colors = np.where(mesh.triangles_center[:, 2:] < 0, RED, BLUE).astype(np.uint8)
    return mesh.apply_translation(ORIGIN).apply_scale(scale)


def saved(mesh, path):
    mesh.export(path)
    return path
