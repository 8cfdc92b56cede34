"""The compact model's estimate: detection, hands, association with objects, refinement, and collision."""

from collections.abc import Sequence
from dataclasses import replace
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from handhold.arrays import Floats
from handhold.backends import Arrays
from handhold.bundle.hand_model import HandModel
from handhold.bundle.manifest import Bundle, added_graph
from handhold.bundle.templates import Template
from handhold.bundle.views import Views
from handhold.geometry.hand_rig import served_rig
from handhold.geometry.vectors import lengths
from handhold.pipeline.added import AddedFinder
from handhold.pipeline.association import (
    Association,
    Associator,
    depth_residual,
    grasp_inputs,
    shift_to_depth,
    tilt_to_depth,
)
from handhold.pipeline.batching import Steps, ask, together
from handhold.pipeline.collision import CollisionSolver
from handhold.pipeline.config import PipelineConfig, load_config
from handhold.pipeline.crops import Picture
from handhold.pipeline.detection import Detections, Detector, Locator
from handhold.pipeline.estimates import Estimate, HandEstimate, Hints, ObjectEstimate
from handhold.pipeline.fusion import JointFusion
from handhold.pipeline.hand import HandFinder, RoughHand, joint_confidence
from handhold.pipeline.object import ObjectFinder, RoughObject
from handhold.pipeline.shape import RoughShape, ShapeFinder
from handhold.pipeline.tracking import Follower
from handhold.results import Side


class Finish(IntEnum):
    """How far an estimate is taken. The earlier stops exist for ablations."""

    ROUGH = 0
    REFINED = 1
    COLLISION_FREE = 2


class _Grasp(NamedTuple):
    """A refined hand and what it holds, in the camera's frame."""

    vertices: Floats  # (778, 3)
    joint_errors: Floats  # (21,) expected, in metres
    depth_error: float  # expected, as a share of the depth
    pose: ObjectEstimate | None = None
    touching: float = -np.inf  # a logit
    shape: RoughShape | None = None  # from which `pose` came, if it has no name
    final: ObjectEstimate | None = None  # a pose that was fitted to the picture, and that the hand must suit
    apart: bool = False  # the object's own distance holds, wherever the hand turns out to be


class CompactEstimator:
    """The last `added` of `templates` were added to the bundle, and `views` belong to the last of those."""

    def __init__(
        self,
        hand: HandModel,
        templates: list[Template],
        config: PipelineConfig,
        added: int = 0,
        finish: Finish = Finish.COLLISION_FREE,
        views: Sequence[Views] = (),
    ) -> None:
        self.config, self._templates, self._finish = config, templates, finish
        self._regressor = hand.regressor.astype(float)
        own_stages = added - len(views)
        self._detector = Detector(config.detection, large=config.large is not None)
        self._locator = Locator(config, has_added_objects=own_stages > 0)
        self.hand_finder = HandFinder(hand, config)
        self.object_finder = ObjectFinder(templates, added, own_stages, config.object)
        added_finder = AddedFinder(templates, added, views, config)
        self.associator = Associator(self._locator, self.object_finder, added_finder, config)
        self._fusion, self._shapes, self._rig = (
            JointFusion(hand, config.fusion, config.large),
            ShapeFinder(config),
            served_rig(),
        )
        self._follow = Follower(
            self._detect, self.hand_finder, self.object_finder, added_finder, self.associator, templates, config
        )
        self._resolve_collision = CollisionSolver(hand, config.collision)

    @staticmethod
    def from_bundle(bundle: Bundle, finish: Finish = Finish.COLLISION_FREE) -> "CompactEstimator":
        templates = list(bundle.templates.values())
        return CompactEstimator(bundle.hand, templates, load_config(bundle), bundle.added, finish, bundle.views)

    def estimate(self, picture: Picture, hints: Hints) -> Steps[list[Estimate]]:
        """One estimate for each hand, the main one first. Without a hand, one that holds at most an object."""
        naming = hints if hints.known_objects else replace(hints, no_object=True)
        if hints.expected and (followed := (yield from self._follow(picture, naming))):
            return (yield from self.reconstruct(picture, followed, hints))
        detections = yield from self._detect(picture, naming)
        hands = yield from self.hand_finder(picture, detections, naming)
        if not hands:
            alone = yield from self.associator.object_alone(picture, detections.whole, naming)
            return [Estimate(None, self._object_estimate(alone, alone.outputs) if alone else None)]
        associations = yield from self.associator(picture, detections, hands, naming)
        return (yield from self.reconstruct(picture, associations, hints))

    def reconstruct(self, picture: Picture, associations: list[Association], hints: Hints) -> Steps[list[Estimate]]:
        """Refine rough hands and what they hold, and place them in the camera's frame."""
        tasks = (
            self._with_known_object(picture, one.hand, one.held)
            if one.held
            else self._with_anything(picture, one.hand, hints)
            for one in associations
        )
        grasps: list[_Grasp] = yield from together(*tasks)
        estimates: list[Estimate] = []
        for association, grasp in zip(associations, grasps, strict=True):
            owner = association.shared_with if association.held else self._first_holder(grasp, grasps[: len(estimates)])
            shared = None if owner is None else estimates[owner].object
            wrist_depth = None if estimates else hints.wrist_depth
            if wrist_depth and hints.calibrated and association.held:
                grasp = grasp._replace(apart=grasp.touching < self.config.collision.apart_logit)
            vertices, pose = self._place(association.hand, grasp, wrist_depth, shared)
            if pose and not shared:
                pose = replace(pose, id=1 + len({earlier.object.id for earlier in estimates if earlier.object}))
            estimates.append(Estimate(self._hand_estimate(association.hand, vertices, grasp.joint_errors), pose))
        return estimates

    def _detect(self, picture: Picture, hints: Hints) -> Steps[Detections]:
        locator = self._locator
        if hints.main_hand and hints.max_hands == 1:  # the user points out the only hand that is wanted
            whole = yield from locator(picture, picture.whole)
            return Detections([], locator.read_hand(whole), whole, whole)
        whole, candidates = yield from together(
            locator(picture, picture.whole), self._detector(picture, hints.max_hands)
        )
        zoomed, located = whole, locator.read_hand(whole)
        if located.confident_grasp:  # the circle of a mostly hidden hand is good only from near
            zoomed = yield from locator.zoom_in(
                picture, whole, lambda maps: locator.read_hand(maps).circle, hints.object_number
            )
        return Detections(candidates, located if zoomed is whole else locator.read_hand(zoomed), whole, zoomed)

    def _refine(self, picture: Picture, hand: RoughHand, held: RoughObject) -> Steps[tuple[Arrays, float]]:
        """The grasp stage's outputs, and the logit that the two touch. In doubt, the shape stage has a say in both."""
        config, too_near = self.config.association, -depth_residual(hand, held)
        holding = (yield from self._shapes.holding(picture, hand)) if too_near > config.doubtful_residual else None
        is_small = holding is not None and holding > config.small_hand_logit
        outputs = yield from ask(added_graph("grasp", held.added), grasp_inputs(hand, held, is_small, config))
        touching = float(outputs["touching"])
        if touching >= config.doubtful_touch_logit:
            return outputs, touching
        if holding is None and touching > self.config.collision.apart_logit:
            holding = yield from self._shapes.holding(picture, hand)
        return outputs, touching + config.holding_weight * (holding or 0)

    def _with_known_object(self, picture: Picture, hand: RoughHand, held: RoughObject) -> Steps[_Grasp]:
        (outputs, touching), opinion = yield from together(
            self._refine(picture, hand, held), self._fusion.second_opinion(picture, hand)
        )
        if self._finish is Finish.ROUGH:
            outputs |= {"vertices": outputs["joined_vertices"], "translation": outputs["joined_translation"]}
            outputs["rotation"] = held.outputs["rotation"]
        fused = self._fusion(hand, outputs["vertices"].astype(float) @ hand.view.rotation, opinion, holding=True)
        own, depth_error = self._object_estimate(held, held.outputs), float(np.exp(held.outputs["depth_error"]))
        is_far = abs(depth_residual(hand, held)) > self.config.association.bystander_residual
        is_bystander = is_far and touching < self.config.collision.apart_logit  # which the refinement never learnt
        pose = own if is_bystander else self._object_estimate(held, outputs)
        return _Grasp(*fused, depth_error, pose, touching, final=own if held.final else None)

    def _with_anything(self, picture: Picture, hand: RoughHand, hints: Hints) -> Steps[_Grasp]:
        """A hand without a known object, with the surface of whatever else it holds."""
        wanted = hints.unnamed_objects and not hints.no_object
        search = [self._shapes(picture, hand, asked=not hints.known_objects)] if wanted else []
        opinion, *found = yield from together(self._fusion.second_opinion(picture, hand), *search)
        shape: RoughShape | None = found[0] if found else None
        vertices = hand.outputs["vertices"].astype(float) @ hand.view.rotation
        fused = self._fusion(hand, vertices, opinion, holding=shape is not None)
        depth_error = float(np.exp(hand.outputs["depth_error"]))
        if shape is None:
            return _Grasp(*fused, depth_error)
        vertices, pose = yield from self._shapes.refine(fused.vertices, shape)
        return _Grasp(vertices, fused.joint_errors, depth_error, pose, np.inf, shape)

    def _first_holder(self, grasp: _Grasp, earlier: list[_Grasp]) -> int | None:
        """The place of an earlier hand that holds the same thing without a name."""
        same = (grasp.shape and other.shape and self._shapes.same_thing(grasp.shape, other.shape) for other in earlier)
        return next((place for place, is_same in enumerate(same) if is_same), None)

    def _place(
        self, hand: RoughHand, grasp: _Grasp, wrist_depth: float | None, shared: ObjectEstimate | None
    ) -> tuple[Floats, ObjectEstimate | None]:
        """The hand's vertices (778, 3) and the object's pose in the camera's frame, free of collisions.

        A given `wrist_depth` moves things along their lines of sight, so they stay on their pixels. So does the
        `shared` pose of the object, which another hand has decided and which stays as it is. A final one stays too.
        """
        vertices, regressor, scale = grasp.vertices, self._regressor, 1.0
        shared = shared or (None if wrist_depth else grasp.final)
        if wrist_depth:
            errors = grasp.depth_error * wrist_depth, float(grasp.joint_errors.mean())
            vertices = tilt_to_depth(vertices, regressor, wrist_depth, *errors, self.config.association)
            scale = wrist_depth / float(regressor[0] @ vertices[:, 2])
        elif grasp.pose and shared:
            scale = float(lengths(shared.centre) / lengths(grasp.pose.centre))
        pose = shared or grasp.pose
        if scale != 1:
            vertices, pose = scale * vertices, shared or (pose and pose.farther(1 if grasp.apart else scale))

        if pose and self._finish is Finish.COLLISION_FREE:
            # The served hand is the rig's, so that is what must clear the object. An empty one is fitted only later.
            side: Side = "left" if hand.left else "right"
            fitted = self._rig.fit(vertices, regressor[0] @ vertices, side, self.config.hand.bone_play)
            vertices, pose = self._resolve_collision(self._rig.vertices(fitted), pose, grasp.touching)

        # That may have moved what must stay: take the whole grasp back.
        if pose and shared:
            vertices, pose = vertices + shared.translation - pose.translation, shared
        if wrist_depth:
            shift = shift_to_depth(vertices, regressor, wrist_depth)
            vertices, pose = vertices + shift, pose and replace(pose, translation=pose.translation + shift)
        return vertices, pose

    def _object_estimate(self, held: RoughObject, outputs: Arrays) -> ObjectEstimate:
        """From the crop's frame to the camera's."""
        rotation, centre = (held.view.rotation.T @ outputs[name] for name in ("rotation", "translation"))
        translation = centre - rotation @ self.object_finder.origins[held.number]
        return ObjectEstimate(
            self._templates[held.number], held.confidence, rotation, translation, evidence=held.evidence
        )

    def _hand_estimate(self, hand: RoughHand, vertices: Floats, joint_errors: Floats) -> HandEstimate:
        return HandEstimate(
            side="left" if hand.left else "right",
            confidence=hand.confidence,
            vertices=vertices,
            joints=self._regressor @ vertices,
            joint_confidence=joint_confidence(joint_errors, self.config.hand),
            evidence=hand.evidence,
        )
