"""The served right hand: 778 vertices in MANO's order, with handhold's own faces and joint regressor."""

from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from handhold.arrays import Floats, Ints


@dataclass(frozen=True)
class HandModel:
    vertices: Floats  # (778, 3) the flat hand in the wrist's frame, metres
    faces: Ints  # (1538, 3) wound outward, open at the wrist
    regressor: Floats  # (21, 778)
    weights: Floats  # (778, 16) skinning weights: the palm, then each finger's three bones from the base

    @staticmethod
    def load(path: Path) -> "HandModel":
        with np.load(path) as arrays:
            return HandModel(**arrays)

    def save(self, path: Path) -> None:
        np.savez_compressed(path, **asdict(self))

    @cached_property
    def joint_spread(self) -> Floats:
        """The matrix (778, 21) that takes moves of the joints to the smooth moves of the vertices that cause them."""
        regressor = self.regressor.astype(float)
        # Inverse-distance weights, so that a vertex follows its nearest joints. The millimetre keeps them finite.
        nearness = np.linalg.norm(self.vertices[:, None] - regressor @ self.vertices + 1e-3, axis=2) ** -4
        shares = nearness / nearness.sum(1, keepdims=True)
        return np.asarray(shares @ np.linalg.inv(regressor @ shares))

    @property
    def parts(self) -> Ints:
        """Each vertex's part (778,): 0 for the palm, which includes the ball of the thumb, then 1 (thumb) to 5."""
        bone = self.weights.argmax(1)
        return np.where(bone == 1, 0, (bone + 2) // 3)
