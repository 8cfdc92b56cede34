"""Smoothing of series (T, ...) at rising `times` (T,) in seconds, forwards and backwards at once, so without lag."""

import numpy as np
from scipy import sparse
from scipy.ndimage import median_filter
from scipy.sparse.linalg import splu

from handhold.arrays import Floats
from handhold.geometry.transforms import nearest_rotation

OUTLIER_WINDOW = 0.1  # seconds to each side
SHORTEST_STEP = 0.001  # seconds; samples that are closer would make the system singular


def durations(times: Floats) -> Floats:
    """The seconds (T,) that each sample stands for."""
    return np.maximum(np.gradient(times), SHORTEST_STEP) if len(times) > 1 else np.ones(len(times))


def smooth(values: Floats, times: Floats, cutoff: float, noise: float) -> Floats:
    """Damp motion faster than `cutoff` hertz by penalising acceleration (Whittaker). Steady motion is unchanged.

    A frame counts less the further it lies from its neighbours' median, compared with the usual such distance plus
    `noise`, which is in the values' units.
    """
    count = len(values)
    if count < 3:
        return values
    flat, spans = values.reshape(count, -1).astype(np.float64), durations(times)
    misfit = _misfit(flat, np.clip(np.rint(OUTLIER_WINDOW / spans), 1, count).astype(int).tolist())
    weights = spans * (1 / (1 + (misfit / (2 * np.median(misfit) + noise)) ** 4) + 1e-6)
    rates = 1 / np.maximum(np.diff(times), SHORTEST_STEP)
    speed_change = sparse.diags([rates[:-1], -rates[:-1] - rates[1:], rates[1:]], [0, 1, 2], shape=(count - 2, count))
    roughness = speed_change.T @ sparse.diags(1 / spans[1:-1]) @ speed_change  # the integral of acceleration squared
    system = sparse.diags(weights) + roughness / (2 * np.pi * cutoff) ** 4
    smoothed: Floats = splu(system.tocsc()).solve(weights[:, None] * flat).reshape(values.shape)
    return smoothed


def _misfit(flat: Floats, reaches: list[int]) -> Floats:
    """The root mean square (T,) of each row's distance from the median of the rows within its reach."""
    misfit = np.empty(len(flat))
    for reach in set(reaches):
        rows = np.equal(reaches, reach)
        medians = median_filter(flat, size=(2 * reach + 1, 1), mode="nearest")
        misfit[rows] = np.sqrt(np.mean((flat - medians)[rows] ** 2, axis=1))
    return misfit


def smooth_rotations(rotations: Floats, times: Floats, cutoff: float) -> Floats:
    """Smooth matrices (T, 3, 3), then return to the nearest rotations."""
    return nearest_rotation(smooth(rotations, times, cutoff, noise=0.03))


def smooth_positions(points: Floats, times: Floats, cutoff: float, depth_cutoff: float) -> Floats:
    """Smooth camera-frame points (T, 3): their direction and, apart from it, their far less certain depth."""
    depths = np.log(np.maximum(points[:, 2:], 1e-3))
    directions = smooth(points / np.exp(depths), times, cutoff, noise=0.01)
    return directions * np.exp(smooth(depths, times, depth_cutoff, noise=0.02))
