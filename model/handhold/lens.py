"""OpenCV's model of a lens's distortion. Points (..., 2) lie on the plane at unit depth: pixels without intrinsics."""

from functools import lru_cache

import numpy as np

from handhold.arrays import Floats

Distortion = tuple[float, ...]  # k1, k2, p1, p2, and perhaps k3, and perhaps k4, k5, k6

_RADII = np.tan(np.radians(np.linspace(0, 85, 2048)))  # of the rays at which a lens's curve is tabulated
_LEAST_SLOPE = 0.02  # of that curve; where it is flatter it is about to turn back
_UNDISTORT_ROUNDS = 6  # the tangential part is small, so each round gains about a digit


class Lens:
    """A calibration's polynomial holds only where its chessboard has been. Farther out it turns back, which would
    put rays from outside the view into the picture. So beyond that turn, the distortion stays as it is there.
    """

    def __init__(self, distortion: Distortion) -> None:
        self._coefficients = (*distortion, *[0.0] * (8 - len(distortion)))
        with np.errstate(all="ignore"):
            bent = _RADII * self._radial_factor(_RADII**2)
        rising = np.append(np.diff(bent) > _LEAST_SLOPE * np.diff(_RADII), False)
        count = max(2, int(rising.argmin()) + 1)
        self._radii, self._bent_radii = _RADII[:count], bent[:count]
        self.reach = float(self._bent_radii[-1])  # the distorted radius at that turn

    def distort(self, points: Floats) -> Floats:
        """Where the lens shows the rays through `points`."""
        squared = np.vecdot(points, points)[..., None]
        limited = np.minimum(squared, self._radii[-1] ** 2)
        shown: Floats = points * self._radial_factor(limited) + self._tangential_shift(points)
        return shown

    def undistort(self, shown: Floats) -> Floats:
        """The inverse of `distort`."""
        points = np.zeros_like(shown, float)
        for _ in range(_UNDISTORT_ROUNDS):
            bent = shown - self._tangential_shift(points)
            radius = np.linalg.norm(bent, axis=-1, keepdims=True).clip(1e-12, self.reach)
            points = bent * np.interp(radius, self._bent_radii, self._radii) / radius
        return points

    def _radial_factor(self, squared: Floats) -> Floats:
        k1, k2, _, _, k3, k4, k5, k6 = self._coefficients
        above = 1 + squared * (k1 + squared * (k2 + squared * k3))
        factor: Floats = above / (1 + squared * (k4 + squared * (k5 + squared * k6)))
        return factor

    def _tangential_shift(self, points: Floats) -> Floats:
        tilt = np.array([self._coefficients[3], self._coefficients[2]])
        squared = np.vecdot(points, points)[..., None]
        shift: Floats = 2 * points * (points @ tilt)[..., None] + squared * tilt
        return np.asarray(shift * self._radii[-1] ** 2 / np.maximum(squared, self._radii[-1] ** 2))


@lru_cache(maxsize=16)
def lens_of(distortion: Distortion) -> Lens:
    """Built once for a camera's coefficients."""
    return Lens(distortion)
