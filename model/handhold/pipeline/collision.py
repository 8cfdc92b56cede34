"""Collision: move a grasp as little as possible so that the hand does not sink into the object."""

from dataclasses import replace

import numpy as np

from handhold.arrays import Floats
from handhold.bundle.hand_model import HandModel
from handhold.geometry.contact import Surface, surface_of
from handhold.geometry.skeleton import BONE_JOINTS, MOVES_WITH, chained, skinned
from handhold.geometry.transforms import small_rotations
from handhold.geometry.vectors import cross_matrices, lengths, mean_point, normal_matrix, solve_positive
from handhold.pipeline.config import CollisionConfig
from handhold.pipeline.estimates import ObjectEstimate

_DEFAULTS = CollisionConfig()


class CollisionSolver:
    """Gauss–Newton over the object's position and small turns of the hand's bones."""

    def __init__(self, hand: HandModel, config: CollisionConfig = _DEFAULTS) -> None:
        self._config = config
        self._pivots = hand.regressor[list(BONE_JOINTS)].astype(float)
        self._weights = hand.weights.astype(float)
        self._follows = hand.weights @ MOVES_WITH  # how much a vertex turns with a bone
        self._turn_sizes = np.r_[config.hand_turn, np.full(15, config.bone_turn)].repeat(3)
        self._identity = np.eye(3 + len(self._turn_sizes))

    def __call__(self, vertices: Floats, pose: ObjectEstimate, touching: float) -> tuple[Floats, ObjectEstimate]:
        """New vertices (778, 3) and a shifted pose, in the camera's frame.

        `touching` is a logit: a hand that surely touches ends on the surface, one that probably does not stays clear
        of it, and any other is only kept from sinking in.
        """
        rotation, translation, sight = pose.rotation, pose.translation, mean_point(vertices)
        sight = sight @ rotation / lengths(sight)
        own, shift = self._solve((vertices - translation) @ rotation, surface_of(pose.template), sight, touching)
        return own @ rotation.T + translation, replace(pose, translation=translation + rotation @ shift)

    def _solve(self, vertices: Floats, surface: Surface, sight: Floats, touching: float) -> tuple[Floats, Floats]:
        """New vertices and the object's shift (3,), in its model frame. `sight` is the direction from the camera."""
        config, pivots = self._config, self._pivots @ vertices
        pivots[0] = mean_point(pivots)
        along, across = config.object_along_sight, config.object_across_sight
        spread = across * np.eye(3) + (along - across) * np.outer(sight, sight)
        min_distance = -config.dent if touching > config.apart_logit else config.clearance
        state, moved, shift = np.zeros(len(self._identity)), vertices, np.zeros(3)
        maps = np.zeros((len(pivots), 4, 4))  # each bone's own turn about its pivot
        maps[:, 3, 3] = 1
        for _ in range(config.rounds):
            near, distance, normal = surface.roughly_within(moved - shift, min_distance)
            rows, goal, nearest = np.flatnonzero(distance < min_distance), min_distance, distance.argmin()
            if touching > config.touching_logit and distance[nearest] > config.softness:
                rows, goal = np.array([nearest]), 0
            elif distance[nearest] > min_distance - config.softness:
                break
            probes, normal = near[rows], normal[rows]
            levers = (vertices[probes, None] - pivots) @ cross_matrices(normal) * self._follows[probes, :, None]
            slopes = np.concatenate([-normal @ spread, levers.reshape(len(rows), -1) * self._turn_sizes], 1)
            # Each round starts from the last, so that what has been pushed out is not pulled back in.
            damping = config.softness**2 * max(1, len(rows) / config.vertices_per_contact)
            state += solve_positive(normal_matrix(slopes) + damping * self._identity, (goal - distance[rows]) @ slopes)
            shift = spread @ state[:3]
            maps[:, :3, :3] = turns = small_rotations((state[3:] * self._turn_sizes).reshape(-1, 3))
            maps[:, :3, 3:] = pivots[..., None] - turns @ pivots[..., None]
            moved = skinned(vertices, self._weights, chained(maps)[:, :3])
        return moved, shift
