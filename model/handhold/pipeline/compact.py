"""The compact model's estimate: find the hands, find what each handles, refine each pair, and resolve collisions."""

from dataclasses import replace
from enum import IntEnum

import numpy as np

from handhold.backends import Arrays
from handhold.bundle.hand_model import HandModel
from handhold.bundle.manifest import Bundle, added_graph
from handhold.bundle.templates import Template
from handhold.geometry.vectors import lengths
from handhold.pipeline.association import STRANGE, SURPRISING, Pairing, shift_to_depth, tilted
from handhold.pipeline.batching import Steps, ask, together
from handhold.pipeline.collision import CollisionSolver
from handhold.pipeline.config import PipelineConfig, load_config
from handhold.pipeline.crops import Picture
from handhold.pipeline.detection import Located, close_in, detect, locate, locate_again, read_hand, read_object
from handhold.pipeline.estimates import Estimate, HandEstimate, Hints, ObjectEstimate
from handhold.pipeline.hand import HandFinder, HandFit, JointFusion, RoughHand, chance_near
from handhold.pipeline.object import ObjectFinder, RoughObject


class Finish(IntEnum):
    """How far an estimate is taken. The earlier stops exist to measure what each step adds."""

    ROUGH = 0
    REFINED = 1
    COLLISION_FREE = 2


class CompactEstimator:
    """The last `added` of `templates` have stages of their own."""

    def __init__(
        self,
        hand: HandModel,
        templates: list[Template],
        config: PipelineConfig,
        added: int = 0,
        finish: Finish = Finish.COLLISION_FREE,
    ) -> None:
        self._regressor, self._templates, self._finish = hand.regressor.astype(float), templates, finish
        self._find_hands, self._naming = HandFinder(self._regressor, config.calibration.hand), config.calibration.name
        self._find_object, self._strangers = ObjectFinder(templates, added), added > 0
        self._fuse, self._fit, self._settle = JointFusion(hand), HandFit(hand), CollisionSolver(hand)

    @staticmethod
    def from_bundle(bundle: Bundle, finish: Finish = Finish.COLLISION_FREE) -> "CompactEstimator":
        return CompactEstimator(bundle.hand, list(bundle.templates.values()), load_config(bundle), bundle.added, finish)

    def estimate(self, picture: Picture, hints: Hints) -> Steps[list[Estimate]]:
        search = [] if hints.main_hand and hints.max_hands == 1 else [detect(picture, hints.max_hands)]
        whole, *detected = yield from together(locate(picture, picture.whole), *search)
        near, seen = whole, read_hand(whole)
        if seen.sure_grasp and search:  # its circle for a mostly hidden hand is good only from near
            near = yield from close_in(
                picture, whole, lambda one: read_hand(one).circle, hints.object_number, self._strangers
            )
        hands = yield from self._find_hands(
            picture, next(iter(detected), []), seen if near is whole else read_hand(near), hints
        )
        if not hands:
            _, alone = yield from self._handled(picture, whole, None, hints)
            return [Estimate(None, self._pose(alone, alone.outputs, 1) if alone else None)]
        if hints.object_number is not None and not (hints.side or hints.main_hand) and len(hands) > 1:
            named = read_object(whole, None, hints.object_number).object
            holder = min(hands, key=lambda hand: float(lengths(hand.circle.centre - named.centre)))
            hands = [holder, *(hand for hand in hands if hand is not holder)]
        each = [hints] + [Hints(no_object=hints.no_object)] * (len(hands) - 1)
        starts = [near if hand.verified.located else whole for hand in hands]
        pairs = yield from together(*(self._handled(picture, *row) for row in zip(starts, hands, each, strict=True)))

        # Of the hands on one thing, the first decides its pose.
        owners = [
            next((n for n, (_, first) in enumerate(pairs) if held and held.repeats(first)), row)
            for row, (_, held) in enumerate(pairs)
        ]
        pairs = [(hand, pairs[owner][1]) for (hand, _), owner in zip(pairs, owners, strict=True)]
        refined = yield from together(*(self._refine(picture, *pair) for pair in pairs))
        estimates: list[Estimate] = []
        for row, ((hand, held), found, owner) in enumerate(zip(pairs, refined, owners, strict=True)):
            shared = estimates[owner].object if owner < row else None
            estimate = self._finished(hand, held, found, each[row].wrist_depth, shared)
            if estimate.object and not shared:
                number = 1 + len({earlier.object.id for earlier in estimates if earlier.object})
                estimate = replace(estimate, object=replace(estimate.object, id=number))
            estimates.append(estimate)
        return estimates

    def _handled(
        self, picture: Picture, located: Located, hand: RoughHand | None, hints: Hints
    ) -> Steps[tuple[RoughHand | None, RoughObject | None]]:
        """The hand, perhaps resized, and the object that it handles; without a hand, any object."""
        if hints.no_object:
            return hand, None
        told, circle = hints.object_number, hand.circle if hand else None
        located = yield from close_in(picture, located, lambda _: circle, told, self._strangers)
        held = yield from self._find_object(picture, read_object(located, circle, told), told)
        if hand and held and hints.wrist_depth:
            hand = Pairing(hand, held).hand_sized_by(hints.wrist_depth)
        if hand and held and told is None:
            held = yield from self._at_its_depth(picture, Pairing(hand, held))
        if held and not held.added:
            evidence = {**held.evidence, **(Pairing(hand, held).evidence if hand else {})}
            held = replace(held, evidence=evidence, confidence=self._naming.chance(evidence))
            held = held if told is not None or held.confidence >= self._naming.threshold else None
        return hand, held

    def _at_its_depth(self, picture: Picture, first: Pairing) -> Steps[RoughObject | None]:
        """If the object's depth does not suit the hand, take its rival's word or look for another beside the hand."""
        if abs(first.surprise) < SURPRISING:
            return first.held
        if first.held.rival and abs(Pairing(first.hand, first.held.rival).surprise) < SURPRISING:
            return first.held.rival
        sighting = yield from locate_again(picture, first.hand.circle, first.held.circle)
        other = yield from self._find_object(picture, sighting, None)
        if other and other.number != first.held.number and abs(Pairing(first.hand, other).surprise) < SURPRISING:
            return other
        # An object that is too near may be in a child's hand. No hand is large enough for one that is far too far.
        return first.held if first.surprise < STRANGE else None

    def _refine(self, picture: Picture, hand: RoughHand, held: RoughObject | None) -> Steps[Arrays]:
        """The outputs of the last stage that ran, over those of the earlier ones."""
        if held is None:
            fused = self._fuse(picture, hand.outputs["vertices"] @ hand.view.rotation, hand.verified)
            return hand.outputs | {"vertices": fused @ hand.view.rotation.T}
        found = hand.outputs | held.outputs
        found |= yield from ask(added_graph("grasp", held.added), Pairing(hand, held).inputs())
        if self._finish is Finish.ROUGH:
            found |= {"vertices": found["joined_vertices"], "translation": found["joined_translation"]}
            found["rotation"] = held.outputs["rotation"]
        return found

    def _pose(self, held: RoughObject, found: Arrays, farther: float) -> ObjectEstimate:
        rotation, centre = (held.view.rotation.T @ found[name] for name in ("rotation", "translation"))
        translation = farther * centre - rotation @ self._find_object.origins[held.number]
        return ObjectEstimate(held.number, held.confidence, rotation, translation, evidence=held.evidence)

    def _finished(
        self,
        hand: RoughHand,
        held: RoughObject | None,
        found: Arrays,
        depth: float | None,
        shared: ObjectEstimate | None,
    ) -> Estimate:
        """A given `depth` of the wrist moves things along their lines of sight, so they stay on their pixels.

        So does the `shared` pose of the object, which another hand has decided and which stays as it is.
        """
        vertices, farther = found["vertices"].astype(float) @ hand.view.rotation, 1.0
        if depth:
            depth_error = float(np.exp(found["depth_error"])) * depth  # the object's, if there is one
            vertices = tilted(vertices, self._regressor, depth, depth_error, np.exp(found["joint_error"]).mean())
            farther = depth / float(self._regressor[0] @ vertices[:, 2])
        elif held and shared:
            centre = shared.translation + shared.rotation @ self._find_object.origins[held.number]
            farther = float(lengths(centre) / lengths(found["translation"]))
        vertices, pose = farther * vertices, shared or (self._pose(held, found, farther) if held else None)
        if self._finish is Finish.COLLISION_FREE:
            vertices = self._fit(vertices, hand.left)
            if pose:
                vertices, pose = self._settle(vertices, pose, self._templates[pose.number], float(found["touching"]))
        if pose and shared:
            vertices, pose = vertices + shared.translation - pose.translation, shared
        if depth:
            shift = shift_to_depth(vertices, self._regressor, depth)
            vertices, pose = vertices + shift, pose and replace(pose, translation=pose.translation + shift)
        sure, near = self._find_hands.confidence(hand), chance_near(np.exp(hand.outputs["joint_error"]))
        joints = self._regressor @ vertices
        return Estimate(
            HandEstimate("left" if hand.left else "right", sure, vertices, joints, near, hand.evidence), pose
        )
