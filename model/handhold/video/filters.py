"""Low-pass filters for arrays over time: one that sees only the past, and one that sees a whole series."""

import math

import numpy as np
from scipy import sparse
from scipy.ndimage import median_filter
from scipy.sparse.linalg import splu

from handhold.arrays import Floats

OUTLIER_WINDOW = 0.1  # seconds to each side
SHORTEST_STEP = 0.001  # seconds; samples that are closer would make speeds wild and the system singular
USUAL_STEP = 1 / 30  # seconds between frames, for which the live cutoffs were chosen
LEAST_WEIGHT = 1e-6  # of an outlier, so that the system stays regular


class OneEuroFilter:
    """The 1€ filter (Casiez et al. 2012): at rest it smooths much, and in motion it lags little.

    Its cutoff is `cutoff` hertz plus `gain` times the root mean square of the velocity, itself cut at `speed_cutoff`.
    """

    def __init__(self, value: Floats, time: float, cutoff: float, gain: float, speed_cutoff: float) -> None:
        self.value, self._sample, self._time, self._velocity = value, value, time, np.zeros_like(value)
        self._cutoff, self._gain, self._speed_cutoff = cutoff, gain, speed_cutoff

    def __call__(self, sample: Floats, time: float) -> Floats:
        step = max(time - self._time, SHORTEST_STEP)
        self._velocity += _share(self._speed_cutoff, step) * ((sample - self._sample) / step - self._velocity)
        speed = math.sqrt(np.vdot(self._velocity, self._velocity) / sample.size)
        self.value = self.value + _share(self._cutoff + self._gain * speed, step) * (sample - self.value)
        self._sample, self._time = sample, time
        return self.value


def _share(cutoff: float, step: float) -> float:
    """Of a new sample, in a first-order filter. A rare sample is no less noisy, so a long step counts only half."""
    counted = max(min(step, USUAL_STEP), step / 2)
    return 1 / (1 + 1 / (2 * math.pi * cutoff * counted))


def whittaker(values: Floats, times: Floats, known: Floats, cutoff: float, outlier: float) -> Floats:
    """Damp motion faster than `cutoff` hertz in `values` (T, ...) by penalising acceleration. It has no lag.

    `times` (T,) rise. Samples where `known` (T,) is 0 are interpolated. A sample counts half where it lies `outlier`
    farther from its neighbours' median than twice the usual distance.
    """
    count = len(values)
    if count < 3:
        return values
    flat, spans = values.reshape(count, -1).astype(np.float64), np.maximum(np.gradient(times), SHORTEST_STEP)
    misfit = _misfit(flat, np.clip(np.rint(OUTLIER_WINDOW / spans), 1, count).astype(int).tolist())
    weights = spans * (known / (1 + (misfit / (2 * np.median(misfit) + outlier)) ** 4) + LEAST_WEIGHT)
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
