"""Linear blend skinning, in few NumPy calls: at these sizes a call costs more than its arithmetic."""

import numpy as np

from handhold.arrays import Floats

_CROSS = -np.cross(np.eye(3)[:, None], np.eye(3)).reshape(3, 9)


def cross_matrices(vectors: Floats) -> Floats:
    """The matrices (N, 3, 3) that multiply a column as `np.cross(vector, column)` does."""
    matrices: Floats = (vectors @ _CROSS).reshape(-1, 3, 3)
    return matrices


def skinned(points: Floats, weights: Floats, maps: Floats) -> Floats:
    """Points (V, 3) under the sum of affine maps (K, 3, 4), in the `weights` (V, K) of each."""
    blended = (maps.reshape(len(maps), 12).T @ weights.T).reshape(3, 4, -1)
    x, y, z = points.T
    moved: Floats = (blended[:, 0] * x + blended[:, 1] * y + blended[:, 2] * z + blended[:, 3]).T
    return moved
