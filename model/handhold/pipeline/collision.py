"""Move a grasp as little as possible so that the hand does not sink into the object."""

from dataclasses import replace

import numpy as np

from handhold.arrays import Floats
from handhold.bundle.hand_model import HandModel
from handhold.bundle.templates import Template
from handhold.geometry.contact import Surface, surface_of
from handhold.geometry.skeleton import BONE_JOINTS, skinned
from handhold.geometry.vectors import cross_matrices
from handhold.pipeline.estimates import ObjectEstimate

# How far each thing may plausibly be off: the object along the line of sight and across it (metres), the whole
# hand's rotation, and each finger bone's (radians). The image fixes the object across, so the fingers give way.
ALONG, ACROSS, WHOLE_TURN, BONE_TURN = 0.02, 0.001, 0.025, 0.13
DENT, CLEARANCE, SOFTNESS = 0.001, 0.008, 0.002  # metres
ROUNDS = 4
UNLIKELY = 1.3  # below this logit, most hands in the training scenes that look close do not touch
SURE = 1.9  # the logit of touching in the training scenes, before anything is seen


class CollisionSolver:
    """Gauss–Newton over the object's position and small turns of the hand's bones."""

    def __init__(self, hand: HandModel) -> None:
        self._pivots = hand.regressor[list(BONE_JOINTS)].astype(float)
        fingers = hand.weights[:, 1:].reshape(-1, 5, 3)[..., ::-1].cumsum(2)[..., ::-1]
        self._follows = np.c_[np.ones(len(fingers)), fingers.reshape(-1, 15)]  # how much a vertex turns with a bone
        self._turn_sizes = np.r_[WHOLE_TURN, np.full(15, BONE_TURN)].repeat(3)

    def __call__(
        self, vertices: Floats, pose: ObjectEstimate, template: Template, touching: float
    ) -> tuple[Floats, ObjectEstimate]:
        """New vertices (778, 3) and a shifted pose, in the camera's frame.

        `touching` is a logit: a hand that surely touches ends on the surface, one that probably does not stays clear
        of it, and any other is only kept from sinking in.
        """
        rotation, translation, sight = pose.rotation, pose.translation, vertices.mean(0)
        sight = sight @ rotation / np.linalg.norm(sight)
        own, shift = self._solve((vertices - translation) @ rotation, surface_of(template), sight, touching)
        return own @ rotation.T + translation, replace(pose, translation=translation + rotation @ shift)

    def _solve(self, vertices: Floats, surface: Surface, sight: Floats, touching: float) -> tuple[Floats, Floats]:
        """New vertices and the object's shift (3,), in its model frame. `sight` is the direction from the camera."""
        pivots = self._pivots @ vertices
        pivots[0] = pivots.mean(0)
        spread = ACROSS * np.eye(3) + (ALONG - ACROSS) * np.outer(sight, sight)
        least = -DENT if touching > UNLIKELY else CLEARANCE
        state, moved, shift = np.zeros(3 + len(self._turn_sizes)), vertices, np.zeros(3)
        for _ in range(ROUNDS):
            near, distance, normal = surface.within(moved - shift, least)
            rows, goal, nearest = np.flatnonzero(distance < least), least, distance.argmin()
            if touching > SURE and distance[nearest] > SOFTNESS:
                rows, goal = np.array([nearest]), 0
            elif distance[nearest] > least - SOFTNESS:
                break
            probes, normal = near[rows], normal[rows]
            levers = (vertices[probes, None] - pivots) @ cross_matrices(normal) * self._follows[probes, :, None]
            slopes = np.hstack([-normal @ spread, levers.reshape(len(rows), -1) * self._turn_sizes]) / SOFTNESS
            wanted = (goal - distance[rows]) / SOFTNESS
            # Each round starts from the last, so that what has been pushed out is not pulled back in.
            damping = np.eye(len(state)) * max(1, len(rows) / 5)
            state += np.linalg.solve(slopes.T @ slopes + damping, wanted @ slopes)
            shift, turns = spread @ state[:3], cross_matrices((state[3:] * self._turn_sizes).reshape(-1, 3))
            maps = np.concatenate([turns, -turns @ pivots[..., None]], 2)
            moved = vertices + skinned(vertices, self._follows, maps)
        return moved, shift
