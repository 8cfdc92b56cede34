"""Make a predicted mesh a possible hand: rigid bones of the right lengths, joined where they belong."""

import numpy as np

from handhold.arrays import Floats
from handhold.hand_model import HandModel
from handhold.mirrors import MIRROR
from handhold.pipeline.skinning import skinned
from handhold.skeleton import BONE_JOINTS, PARENTS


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
        self._regressor = hand.regressor.astype(float)
        self._shares = (self._weights**3 / (self._weights**3).sum(0)).T
        self._centres = self._shares @ self._rest
        self._arms = self._shares[..., None] * (self._rest - self._centres[:, None])
        joints = self._regressor @ self._rest
        self._pivots = joints[list(BONE_JOINTS)]
        self._bones = joints - joints[list(PARENTS)]

    def __call__(self, vertices: Floats, left: bool) -> Floats:
        """The nearest possible hand (778, 3) to `vertices`."""
        return self._right(vertices @ MIRROR) @ MIRROR if left else self._right(vertices)

    def _right(self, vertices: Floats) -> Floats:
        joints = self._regressor @ vertices
        lengths, rest_lengths = (
            np.linalg.norm(joints - joints[list(PARENTS)], axis=1)[1:],
            np.linalg.norm(self._bones, axis=1)[1:],
        )
        size = lengths.sum() / rest_lengths.sum()
        rotations = _rotations(vertices.T @ self._arms)
        targets = self._shares @ vertices
        # Place each bone on its own vertices, then pull the chain together.
        starts = targets + size * np.einsum("kij,kj->ki", rotations, self._pivots - self._centres)
        for link in range(3):
            bones = np.arange(1 + link, 16, 3)
            parents = bones - 1 if link else np.zeros(5, int)
            span = size * np.einsum("kij,kj->ki", rotations[parents], self._pivots[bones] - self._pivots[parents])
            slip = starts[bones] - starts[parents] - span
            allowed = self.PLAY * np.linalg.norm(span, axis=1, keepdims=True)
            starts[bones] -= slip * (1 - allowed / np.maximum(allowed, np.linalg.norm(slip, axis=1, keepdims=True)))
        linear = size * rotations
        shifts = starts - np.einsum("kij,kj->ki", linear, self._pivots)
        return skinned(self._rest, self._weights, np.concatenate([linear, shifts[..., None]], 2))
