"""Smoothing of evenly sampled series (T, ...), forwards and backwards at once, so without lag."""

import numpy as np
from scipy import sparse
from scipy.ndimage import median_filter
from scipy.sparse.linalg import splu

from handhold.arrays import Floats

OUTLIER_WINDOW = 0.1  # seconds to each side


def smooth(values: Floats, fps: float, cutoff: float, noise: float) -> Floats:
    """Damp motion faster than `cutoff` hertz by penalising acceleration (Whittaker). Steady motion is unchanged.

    A frame counts less the further it lies from its neighbours' median, compared with the usual such distance plus
    `noise`, which is in the values' units.
    """
    count = len(values)
    if count < 3:
        return values
    flat = values.reshape(count, -1).astype(np.float64)
    window = 2 * max(1, round(OUTLIER_WINDOW * fps)) + 1
    misfit = np.sqrt(np.mean((flat - median_filter(flat, size=(window, 1), mode="nearest")) ** 2, axis=1))
    weights = 1 / (1 + (misfit / (2 * np.median(misfit) + noise)) ** 4) + 1e-6
    acceleration = sparse.diags([1.0, -2.0, 1.0], [0, 1, 2], shape=(count - 2, count))
    stiffness = (fps / (2 * np.pi * cutoff)) ** 4
    system = sparse.diags(weights) + stiffness * acceleration.T @ acceleration
    smoothed: Floats = splu(system.tocsc()).solve(weights[:, None] * flat).reshape(values.shape)
    return smoothed


def smooth_rotations(rotations: Floats, fps: float, cutoff: float) -> Floats:
    """Smooth matrices (T, 3, 3), then return to the nearest rotations."""
    u, _, vt = np.linalg.svd(smooth(rotations, fps, cutoff, noise=0.03))
    u[:, :, 2] *= np.linalg.det(u @ vt)[:, None]
    nearest: Floats = u @ vt
    return nearest


def smooth_positions(points: Floats, fps: float, cutoff: float, depth_cutoff: float) -> Floats:
    """Smooth camera-frame points (T, 3): their direction and, apart from it, their far less certain depth."""
    depths = np.log(np.maximum(points[:, 2:], 1e-3))
    directions = smooth(points / np.exp(depths), fps, cutoff, noise=0.01)
    return directions * np.exp(smooth(depths, fps, depth_cutoff, noise=0.02))
