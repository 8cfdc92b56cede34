"""The compact model's estimate: locate, look at the hand and the object, refine them together, and tidy up."""

from enum import IntEnum
from functools import cache

import numpy as np

from handhold.arrays import Floats
from handhold.backends.protocol import Arrays
from handhold.hand_model import HandModel
from handhold.pipeline.batching import Steps
from handhold.pipeline.estimates import Estimate, HandEstimate, Hints, ObjectEstimate
from handhold.pipeline.hand_fit import HandFit
from handhold.pipeline.locate import locate
from handhold.pipeline.looks import Look, look_at_hand, look_at_object
from handhold.pipeline.settle import Settler
from handhold.pipeline.views import Picture
from handhold.results import Side
from handhold.surface import Surface
from handhold.templates import Template

_HAND_FIELDS = ("vertices", "depth_error", "reach", "reach_error", "features", "summary")
_OBJECT_FIELDS = ("number", "rotation", "translation", "depth_error", "features", "summary")
NEAR = 0.02  # metres; a joint's confidence is its chance of being this near
NEAR_DEPTH = 0.1  # an object's confidence includes the chance that its depth is within this share


class Finish(IntEnum):
    """How far an estimate is taken. The earlier stops exist to measure what each step adds."""

    ROUGH = 0
    REFINED = 1
    SETTLED = 2


def _chance_within(limit: float, log_error: Floats) -> Floats:
    """That an error is below `limit`, given the log of its expected size."""
    return np.asarray(1 - np.exp(-limit / np.exp(log_error.astype(float))))


def _pair(hand: Look, held: Look) -> Arrays:
    inputs = {f"hand_{name}": hand.outputs[name] for name in _HAND_FIELDS}
    inputs |= {f"object_{name}": held.outputs[name] for name in _OBJECT_FIELDS}
    inputs |= {"hand_tan": np.array(hand.view.tan), "object_tan": np.array(held.view.tan)}
    return inputs | {"object_to_hand": hand.view.rotation @ held.view.rotation.T}


class CompactEstimator:
    def __init__(self, hand: HandModel, templates: list[Template], finish: Finish = Finish.SETTLED) -> None:
        self._regressor, self._templates, self._finish = hand.regressor, templates, finish
        self._fit, self._settle = HandFit(hand), Settler(hand)
        self._surface = cache(Surface)

    def estimate(self, picture: Picture, hints: Hints) -> Steps[Estimate]:
        sighting = yield from locate(picture, hints)
        hand = yield from look_at_hand(self._regressor, picture, sighting, hints)
        held = yield from look_at_object(self._templates, picture, sighting, hints)
        found = (hand.outputs if hand else {}) | (held.outputs if held else {})
        if hand and held:
            found |= yield "grasp", _pair(hand, held)
            if self._finish is Finish.ROUGH:
                found |= {"vertices": found["joined_vertices"], "translation": found["joined_translation"]}
                found["rotation"] = held.outputs["rotation"]
        pose = None
        if held:
            back = held.view.rotation.T
            confidence = held.confidence * float(_chance_within(NEAR_DEPTH, held.outputs["depth_error"]))
            pose = ObjectEstimate(
                int(found["number"]), confidence, back @ found["rotation"], back @ found["translation"]
            )
        return self._with_hand(hand, found, pose, hints) if hand else Estimate(None, pose)

    def _with_hand(self, hand: Look, found: Arrays, pose: ObjectEstimate | None, hints: Hints) -> Estimate:
        def factor(points: Floats) -> float:
            return float(hints.wrist_depth / (self._regressor[0] @ points)[2]) if hints.wrist_depth else 1.0

        settling, vertices = self._finish is Finish.SETTLED, found["vertices"].astype(float)
        vertices = (self._fit(vertices) if settling else vertices) @ hand.view.rotation
        if pose:
            rotation, translation = pose.rotation, factor(vertices) * pose.translation
            if settling:
                own = (factor(vertices) * vertices - translation) @ rotation
                sight = translation @ rotation / np.linalg.norm(translation)
                own, shift = self._settle(
                    own, self._surface(self._templates[pose.number]), sight, float(found["touching"])
                )
                vertices, translation = own @ rotation.T + translation, translation + rotation @ shift
            pose = ObjectEstimate(pose.number, pose.confidence, rotation, translation)
        vertices = factor(vertices) * vertices
        near = _chance_within(NEAR, found["joint_error"])
        confidence = hand.confidence * float(_chance_within(2 * NEAR, found["joint_error"]).mean())
        side: Side = "left" if hand.left else "right"
        return Estimate(HandEstimate(side, confidence, vertices, self._regressor @ vertices, near), pose)
