"""Run the hand's stage on its own crop, again where the side is in doubt or the crop was a poor one."""

from dataclasses import dataclass

import numpy as np
from scipy.special import expit

from handhold.arrays import Floats
from handhold.backends.protocol import Arrays
from handhold.modeling.compact.config import HAND_MARGIN, HAND_SIZE, WRONG_SIDE_SHARE
from handhold.pipeline.batching import Steps, ask
from handhold.pipeline.crops import Circle, Picture, View
from handhold.pipeline.detection import Sighting
from handhold.pipeline.estimates import Hints

_SIDE_BIAS = np.log((1 - WRONG_SIDE_SHARE) / WRONG_SIDE_SHARE)
RECROP = 0.22  # a crop this far from its result (`Circle.distance`) is taken again
SURE = 4  # below this logit, the other side is tried too


@dataclass(frozen=True)
class HandLook:
    view: View
    outputs: Arrays
    confidence: float
    left: bool
    joints: Floats  # (21, 3) in the picture's camera
    circle: Circle  # around them


def _evidence(look: HandLook) -> float:
    """That the crop was mirrored the right way. A hand of the wrong side also leaves its joints less certain."""
    return float(look.outputs["right"] / 2 - 5 * look.outputs["joint_error"].mean())


def look_at_hand(regressor: Floats, picture: Picture, sighting: Sighting, hints: Hints) -> Steps[HandLook | None]:
    def look(circle: Circle, direction: Floats, left: bool) -> Steps[HandLook]:
        view = picture.look_at(circle, HAND_MARGIN, direction + 1e-9, left)
        outputs = yield from ask("hand", {"image": picture.crop(view, HAND_SIZE), "tan": np.array(view.tan)})
        joints = regressor @ outputs["vertices"] @ view.rotation
        found = Circle.around(picture.project(joints))
        found = Circle(found.centre, max(found.radius, 0.055 * picture.matrix[0, 0] / joints[:, 2].mean()))
        confidence = float(expit((sighting.hand_score + outputs["present"]) / 2))
        return HandLook(view, outputs, confidence, left, joints, found)

    if hints.side is None and sighting.hand_score < -5:
        return None
    circle, direction = sighting.hand, sighting.hand_direction
    best = yield from look(circle, direction, hints.side == "left" if hints.side else sighting.right_score < 0)
    head_start = abs(sighting.right_score) / 2
    if hints.side is None and best.outputs["right"] - _SIDE_BIAS + head_start < SURE:
        other = yield from look(circle, direction, not best.left)
        if _evidence(other) - _evidence(best) > head_start:
            best = other
    places = picture.project(best.joints)
    pointing = places[5::4].mean(0) - places[0]
    length = np.linalg.norm(pointing)
    askew = length > 0.5 * best.circle.radius and best.view.rotation[1, :2] @ pointing < 0.8 * length
    if askew or best.circle.distance(circle) > RECROP:
        best = yield from look(best.circle, pointing, best.left)
    return best if hints.side or best.confidence >= 0.5 else None
