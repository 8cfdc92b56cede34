"""One shape for a thing without a name, from the differing surfaces that its frames give."""

import math

import numpy as np
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

from handhold.arrays import Floats
from handhold.geometry.star_shapes import principal_axes, sphere
from handhold.geometry.triangles import area_vectors, unit
from handhold.geometry.vectors import lengths
from handhold.pipeline.config import TrackingConfig
from handhold.results import HeldObject

NEIGHBOURS = 3  # vertices of a surface that give its radius in one direction
LEAST_EXTENT = 1e-4  # metres; keeps a collapsed surface finite


class FusedShape:
    """A star-shaped surface about its centre, along its first view's principal axes. Each radius is a mean over views.

    A view counts most where the surface runs along its line of sight: the image shows that outline, and the thickness
    is a guess. So each side of a thing is put right when it is turned into profile.
    """

    def __init__(self, held: HeldObject, time: float, config: TrackingConfig) -> None:
        self._config = config
        self.centre, self.rotation, extents = _moments(held)  # the pose, in the latest frame
        self._rays = sphere().directions * extents  # stretched, so that a long or flat thing is evenly covered
        self._extents = extents
        self._radii, self._weights = np.zeros(len(self._rays)), np.zeros(len(self._rays))
        self._fused_at = time
        self._fuse(held, time)

    @property
    def vertices(self) -> Floats:
        """(1000, 3) in the model frame; the faces are those of `star_shapes.sphere`."""
        return self._radii[:, None] * self._rays

    def update(self, held: HeldObject, carried: Floats, time: float) -> None:
        """Take in a frame's surface. `carried` (3, 3) is how the hand that holds it has turned since the last."""
        self.centre, axes, extents = _moments(held)
        self.rotation = self._aligned(carried @ self.rotation, axes * extents**2 @ axes.T)
        if time - self._fused_at >= self._config.shape_interval:
            self._fuse(held, time)

    def _aligned(self, rotation: Floats, covariance: Floats) -> Floats:
        """`rotation`, turned about the line of sight by the shortest way that lines our outline up with a surface's.

        The surface's own axes are of no use: their order and signs jump, and their tilt towards the camera is a guess.
        """
        sight = self.centre / lengths(self.centre)
        across = unit(np.cross([0.0, 1.0, 0.0], sight))
        # The elongation of an outline as a complex number, whose angle is twice that of its long axis.
        plane = across + 1j * np.cross(sight, across)
        ours = rotation @ np.cov(self.vertices.T) @ rotation.T
        agreement = (plane @ covariance @ plane) * np.conj(plane @ ours @ plane)
        damping = (self._config.least_elongation * (plane @ ours @ plane.conj()).real) ** 2
        turn: Floats = Rotation.from_rotvec(sight * np.angle(agreement + damping) / 2).as_matrix()
        return np.asarray(turn @ rotation)

    def _fuse(self, held: HeldObject, time: float) -> None:
        config, directions = self._config, sphere().directions
        rounded = (held.vertices - self.centre) @ self.rotation / self._extents
        distances, nearest = KDTree(unit(rounded)).query(directions, NEIGHBOURS)
        radii = np.average(lengths(rounded)[nearest], axis=1, weights=1 / (distances + LEAST_EXTENT))
        sight = self.centre @ self.rotation / lengths(self.centre)
        facing = np.abs(unit(directions / self._extents) @ sight)  # by the normals of an ellipsoid of its extents
        weights = config.unseen_weight / (config.unseen_weight + facing**4)  # A wrong thickness counts as facing².
        self._weights = self._weights * math.exp((self._fused_at - time) / config.shape_memory) + weights
        self._radii += weights / self._weights * (radii - self._radii)
        self._fused_at = time


def _moments(held: HeldObject) -> tuple[Floats, Floats, Floats]:
    """The centre (3,) of its surface, its principal axes (3, 3), and its deviations (3,) along them."""
    areas = lengths(area_vectors(held.vertices, held.faces)) + LEAST_EXTENT**2
    centre, axes, extents = principal_axes(held.vertices[held.faces].mean(1), areas)
    return centre, axes, np.maximum(extents, LEAST_EXTENT)
