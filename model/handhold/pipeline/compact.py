"""The compact model's estimate: locate, crop the hand and the object, and refine them together."""

from dataclasses import dataclass

import numpy as np
from scipy.special import expit, log_softmax, softmax

from handhold.arrays import Floats
from handhold.backends.protocol import Arrays
from handhold.hand_model import HandModel
from handhold.network.config import HAND_MARGIN, HAND_SIZE, OBJECT_MARGIN, OBJECT_SIZE, WRONG_SIDE_SHARE
from handhold.pipeline.batching import Steps
from handhold.pipeline.estimates import Estimate, HandEstimate, Hints, ObjectEstimate
from handhold.pipeline.hand_fit import HandFit
from handhold.pipeline.locate import Sighting, locate
from handhold.pipeline.views import Circle, Picture, View
from handhold.templates import Template

_SIDE_BIAS = np.log((1 - WRONG_SIDE_SHARE) / WRONG_SIDE_SHARE)
_HAND_FIELDS = ("vertices", "depth_error", "reach", "reach_error", "features", "summary")
_OBJECT_FIELDS = ("number", "rotation", "translation", "depth_error", "features", "summary")
RECROP = 0.22  # a crop this far from its own result (see `Circle.distance`) is taken again
NEAR = 0.02  # metres; a joint's confidence is its chance of being this near
FIT = True
REFINE = True


@dataclass(frozen=True)
class _Look:
    """A stage's outputs for one crop."""

    view: View
    outputs: Arrays
    confidence: float
    left: bool = False


class CompactEstimator:
    def __init__(self, hand: HandModel, templates: list[Template]) -> None:
        self._regressor, self._templates, self._fit = hand.regressor, templates, HandFit(hand)

    def _look_at_hand(self, picture: Picture, sighting: Sighting, hints: Hints) -> Steps[_Look | None]:
        def look(circle: Circle, direction: Floats, left: bool) -> Steps[_Look]:
            view = picture.look_at(circle, HAND_MARGIN, direction + 1e-9, left)
            outputs = yield "hand", {"image": picture.crop(view, HAND_SIZE), "tan": np.array(view.tan)}
            return _Look(view, outputs, float(expit((sighting.hand_score + outputs["present"]) / 2)), left)

        if hints.side is None and sighting.hand_score < -5:
            return None
        circle, direction = sighting.hand, sighting.hand_direction
        best = yield from look(circle, direction, hints.side == "left" if hints.side else sighting.right_score < 0)
        head_start = abs(sighting.right_score) / 2
        if hints.side is None and best.outputs["right"] - _SIDE_BIAS + head_start < 2:
            other = yield from look(circle, direction, not best.left)
            if (other.outputs["right"] - best.outputs["right"]) / 2 > head_start:
                best = other
        joints = self._regressor @ best.outputs["vertices"] @ best.view.rotation
        places = picture.project(joints)
        found = Circle.around(places)
        found = Circle(found.centre, max(found.radius, 0.055 * picture.matrix[0, 0] / joints[:, 2].mean()))
        pointing = places[5::4].mean(0) - places[0]
        askew = np.linalg.norm(pointing) > 0.5 * found.radius and best.view.rotation[
            1, :2
        ] @ pointing < 0.8 * np.linalg.norm(pointing)
        if askew or found.distance(circle) > RECROP:
            best = yield from look(found, pointing, best.left)
        return best if hints.side or best.confidence >= 0.5 else None

    def _look_at_object(self, picture: Picture, sighting: Sighting, hints: Hints) -> Steps[_Look | None]:
        told = hints.object_number is not None
        if hints.no_object or (not told and sighting.names[-1] > np.log(0.95)):
            return None
        prior = 1e4 * np.eye(len(self._templates))[hints.object_number] if told else sighting.names[:-1]
        circle = sighting.object
        for _ in range(2):
            view = picture.look_at(circle, OBJECT_MARGIN)
            outputs = yield (
                "object",
                {"image": picture.crop(view, OBJECT_SIZE), "tan": np.array(view.tan), "prior": prior},
            )
            points = self._templates[outputs["number"]].vertices @ outputs["rotation"].T + outputs["translation"]
            circle, cropped = Circle.around(picture.project(points @ view.rotation)), circle
            if circle.distance(cropped) < RECROP:
                break
        names = softmax(log_softmax(outputs["names"]) + sighting.names)
        return (
            _Look(view, outputs, float(names[outputs["number"]])) if told or names[outputs["number"]] >= 0.5 else None
        )

    def estimate(self, picture: Picture, hints: Hints) -> Steps[Estimate]:
        sighting = yield from locate(picture, hints)
        hand = yield from self._look_at_hand(picture, sighting, hints)
        held = yield from self._look_at_object(picture, sighting, hints)
        found = (hand.outputs if hand else {}) | (held.outputs if held else {})
        if hand and hints.wrist_depth:
            found["vertices"] = found["vertices"] * self._wrist_factor(found["vertices"], hand.view, hints.wrist_depth)
        if hand and held:
            inputs = {f"hand_{name}": hand.outputs[name] for name in _HAND_FIELDS} | {
                "hand_vertices": found["vertices"]
            }
            inputs |= {f"object_{name}": held.outputs[name] for name in _OBJECT_FIELDS}
            inputs |= {"hand_tan": np.array(hand.view.tan), "object_tan": np.array(held.view.tan)}
            refined = yield "grasp", inputs | {"object_to_hand": hand.view.rotation @ held.view.rotation.T}
            found |= (
                refined
                if REFINE
                else {"vertices": refined["joined_vertices"], "translation": refined["joined_translation"]}
            )
        hand_estimate = object_estimate = None
        factor = 1.0
        if hand:
            vertices = self._fit(found["vertices"].astype(float)) if FIT else found["vertices"]
            if hints.wrist_depth:
                factor = self._wrist_factor(vertices, hand.view, hints.wrist_depth)
            vertices = factor * vertices @ hand.view.rotation
            near = 1 - np.exp(-NEAR / np.exp(found["joint_error"].astype(float)))
            hand_estimate = HandEstimate(
                "left" if hand.left else "right", hand.confidence, vertices, self._regressor @ vertices, near
            )
        if held:
            back = held.view.rotation.T
            object_estimate = ObjectEstimate(
                int(found["number"]), held.confidence, back @ found["rotation"], factor * back @ found["translation"]
            )
        return Estimate(hand_estimate, object_estimate)

    def _wrist_factor(self, vertices: Floats, view: View, wrist_depth: float) -> float:
        return float(wrist_depth / (self._regressor[0] @ vertices @ view.rotation)[2])
