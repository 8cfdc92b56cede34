"""The compact model's estimate: locate, look at the hand and the object, refine them together, and tidy up."""

from dataclasses import replace
from enum import IntEnum

import numpy as np

from handhold.backends.protocol import Arrays
from handhold.bundle.hand_model import HandModel
from handhold.bundle.manifest import added_graph
from handhold.bundle.templates import Template
from handhold.pipeline import confidence
from handhold.pipeline.association import STRANGE, SURPRISING, Pairing
from handhold.pipeline.batching import Steps, ask, together
from handhold.pipeline.collision import Settler
from handhold.pipeline.crops import Picture
from handhold.pipeline.detection import locate, locate_again
from handhold.pipeline.estimates import Estimate, HandEstimate, Hints, ObjectEstimate
from handhold.pipeline.given_depth import shift_to, tilted
from handhold.pipeline.hand import HandLook, look_at_hand
from handhold.pipeline.hand_fit import HandFit
from handhold.pipeline.object import ObjectLook, ObjectLooker
from handhold.results import Side


class Finish(IntEnum):
    """How far an estimate is taken. The earlier stops exist to measure what each step adds."""

    ROUGH = 0
    REFINED = 1
    SETTLED = 2


class CompactEstimator:
    """The last `added` of `templates` have stages of their own."""

    def __init__(
        self, hand: HandModel, templates: list[Template], added: int = 0, finish: Finish = Finish.SETTLED
    ) -> None:
        self._regressor, self._templates, self._finish = hand.regressor.astype(float), templates, finish
        self._look_at_object, self._strangers = ObjectLooker(templates, added), added > 0
        self._fit, self._settle = HandFit(hand), Settler(hand)

    def estimate(self, picture: Picture, hints: Hints) -> Steps[Estimate]:
        sighting = yield from locate(picture, hints, self._strangers)
        hand, held = yield from together(
            look_at_hand(self._regressor, picture, sighting, hints), self._look_at_object(picture, sighting, hints)
        )
        if hand and held and hints.wrist_depth:
            hand = Pairing(hand, held).hand_sized_by(hints.wrist_depth)
        if hand and held and hints.object_number is None:
            held = yield from self._handled(picture, Pairing(hand, held), hints)
        found = (hand.outputs if hand else {}) | (held.outputs if held else {})
        if hand and held:
            found |= yield from ask(added_graph("grasp", held.added), Pairing(hand, held).inputs())
            if self._finish is Finish.ROUGH:
                found |= {"vertices": found["joined_vertices"], "translation": found["joined_translation"]}
                found["rotation"] = held.outputs["rotation"]
        if not hand:
            return Estimate(None, held and self._pose(held, found, 1))
        return self._with_hand(hand, held, found, hints.wrist_depth)

    def _pose(self, held: ObjectLook, found: Arrays, farther: float) -> ObjectEstimate:
        rotation, centre = (held.view.rotation.T @ found[name] for name in ("rotation", "translation"))
        translation = farther * centre - rotation @ self._look_at_object.origins[held.number]
        return ObjectEstimate(held.number, confidence.of_object(held, found["translation"]), rotation, translation)

    def _with_hand(self, hand: HandLook, held: ObjectLook | None, found: Arrays, depth: float | None) -> Estimate:
        """A given `depth` of the wrist moves things along their lines of sight, so they stay on their pixels."""
        vertices, farther = found["vertices"].astype(float) @ hand.view.rotation, 1.0
        if depth:
            depth_error = float(np.exp(found["depth_error"])) * depth  # the object's, if there is one
            vertices = tilted(vertices, self._regressor, depth, depth_error, np.exp(found["joint_error"]).mean())
            farther = depth / float(self._regressor[0] @ vertices[:, 2])
        vertices, pose = farther * vertices, self._pose(held, found, farther) if held else None
        if self._finish is Finish.SETTLED:
            vertices = self._fit(vertices, hand.left)
            if pose:
                vertices, pose = self._settle(vertices, pose, self._templates[pose.number], float(found["touching"]))
        if depth:
            shift = shift_to(vertices, self._regressor, depth)
            vertices, pose = vertices + shift, pose and replace(pose, translation=pose.translation + shift)
        side: Side = "left" if hand.left else "right"
        sure, near = confidence.of_hand(hand), confidence.of_joints(hand)
        return Estimate(HandEstimate(side, sure, vertices, self._regressor @ vertices, near), pose)

    def _handled(self, picture: Picture, first: Pairing, hints: Hints) -> Steps[ObjectLook | None]:
        """If the object's depth does not suit the hand, take its rival's word or look for another beside the hand."""
        if abs(first.surprise) < SURPRISING:
            return first.held
        if first.held.rival and abs(Pairing(first.hand, first.held.rival).surprise) < SURPRISING:
            return first.held.rival
        sighting = yield from locate_again(picture, first.hand.circle, first.held.circle, hints)
        other = yield from self._look_at_object(picture, sighting, hints)
        if other and other.number != first.held.number and abs(Pairing(first.hand, other).surprise) < SURPRISING:
            return other
        # An object that is too near may be in a child's hand. No hand is large enough for one that is far too far.
        return first.held if first.surprise < STRANGE else None
