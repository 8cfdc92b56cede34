"""Which turns of a YCB object the benchmarks forgive. These are fixed, whatever symmetries a bundle lists."""

import numpy as np
from scipy.spatial.transform import Rotation

from handhold.arrays import Floats

_HALF_TURN_ABOUT_Z = {
    "003_cracker_box",
    "004_sugar_box",
    "006_mustard_bottle",
    "010_potted_meat_can",
    "021_bleach_cleanser",
}
_ROUND_ABOUT_Z = {"002_master_chef_can", "005_tomato_soup_can", "007_tuna_fish_can", "024_bowl"}
ROUND_STEP = 5  # degrees between the turns that are tried, which moves a can's rim by at most 2 mm


def published_turns(name: str) -> Floats:
    """Two rotations (2, 3, 3) of the model frame: the identity, then a half turn about z or the identity again.

    The paper's corner loss and MSSD table take them from Keypoint Transformer (Hampali et al. 2022).
    """
    return np.stack([np.eye(3), np.diag([-1.0, -1.0, 1.0]) if name in _HALF_TURN_ABOUT_Z else np.eye(3)])


def round_turns(name: str) -> Floats:
    """Rotations (K, 3, 3) about z: all the way round for the cans and the bowl, and otherwise only the identity."""
    degrees = np.arange(0, 360, ROUND_STEP) if name in _ROUND_ABOUT_Z else np.zeros(1)
    return np.asarray(Rotation.from_euler("z", degrees[:, None], degrees=True).as_matrix())
