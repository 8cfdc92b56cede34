"""The symmetries of the paper's corner loss and MSSD table, which are Keypoint Transformer's (Hampali et al. 2022)."""

import numpy as np

from handhold.arrays import Floats

_HALF_TURN_ABOUT_Z = {
    "003_cracker_box",
    "004_sugar_box",
    "006_mustard_bottle",
    "010_potted_meat_can",
    "021_bleach_cleanser",
}


def published_turns(name: str) -> Floats:
    """Two rotations (2, 3, 3) of the model frame: the identity, then a half turn about z or the identity again."""
    return np.stack([np.eye(3), np.diag([-1.0, -1.0, 1.0]) if name in _HALF_TURN_ABOUT_Z else np.eye(3)])
