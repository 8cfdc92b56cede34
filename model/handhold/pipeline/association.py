"""Association and depth fusion."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.special import expit

from handhold.arrays import Floats
from handhold.backends import Arrays
from handhold.pipeline.config import Evidence
from handhold.pipeline.hand import RoughHand
from handhold.pipeline.object import RoughObject

_HAND_FIELDS = ("vertices", "depth_error", "reach", "reach_error", "features", "summary")
_OBJECT_FIELDS = ("number", "rotation", "translation", "depth_error", "features", "summary")
SURPRISING = 3.3  # expected errors of disagreement at which the object is as likely a bystander as the handled thing
STRANGE = 4.5  # and at which an object that is too far is surely one


@dataclass(frozen=True)
class Pairing:
    hand: RoughHand
    held: RoughObject

    @property
    def _gap(self) -> float:
        """By how much (log) the object is farther than the hand and its reach suggest."""
        ranges = np.linalg.norm(self.held.outputs["translation"]) / np.linalg.norm(self.hand.joints.mean(0))
        return float(np.log(ranges) - self.hand.outputs["reach"] * self.hand.view.tan)

    @property
    def surprise(self) -> float:
        """The gap, in units of its expected size."""
        hand, held = self.hand.outputs, self.held.outputs
        errors = np.exp([hand["depth_error"], held["depth_error"], hand["reach_error"]]) * [1, 1, self.hand.view.tan]
        return self._gap / float(np.linalg.norm(errors))

    @property
    def evidence(self) -> Evidence:
        """That the object's name is right: another thing's size would put it at another depth."""
        return {"beside_hand": 1.0, "depth_surprise": min(abs(self.surprise), STRANGE)}

    def hand_sized_by(self, wrist_depth: float) -> RoughHand:
        """The hand, resized to lie at that depth if this explains the surprise: it is then a child's, or a giant's."""
        factor, hand = wrist_depth / self.hand.joints[0, 2], self.hand
        outputs = hand.outputs | {"vertices": factor * hand.outputs["vertices"]}
        resized = replace(hand, outputs=outputs, joints=factor * hand.joints)
        return resized if abs(Pairing(resized, self.held).surprise) < SURPRISING < abs(self.surprise) else hand

    def inputs(self) -> Arrays:
        """Of the grasp stage. The reach gives way as far as the object may be a bystander, which is not pulled in."""
        hand, held = self.hand, self.held
        inputs = {f"hand_{name}": hand.outputs[name] for name in _HAND_FIELDS}
        inputs |= {f"object_{name}": held.outputs[name] for name in _OBJECT_FIELDS}
        bystander = expit(2 * (abs(self.surprise) - SURPRISING))
        return inputs | {
            "hand_reach": np.array(hand.outputs["reach"] + bystander * self._gap / hand.view.tan),
            "hand_tan": np.array(hand.view.tan),
            "object_tan": np.array(held.view.tan),
            "object_to_hand": hand.view.rotation @ held.view.rotation.T,
        }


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


def shift_to_depth(vertices: Floats, regressor: Floats, depth: float) -> Floats:
    """The shift (3,) along the line of sight that puts the wrist at `depth`."""
    centre = vertices.mean(0)
    shift: Floats = centre / centre[2] * (depth - regressor[0] @ vertices[:, 2])
    return shift
