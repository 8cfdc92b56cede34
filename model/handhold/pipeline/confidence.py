"""Turn the stages' expected errors into chances."""

import numpy as np

from handhold.arrays import Floats
from handhold.pipeline.hand import HandLook
from handhold.pipeline.object import ObjectLook

NEAR = 0.02  # metres


def chance_within(limit: float, expected: Floats) -> Floats:
    """That an error is below `limit`, given its expected size."""
    return np.asarray(1 - np.exp(-limit / expected.astype(float)))


def of_joints(hand: HandLook) -> Floats:
    """That each joint is within `NEAR` of its true place, from the wrist."""
    return chance_within(NEAR, np.exp(hand.outputs["joint_error"]))


def of_hand(hand: HandLook) -> float:
    """That there is a hand, and a joint of it within twice `NEAR`."""
    return hand.confidence * float(chance_within(2 * NEAR, np.exp(hand.outputs["joint_error"])).mean())


def of_object(held: ObjectLook, refined_translation: Floats) -> float:
    """That the name is right and the position within twice `NEAR`.

    Beside the stage's own doubt about the depth, it counts how far the hand's evidence moved the object.
    """
    rough = held.outputs["translation"]
    error = np.hypot(np.exp(held.outputs["depth_error"]) * rough[2], np.linalg.norm(refined_translation - rough))
    return held.confidence * float(chance_within(2 * NEAR, np.asarray(error)))
