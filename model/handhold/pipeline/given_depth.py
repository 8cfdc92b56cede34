"""Use a known depth of the wrist. The miss is partly in the depth of the whole grasp, and partly in the hand's tilt."""

from handhold.arrays import Floats

TILT = 0.55  # the share of a joint's expected error that lies along the line of sight


def tilted(vertices: Floats, regressor: Floats, depth: float, depth_error: float, joint_error: float) -> Floats:
    """Turn a hand (778, 3) about its fingers, along the lines of sight, by the tilt's share of the miss.

    Errors are expected sizes in metres. A miss that neither explains, as with a guessed focal length, is no tilt.
    """
    joints, tilt_error = regressor @ vertices, TILT * joint_error
    miss, variance = depth - joints[0, 2], depth_error**2 + tilt_error**2
    share = tilt_error**2 / variance / (1 + (miss**2 / variance / 9) ** 2)
    fingers = joints[3::4].mean(0)
    arm = joints[0] - fingers
    levers = (vertices - fingers) @ arm / (arm @ arm)
    turned: Floats = vertices * (1 + share * miss * levers / vertices[:, 2])[:, None]
    return turned


def shift_to(vertices: Floats, regressor: Floats, depth: float) -> Floats:
    """The shift (3,) along the line of sight that puts the wrist at `depth`."""
    centre = vertices.mean(0)
    shift: Floats = centre / centre[2] * (depth - regressor[0] @ vertices[:, 2])
    return shift
