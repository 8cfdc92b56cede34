"""Linear blend skinning, in few NumPy calls: at these sizes a call costs more than its arithmetic."""

from handhold.arrays import Floats


def skinned(points: Floats, weights: Floats, maps: Floats) -> Floats:
    """Points (V, 3) under the sum of affine maps (K, 3, 4), in the `weights` (V, K) of each."""
    blended = (maps.reshape(len(maps), 12).T @ weights.T).reshape(3, 4, -1)
    x, y, z = points.T
    moved: Floats = (blended[:, 0] * x + blended[:, 1] * y + blended[:, 2] * z + blended[:, 3]).T
    return moved
