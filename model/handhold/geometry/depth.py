"""Depth fusion of a hand and the object that it handles. The grasp stage and the pipeline share this one formula."""

from types import ModuleType
from typing import Any, NamedTuple


class FusedDepths(NamedTuple):
    hand_factor: Any  # multiplies the hand's depth
    object_factor: Any
    gap: Any  # by how much (log) the object was farther than the hand and its reach suggest
    variance: Any  # of the gap


def fuse_depths(
    arrays: ModuleType, range_ratio: Any, reach: Any, tan: Any, hand_error: Any, object_error: Any, reach_error: Any
) -> FusedDepths:
    """Split the disagreement of three estimates of two depths, in proportion to their variances.

    They are the hand's size, the object's size, and `reach`: how far behind the hand the object looks, in half widths
    of the hand's crop, whose half field of view has the tangent `tan`. `range_ratio` is the object's distance from the
    camera over the hand's. The errors are logs of standard deviations. `arrays` is `numpy` or `torch`, to suit them.
    """
    gap = arrays.log(range_ratio) - reach * tan
    hand, held = arrays.exp(2 * hand_error), arrays.exp(2 * object_error)
    variance = hand + held + arrays.square(arrays.exp(reach_error) * tan)
    return FusedDepths(arrays.exp(gap * hand / variance), arrays.exp(-gap * held / variance), gap, variance)
