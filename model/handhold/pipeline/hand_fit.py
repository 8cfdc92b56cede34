"""Fit the hand's rig to a predicted mesh."""

import numpy as np

from handhold.arrays import Floats
from handhold.bundle.hand_model import HandModel
from handhold.geometry.skeleton import BONE_JOINTS, PARENTS, skinned
from handhold.geometry.transforms import MIRROR, nearest_rotation
from handhold.geometry.vectors import lengths
from handhold.pipeline.config import HandConfig

_BONE_PARENTS = np.array([bone - 1 if bone % 3 != 1 and bone else 0 for bone in range(16)])


class HandFit:
    """Makes a predicted mesh a possible hand: rigid bones of the right lengths, joined where they belong.

    Where the network is unsure it averages poses, which shortens and thins fingers. This undoes that.
    """

    def __init__(self, hand: HandModel, bone_play: float = HandConfig.bone_play) -> None:
        self._bone_play = bone_play
        self._rest, self._weights = hand.vertices.astype(float), hand.weights.astype(float)
        # Cubed, so that a bone is placed by the vertices that follow it alone.
        self._shares = (self._weights**3 / (self._weights**3).sum(0)).T
        centres, regressor = self._shares @ self._rest, hand.regressor.astype(float)
        self._arms = self._shares[..., None] * (self._rest - centres[:, None])
        self._to_bones = regressor - regressor[list(PARENTS)]
        self._length = lengths(self._to_bones @ self._rest).sum()
        self._pivots = (regressor[list(BONE_JOINTS)] @ self._rest)[..., None]
        self._from_centres, self._spans = self._pivots - centres[..., None], self._pivots - self._pivots[_BONE_PARENTS]

    def __call__(self, vertices: Floats, left: bool) -> Floats:
        """The nearest possible hand (778, 3) to `vertices`."""
        return self._fit_right(vertices @ MIRROR) @ MIRROR if left else self._fit_right(vertices)

    def _fit_right(self, vertices: Floats) -> Floats:
        size = lengths(self._to_bones @ vertices).sum() / self._length
        linear = size * nearest_rotation(vertices.T @ self._arms)
        # Place each bone on its own vertices, then pull the chain together.
        starts = self._shares @ vertices + (linear @ self._from_centres)[..., 0]
        spans = (linear[_BONE_PARENTS] @ self._spans)[..., 0]
        play = self._bone_play * lengths(spans)
        for link in range(3):
            bones = slice(1 + link, 16, 3)
            slip = starts[bones] - starts[_BONE_PARENTS[bones]] - spans[bones]
            starts[bones] -= slip * (1 - play[bones] / np.maximum(play[bones], lengths(slip)))[:, None]
        maps = np.concatenate([linear, starts[..., None] - linear @ self._pivots], 2)
        return skinned(self._rest, self._weights, maps)
