"""Restore the contact that smoothing the hand and the object apart has spoilt."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from handhold.arrays import Floats
from handhold.bundle.hand_model import HandModel
from handhold.bundle.manifest import HAND_FILE, shipped_folder
from handhold.bundle.templates import Template
from handhold.geometry.skeleton import wrist_rotation
from handhold.pipeline.association import shift_to_depth
from handhold.pipeline.collision import CollisionSolver
from handhold.pipeline.estimates import ObjectEstimate
from handhold.results import Contact, Prediction

DEEPEST = 0.005  # metres of penetration that are left alone
DEEPER = 0.002  # metres beyond the unsmoothed frames' penetration that are left alone too


@cache
def _hand() -> tuple[HandModel, CollisionSolver]:
    """Every model's hand is in MANO's vertex order, so the shipped one's bones fit any."""
    hand = HandModel.load(shipped_folder() / HAND_FILE)
    return hand, CollisionSolver(hand)


def is_spoilt(smoothed: Contact, before: Sequence[Contact]) -> bool:
    """Whether a touch has become a gap or gone deep. `before` is this frame's contact and its neighbours'."""
    if not before or np.mean([contact.in_contact for contact in before]) <= 0.5:
        return False
    usual = np.median([contact.max_penetration for contact in before])
    return not smoothed.in_contact or bool(smoothed.max_penetration > max(DEEPEST, usual + DEEPER))


def settled(
    prediction: Prediction, template: Template, wrist_depth: float | None, object_fixed: bool = False
) -> Prediction:
    """The main hand on its object's surface. The contact is left for the caller to measure again.

    With `object_fixed`, as when another hand holds it too, the hand alone moves.
    """
    hand, held, (model, settle) = prediction.hand, prediction.object, _hand()
    assert hand and held
    vertices, pose = settle(hand.vertices, ObjectEstimate(template, 1, held.rotation, held.translation), np.inf)
    shift: Floats = held.translation - pose.translation if object_fixed else np.zeros(3)
    if wrist_depth:
        shift = shift_to_depth(vertices, model.regressor, float(model.regressor[0] @ hand.vertices[:, 2]))
    joints = hand.joints + model.regressor @ (vertices + shift - hand.vertices)
    places, rotation = prediction.camera.project(joints), wrist_rotation(joints, hand.side)
    moved = pose.translation + shift - held.translation
    return replace(
        prediction,
        hand=replace(hand, vertices=vertices + shift, joints=joints, joints_2d=places, wrist_rotation=rotation),
        object=replace(held, translation=held.translation + moved, vertices=held.vertices + moved),
    )
