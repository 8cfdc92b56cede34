"""Make a predicted mesh a possible hand: rigid bones of the right lengths, joined where they belong."""

import numpy as np

from handhold.arrays import Floats
from handhold.bundle.hand_model import HandModel
from handhold.geometry.mirrors import MIRROR
from handhold.geometry.skeleton import BONE_JOINTS, PARENTS
from handhold.geometry.skinning import skinned
from handhold.geometry.vectors import lengths

_PARENTS = np.array([bone - 1 if bone % 3 != 1 and bone else 0 for bone in range(16)])  # of the bones


def _rotations(covariances: Floats) -> Floats:
    """The rotations (K, 3, 3) that best take centred points a to b, given the sums of b aᵀ."""
    u, _, vt = np.linalg.svd(covariances)
    u[..., 2] *= np.linalg.det(u @ vt)[:, None]
    rotations: Floats = u @ vt
    return rotations


class HandFit:
    """Where the network is unsure it averages poses, which shortens and thins fingers. This undoes that."""

    PLAY = 0.08  # by how much a bone's length may differ from its share of the hand

    def __init__(self, hand: HandModel) -> None:
        self._rest, self._weights = hand.vertices.astype(float), hand.weights.astype(float)
        self._shares = (self._weights**3 / (self._weights**3).sum(0)).T
        centres, regressor = self._shares @ self._rest, hand.regressor.astype(float)
        self._arms = self._shares[..., None] * (self._rest - centres[:, None])
        self._to_bones = regressor - regressor[list(PARENTS)]
        self._length = lengths(self._to_bones @ self._rest).sum()
        self._pivots = (regressor[list(BONE_JOINTS)] @ self._rest)[..., None]
        self._from_centres, self._spans = self._pivots - centres[..., None], self._pivots - self._pivots[_PARENTS]

    def __call__(self, vertices: Floats, left: bool) -> Floats:
        """The nearest possible hand (778, 3) to `vertices`."""
        return self._right(vertices @ MIRROR) @ MIRROR if left else self._right(vertices)

    def _right(self, vertices: Floats) -> Floats:
        size = lengths(self._to_bones @ vertices).sum() / self._length
        linear = size * _rotations(vertices.T @ self._arms)
        # Place each bone on its own vertices, then pull the chain together.
        starts = self._shares @ vertices + (linear @ self._from_centres)[..., 0]
        spans = (linear[_PARENTS] @ self._spans)[..., 0]
        play = self.PLAY * lengths(spans)
        for link in range(3):
            bones = slice(1 + link, 16, 3)
            slip = starts[bones] - starts[_PARENTS[bones]] - spans[bones]
            starts[bones] -= slip * (1 - play[bones] / np.maximum(play[bones], lengths(slip)))[:, None]
        maps = np.concatenate([linear, starts[..., None] - linear @ self._pivots], 2)
        return skinned(self._rest, self._weights, maps)
