"""The compact model's estimate: detection, hands, association with objects, refinement, and collision."""

from collections.abc import Sequence
from dataclasses import replace
from enum import IntEnum

import numpy as np

from handhold.arrays import Floats
from handhold.backends import Arrays
from handhold.bundle.hand_model import HandModel
from handhold.bundle.manifest import Bundle, added_graph
from handhold.bundle.templates import Template
from handhold.bundle.views import Views
from handhold.geometry.hand_rig import HandRig
from handhold.geometry.vectors import lengths
from handhold.pipeline.added import AddedFinder
from handhold.pipeline.association import Association, Associator, grasp_inputs, shift_to_depth, tilt_to_depth
from handhold.pipeline.batching import Steps, ask, together
from handhold.pipeline.collision import CollisionSolver
from handhold.pipeline.config import PipelineConfig, load_config
from handhold.pipeline.crops import Picture
from handhold.pipeline.detection import Detections, Detector, Locator
from handhold.pipeline.estimates import Estimate, HandEstimate, Hints, ObjectEstimate
from handhold.pipeline.hand import HandFinder, JointFusion, RoughHand, joint_confidence
from handhold.pipeline.object import ObjectFinder, RoughObject
from handhold.pipeline.tracking import Follower
from handhold.results import Side


class Finish(IntEnum):
    """How far an estimate is taken. The earlier stops exist for ablations."""

    ROUGH = 0
    REFINED = 1
    COLLISION_FREE = 2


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
        self._detector, self._locator = Detector(config.detection), Locator(config, has_added_objects=own_stages > 0)
        self.hand_finder = HandFinder(self._regressor, config)
        self.object_finder = ObjectFinder(templates, added, own_stages, config.object)
        added_finder = AddedFinder(templates, added, views, config)
        self.associator = Associator(self._locator, self.object_finder, added_finder, config)
        self._fuse_joints, self._rig = JointFusion(hand, config.hand), HandRig(hand)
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
        if hints.expected and (followed := (yield from self._follow(picture, hints))):
            return (yield from self.reconstruct(picture, followed, hints.wrist_depth))
        detections = yield from self._detect(picture, hints)
        hands = yield from self.hand_finder(picture, detections, hints)
        if not hands:
            alone = yield from self.associator.object_alone(picture, detections.whole, hints)
            return [Estimate(None, self._object_estimate(alone, alone.outputs) if alone else None)]
        associations = yield from self.associator(picture, detections, hands, hints)
        return (yield from self.reconstruct(picture, associations, hints.wrist_depth))

    def reconstruct(
        self, picture: Picture, associations: list[Association], wrist_depth: float | None
    ) -> Steps[list[Estimate]]:
        """Refine rough hands and objects, and place them in the camera's frame. `wrist_depth` is the first hand's."""
        refined = yield from together(*(self._refine(picture, one.hand, one.held) for one in associations))
        estimates: list[Estimate] = []
        for association, outputs in zip(associations, refined, strict=True):
            shared = None if association.shared_with is None else estimates[association.shared_with].object
            vertices, pose = self._place(association, outputs, None if estimates else wrist_depth, shared)
            if pose and not shared:
                pose = replace(pose, id=1 + len({earlier.object.id for earlier in estimates if earlier.object}))
            estimates.append(Estimate(self._hand_estimate(association.hand, vertices), pose))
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

    def _refine(self, picture: Picture, hand: RoughHand, held: RoughObject | None) -> Steps[Arrays]:
        """The outputs of the last stage that ran, over those of the earlier ones. Each is in its own crop's frame."""
        if held is None:
            fused = self._fuse_joints(picture, hand.outputs["vertices"] @ hand.view.rotation, hand.verified)
            return hand.outputs | {"vertices": fused @ hand.view.rotation.T}
        outputs = hand.outputs | held.outputs
        outputs |= yield from ask(added_graph("grasp", held.added), grasp_inputs(hand, held, self.config.association))
        if self._finish is Finish.ROUGH:
            outputs |= {"vertices": outputs["joined_vertices"], "translation": outputs["joined_translation"]}
            outputs["rotation"] = held.outputs["rotation"]
        return outputs

    def _place(
        self, association: Association, outputs: Arrays, wrist_depth: float | None, shared: ObjectEstimate | None
    ) -> tuple[Floats, ObjectEstimate | None]:
        """The hand's vertices (778, 3) and the object's pose in the camera's frame, free of collisions.

        A given `wrist_depth` moves things along their lines of sight, so they stay on their pixels. So does the
        `shared` pose of the object, which another hand has decided and which stays as it is. A final one stays too.
        """
        hand, held, regressor = association.hand, association.held, self._regressor
        if held and held.final and not (shared or wrist_depth):
            shared = self._object_estimate(held, held.outputs)
        vertices, scale = outputs["vertices"].astype(float) @ hand.view.rotation, 1.0
        if wrist_depth:
            depth_error = float(np.exp(outputs["depth_error"])) * wrist_depth  # the object's, if there is one
            joint_error = np.exp(outputs["joint_error"]).mean()
            vertices = tilt_to_depth(
                vertices, regressor, wrist_depth, depth_error, joint_error, self.config.association
            )
            scale = wrist_depth / float(regressor[0] @ vertices[:, 2])
        elif held and shared:
            centre = shared.translation + shared.rotation @ self.object_finder.origins[held.number]
            scale = float(lengths(centre) / lengths(outputs["translation"]))
        vertices = scale * vertices
        pose = shared or (self._object_estimate(held, outputs, scale) if held else None)

        if self._finish is Finish.COLLISION_FREE:
            side: Side = "left" if hand.left else "right"
            fitted = self._rig.fit(vertices, regressor[0] @ vertices, side, self.config.hand.bone_play)
            vertices = self._rig.vertices(fitted)
            if pose:
                vertices, pose = self._resolve_collision(vertices, pose, float(outputs["touching"]))

        # That may have moved what must stay: take the whole grasp back.
        if pose and shared:
            vertices, pose = vertices + shared.translation - pose.translation, shared
        if wrist_depth:
            shift = shift_to_depth(vertices, regressor, wrist_depth)
            vertices, pose = vertices + shift, pose and replace(pose, translation=pose.translation + shift)
        return vertices, pose

    def _object_estimate(self, held: RoughObject, outputs: Arrays, scale: float = 1.0) -> ObjectEstimate:
        """From the crop's frame to the camera's, with the object's distance multiplied by `scale`."""
        rotation, centre = (held.view.rotation.T @ outputs[name] for name in ("rotation", "translation"))
        translation = scale * centre - rotation @ self.object_finder.origins[held.number]
        return ObjectEstimate(
            self._templates[held.number], held.confidence, rotation, translation, evidence=held.evidence
        )

    def _hand_estimate(self, hand: RoughHand, vertices: Floats) -> HandEstimate:
        return HandEstimate(
            side="left" if hand.left else "right",
            confidence=hand.confidence,
            vertices=vertices,
            joints=self._regressor @ vertices,
            joint_confidence=joint_confidence(np.exp(hand.outputs["joint_error"]), self.config.hand),
            evidence=hand.evidence,
        )
