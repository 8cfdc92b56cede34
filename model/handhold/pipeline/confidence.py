"""Turn the stages' expected errors into chances."""

import numpy as np

from handhold.arrays import Floats

NEAR = 0.02  # metres from its true place, measured from the wrist, within which a joint counts as right


def chance_near(expected: Floats) -> Floats:
    """That errors are below `NEAR`, given their expected sizes."""
    return np.asarray(1 - np.exp(-NEAR / expected.astype(float)))
