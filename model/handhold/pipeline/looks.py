"""Run the hand's and the object's stage on their own crops, again where the first crop was a poor one."""

from dataclasses import dataclass

import numpy as np
from scipy.special import expit, log_softmax, softmax

from handhold.arrays import Floats
from handhold.backends.protocol import Arrays
from handhold.network.config import HAND_MARGIN, HAND_SIZE, OBJECT_MARGIN, OBJECT_SIZE, WRONG_SIDE_SHARE
from handhold.pipeline.batching import Steps
from handhold.pipeline.estimates import Hints
from handhold.pipeline.locate import Sighting
from handhold.pipeline.views import Circle, Picture, View
from handhold.templates import Template

_SIDE_BIAS = np.log((1 - WRONG_SIDE_SHARE) / WRONG_SIDE_SHARE)
HAND_RECROP, OBJECT_RECROP = 0.22, 0.13  # a crop this far from its result (`Circle.distance`) is taken again
SURE = 4  # below this logit, the other side is tried too


@dataclass(frozen=True)
class Look:
    """A stage's outputs for one crop."""

    view: View
    outputs: Arrays
    confidence: float
    left: bool = False


def _evidence(look: Look) -> float:
    """That the crop was mirrored the right way. A hand of the wrong side also leaves its joints less certain."""
    return float(look.outputs["right"] / 2 - 5 * look.outputs["joint_error"].mean())


def look_at_hand(regressor: Floats, picture: Picture, sighting: Sighting, hints: Hints) -> Steps[Look | None]:
    def look(circle: Circle, direction: Floats, left: bool) -> Steps[Look]:
        view = picture.look_at(circle, HAND_MARGIN, direction + 1e-9, left)
        outputs = yield "hand", {"image": picture.crop(view, HAND_SIZE), "tan": np.array(view.tan)}
        return Look(view, outputs, float(expit((sighting.hand_score + outputs["present"]) / 2)), left)

    if hints.side is None and sighting.hand_score < -5:
        return None
    circle, direction = sighting.hand, sighting.hand_direction
    best = yield from look(circle, direction, hints.side == "left" if hints.side else sighting.right_score < 0)
    head_start = abs(sighting.right_score) / 2
    if hints.side is None and best.outputs["right"] - _SIDE_BIAS + head_start < SURE:
        other = yield from look(circle, direction, not best.left)
        if _evidence(other) - _evidence(best) > head_start:
            best = other
    joints = regressor @ best.outputs["vertices"] @ best.view.rotation
    places = picture.project(joints)
    found = Circle.around(places)
    found = Circle(found.centre, max(found.radius, 0.055 * picture.matrix[0, 0] / joints[:, 2].mean()))
    pointing = places[5::4].mean(0) - places[0]
    askew = np.linalg.norm(pointing) > 0.5 * found.radius and best.view.rotation[
        1, :2
    ] @ pointing < 0.8 * np.linalg.norm(pointing)
    if askew or found.distance(circle) > HAND_RECROP:
        best = yield from look(found, pointing, best.left)
    return best if hints.side or best.confidence >= 0.5 else None


def look_at_object(templates: list[Template], picture: Picture, sighting: Sighting, hints: Hints) -> Steps[Look | None]:
    told = hints.object_number is not None
    if hints.no_object or (not told and sighting.names[-1] > np.log(0.95)):
        return None
    prior = 1e4 * np.eye(len(templates))[hints.object_number] if told else sighting.names[:-1]
    circle = sighting.object
    for _ in range(2):
        view = picture.look_at(circle, OBJECT_MARGIN)
        outputs = yield (
            "object",
            {"image": picture.crop(view, OBJECT_SIZE), "tan": np.array(view.tan), "prior": prior},
        )
        points = templates[outputs["number"]].vertices @ outputs["rotation"].T + outputs["translation"]
        circle, cropped = Circle.around(picture.project(points @ view.rotation)), circle
        if circle.distance(cropped) < OBJECT_RECROP:
            break
    names = softmax(log_softmax(outputs["names"]) + sighting.names)
    return Look(view, outputs, float(names[outputs["number"]])) if told or names[outputs["number"]] >= 0.5 else None
