"""Small-array helpers for the serving path, where NumPy's and SciPy's general versions cost many times the sums."""

import numpy as np
from scipy.linalg.lapack import dposv

from handhold.arrays import Floats

_CROSS = -np.cross(np.eye(3)[:, None], np.eye(3)).reshape(3, 9)


def cross_matrices(vectors: Floats) -> Floats:
    """The matrices (..., 3, 3) that multiply a column as `np.cross(vector, column)` does."""
    matrices: Floats = (vectors @ _CROSS).reshape(*vectors.shape, 3)
    return matrices


def lengths(vectors: Floats) -> Floats:
    """Along the last axis."""
    norms: Floats = np.sqrt(np.vecdot(vectors, vectors))
    return norms


def mean_point(points: Floats) -> Floats:
    """The mean (D,) of `points` (N, D)."""
    mean: Floats = np.ones(len(points)) @ points / len(points)
    return mean


def solve_positive(matrix: Floats, wanted: Floats) -> Floats:
    """The x (N,) in `matrix @ x = wanted`, for a symmetric, positive definite `matrix` (N, N), by Cholesky."""
    solution: Floats = dposv(matrix.T, wanted)[1]
    return solution


def softmax(logits: Floats) -> Floats:
    """Along the first axis."""
    powers = np.exp(logits - logits.max(0))
    shares: Floats = powers / powers.sum(0)
    return shares
