"""Small-array helpers for the serving path, where NumPy's and SciPy's general versions cost many times the sums."""

import numpy as np
from scipy.linalg.lapack import dposv

from handhold.arrays import Floats

_ROWS_FOR_ONE_THREAD = 96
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


def normal_matrix(slopes: Floats) -> Floats:
    """`slopes.T @ slopes` for (N, K), with K up to 64, in products that are too small for OpenBLAS to share out.

    Once woken, its threads spin for a tenth of a second, and take a core from the networks that run next.
    """
    total: Floats = np.zeros((slopes.shape[1],) * 2)
    for start in range(0, len(slopes), _ROWS_FOR_ONE_THREAD):
        rows = slopes[start : start + _ROWS_FOR_ONE_THREAD]
        total += rows.T @ rows
    return total


def solve_positive(matrix: Floats, wanted: Floats) -> Floats:
    """The x (N,) in `matrix @ x = wanted`, for a symmetric, positive definite `matrix` (N, N), by Cholesky."""
    solution: Floats = dposv(matrix.T, wanted)[1]
    return solution


def softmax(logits: Floats) -> Floats:
    """Along the first axis."""
    powers = np.exp(logits - logits.max(0))
    shares: Floats = powers / powers.sum(0)
    return shares
