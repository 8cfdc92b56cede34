"""Contact between smoothed hands and objects, and when a grasp begins and ends."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from handhold.arrays import Floats
from handhold.bundle.templates import Template
from handhold.geometry.contact import measure_contact, surface_of, template_of
from handhold.geometry.hand_rig import shipped_hand
from handhold.geometry.vectors import lengths
from handhold.options import Options
from handhold.pipeline.collision import CollisionSolver
from handhold.pipeline.config import PipelineConfig, TrackingConfig
from handhold.pipeline.estimates import ObjectEstimate
from handhold.results import Camera, Contact, Hand, HeldObject, Interaction, Prediction
from handhold.timeline import Event, hand_id, with_interactions

SAME_SURFACE = 1e-6  # metres between the vertices of two shapes that are one


class ContactKeeper:
    """Completes smoothed frames. Hand and object were smoothed apart, which may open a touch or push it deep.

    `rigged` makes a hand's other fields agree with its `joints` and `vertices`.
    """

    def __init__(
        self, templates: Mapping[str, Template], rigged: Callable[[Hand, Camera], Hand], config: PipelineConfig
    ) -> None:
        self._templates, self._rigged, self._config = templates, rigged, config
        self._regressor, self._parts = shipped_hand().regressor, shipped_hand().parts
        self._solve = CollisionSolver(
            shipped_hand(), replace(config.collision, object_along_sight=config.tracking.smoothed_depth_error)
        )
        self._unnamed: dict[int, Template] = {}  # by id; a surface is slow to prepare, and seldom changes

    def __call__(self, smoothed: Prediction, options: Options) -> Prediction:
        """`smoothed` still has the contacts from before smoothing. Further hands end up most confident first."""
        self._unnamed = {held.id: self._unnamed_template(held) for held in smoothed.objects if not held.name}
        parts, placed = [], dict[int, HeldObject]()
        for place, part in enumerate(smoothed.interactions):
            part = replace(part, object=part.object and placed.get(part.object.id, part.object))
            wrist_depth = None if place else options.wrist_depth
            part = self._completed(part, smoothed.camera, wrist_depth, options.contact_threshold)
            if part.object:
                placed[part.object.id] = part.object
            parts.append(part)
        others = sorted(parts[1:], key=lambda part: -part.hand.confidence if part.hand else 0)
        return with_interactions(smoothed, [parts[0], *others])

    def _completed(self, part: Interaction, camera: Camera, wrist_depth: float | None, threshold: float) -> Interaction:
        hand, held, before = part.hand, part.object, part.contact
        if hand is None:
            return part
        if wrist_depth:
            shift = hand.joints.mean(0) / hand.joints[:, 2].mean() * (wrist_depth - hand.joints[0, 2])
            hand, held = _shifted(hand, shift), held and _shifted_object(held, shift)
        hand = self._rigged(hand, camera)
        if held is None:
            return Interaction(hand, None, None)
        contact = self._measure(hand, held, threshold)
        for _ in range(self._config.tracking.collision_passes):
            if not (before and self._is_spoilt(contact, before)):
                break
            hand, held = self._without_collision(hand, held, before.in_contact, bool(wrist_depth))
            hand = self._rigged(hand, camera)
            contact = self._measure(hand, held, threshold)
        return Interaction(hand, held, contact)

    def _is_spoilt(self, smoothed: Contact, before: Contact) -> bool:
        config, as_before = self._config.tracking, before.max_penetration + self._config.collision.softness
        deepest = min(max(config.harmless_penetration, as_before), config.max_penetration)
        return (before.in_contact and not smoothed.in_contact) or smoothed.max_penetration > deepest

    def _without_collision(
        self, hand: Hand, held: HeldObject, touches: bool, wrist_stays: bool
    ) -> tuple[Hand, HeldObject]:
        """The object stays, since its depth is the better known. Only a given wrist depth is better still."""
        rough = ObjectEstimate(self._template(held), held.confidence, held.rotation, held.translation)
        vertices, pose = self._solve(hand.vertices, rough, np.inf if touches else self._config.collision.touching_logit)
        joints = hand.joints + self._regressor @ (vertices - hand.vertices)
        moved = pose.translation - held.translation
        back = hand.joints[0] - joints[0] if wrist_stays else -moved
        return _shifted(replace(hand, joints=joints, vertices=vertices), back), _shifted_object(held, moved + back)

    def _measure(self, hand: Hand, held: HeldObject, threshold: float) -> Contact:
        surface, pose = surface_of(self._template(held)), (held.rotation, held.translation)
        return measure_contact(hand.vertices, hand.faces, self._parts, surface, *pose, threshold)

    def _template(self, held: HeldObject) -> Template:
        return self._templates[held.name] if held.name else self._unnamed[held.id]

    def _unnamed_template(self, held: HeldObject) -> Template:
        kept, new = self._unnamed.get(held.id), template_of(held, self._templates)
        return kept if kept and lengths(kept.vertices - new.vertices).max() < SAME_SURFACE else new


def _shifted(hand: Hand, shift: Floats) -> Hand:
    return replace(hand, joints=hand.joints + shift, vertices=hand.vertices + shift)


def _shifted_object(held: HeldObject, shift: Floats) -> HeldObject:
    return replace(held, translation=held.translation + shift, vertices=held.vertices + shift)


@dataclass
class _Touch:
    since: float  # seconds
    ended: float | None = None  # the first frame without it, unless it has come back
    is_grasp: bool = False


class GraspEvents:
    """A touch must last to be a grasp, and its absence to be a release. An event's time is that of the change."""

    def __init__(self, config: TrackingConfig) -> None:
        self._config = config
        self._touches: dict[tuple[int, int], _Touch] = {}  # by the ids of hand and object

    def __call__(self, prediction: Prediction, time: float) -> list[Event]:
        """Those that this frame makes certain, releases first."""
        config, releases, grasps = self._config, [], []
        contacts = {
            (hand_id(part.hand, place), part.object.id): part.contact
            for place, part in enumerate(prediction.interactions)
            if part.hand and part.object and part.contact
        }
        for pair, contact in contacts.items():
            if contact.parts["palm"] or np.count_nonzero(list(contact.parts.values())) >= config.min_grasp_fingers:
                self._touches.setdefault(pair, _Touch(time))
        for pair, touch in list(self._touches.items()):
            now = contacts.get(pair)
            if now and now.min_distance <= now.threshold + config.release_margin * touch.is_grasp:
                touch.ended = None
            elif touch.ended is None:
                touch.ended = time
            if touch.ended is not None and (not touch.is_grasp or time - touch.ended >= config.release_delay):
                del self._touches[pair]
                if touch.is_grasp:
                    releases.append(Event("release", *pair, touch.ended))
        holding = {hand for (hand, _), touch in self._touches.items() if touch.is_grasp}
        for pair, touch in self._touches.items():
            if pair[0] not in holding and time - touch.since >= config.grasp_delay:
                touch.is_grasp = True
                grasps.append(Event("grasp", *pair, touch.since))
        return releases + grasps
