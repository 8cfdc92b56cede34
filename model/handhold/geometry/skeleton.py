"""The 21 joints (wrist, then thumb, index, middle, ring and little finger, each from base to tip), and skinning."""

import numpy as np

from handhold.arrays import Floats
from handhold.geometry.vectors import cross_matrices, lengths
from handhold.results import Side

PARENTS = (0, 0, 1, 2, 3, 0, 5, 6, 7, 0, 9, 10, 11, 0, 13, 14, 15, 0, 17, 18, 19)
# Our joints' places in MANO's order, which has its 16 joints first and then the tips from thumb to little finger.
FROM_MANO_ORDER = [0, 13, 14, 15, 16, 1, 2, 3, 17, 4, 5, 6, 18, 10, 11, 12, 19, 7, 8, 9, 20]
BONE_JOINTS = (0, *(joint for joint in range(1, 21) if joint % 4))  # where the palm and each finger bone start
# MANO's bones are the palm, then the index, middle, little and ring fingers and the thumb, each from its base.
MANO_BONES = [0, 4, 5, 6, 7, 8, 9, 13, 14, 15, 10, 11, 12, 1, 2, 3]  # their places in `BONE_JOINTS`
_MANO_FINGERS = ("index", "middle", "little", "ring", "thumb")
BONE_NAMES = ("wrist", *(f"{finger}{link}" for finger in _MANO_FINGERS for link in (1, 2, 3)))  # in MANO's order
BONE_PARENTS = (0, 0, 1, 2, 0, 4, 5, 0, 7, 8, 0, 10, 11, 0, 13, 14)  # in either order
# Whether the bone of a row moves with that of a column: it is the same one, or lies beyond it on the way to a tip.
MOVES_WITH = np.linalg.inv(np.eye(16) - np.tril(np.eye(16)[list(BONE_PARENTS)], -1)).round()
_LINKS = tuple((slice(link, 16, 3), slice(link - 1, 15, 3) if link > 1 else 0) for link in (1, 2, 3))  # and parents
TIP_JOINTS = (4, 8, 12, 16, 20)
TIP_VERTICES = (744, 333, 444, 555, 672)
WRIST, INDEX_KNUCKLE, MIDDLE_KNUCKLE, LITTLE_KNUCKLE = 0, 5, 9, 17


def wrist_rotation(joints: Floats, side: Side) -> Floats:
    """Columns x, y, z for joints (21, 3): y to the middle knuckle, z out of the back of the hand, x = y × z."""
    y = joints[MIDDLE_KNUCKLE] - joints[WRIST]
    across = joints[LITTLE_KNUCKLE] - joints[INDEX_KNUCKLE]
    turn = cross_matrices(y)
    z = across @ turn if side == "right" else turn @ across
    axes = np.array([turn @ z, y, z])
    rotation: Floats = axes.T / lengths(axes)
    return rotation


def chained(own: Floats) -> Floats:
    """Each bone's whole transform (16, N, N), from its `own`, which comes before its parent's."""
    whole = own.copy()
    for bones, parents in _LINKS:
        whole[bones] = whole[parents] @ own[bones]
    return whole


def skinned(points: Floats, weights: Floats, maps: Floats) -> Floats:
    """Points (V, 3) under the sum of affine maps (K, 3, 4), in the `weights` (V, K) of each.

    This is linear blend skinning in few NumPy calls: at these sizes a call costs more than its arithmetic.
    """
    blended = (maps.reshape(len(maps), 12).T @ weights.T).reshape(3, 4, -1)
    x, y, z = points.T
    moved: Floats = (blended[:, 0] * x + blended[:, 1] * y + blended[:, 2] * z + blended[:, 3]).T
    return moved
