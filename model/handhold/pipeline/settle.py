"""Move a grasp as little as possible so that the hand does not sink into the object."""

import numpy as np

from handhold.arrays import Floats
from handhold.hand_model import HandModel
from handhold.skeleton import BONE_JOINTS
from handhold.surface import Surface

# How far each thing may plausibly be off: the object along the line of sight and across it (metres), the whole
# hand's rotation, and each finger bone's (radians). The image fixes the object across, so the fingers give way.
ALONG, ACROSS, WHOLE_TURN, BONE_TURN = 0.02, 0.001, 0.05, 0.13
DENT, CLEARANCE, SOFTNESS = 0.001, 0.008, 0.002  # metres
ROUNDS = 4
SURE = 1.9  # the logit of touching in the training scenes, before anything is seen


class Settler:
    """Gauss–Newton on a third of the vertices, over the object's position and small turns of the hand's bones."""

    def __init__(self, hand: HandModel) -> None:
        self._pivots = hand.regressor[list(BONE_JOINTS)].astype(float)
        fingers = hand.weights[:, 1:].reshape(-1, 5, 3)[..., ::-1].cumsum(2)[..., ::-1]
        self._follows = np.c_[np.ones(len(fingers)), fingers.reshape(-1, 15)]  # how much a vertex turns with a bone
        probes, distance = [], np.full(len(fingers), np.inf)
        for _ in range(len(fingers) // 3):
            probes.append(distance.argmax())
            distance = np.minimum(distance, np.linalg.norm(hand.vertices - hand.vertices[probes[-1]], axis=1))
        self._probes = np.array(probes)
        self._turn_sizes = np.r_[WHOLE_TURN, np.full(15, BONE_TURN)].repeat(3)

    def __call__(self, vertices: Floats, surface: Surface, sight: Floats, touching: float) -> tuple[Floats, Floats]:
        """New vertices (778, 3) and a shift (3,) of the object. All is in the object's model frame.

        `sight` is the unit direction from the camera. `touching` is a logit: a hand that surely touches ends on the
        surface, one that probably does not stays clear of it, and any other is only kept from sinking in.
        """
        pivots = self._pivots @ vertices
        pivots[0] = pivots.mean(0)
        spread = ACROSS * np.eye(3) + (ALONG - ACROSS) * np.outer(sight, sight)
        least = -DENT if touching > 0 else CLEARANCE
        state, moved, shift = np.zeros(3 + len(self._turn_sizes)), vertices, np.zeros(3)
        for _ in range(ROUNDS):
            distance, normal = surface.query(moved[self._probes] - shift)
            rows, goal = np.flatnonzero(distance < least), least
            if touching > SURE and distance.min() > SOFTNESS:
                rows, goal = np.array([distance.argmin()]), 0
            elif distance.min() > least - SOFTNESS:
                break
            probes, normal = self._probes[rows], normal[rows]
            levers = np.cross(vertices[probes, None] - pivots, normal[:, None]) * self._follows[probes, :, None]
            slopes = np.c_[-normal @ spread, levers.reshape(len(rows), -1) * self._turn_sizes] / SOFTNESS
            wanted = (goal - distance[rows]) / SOFTNESS
            # Each round starts from the last, so that what has been pushed out is not pulled back in.
            state += np.linalg.solve(slopes.T @ slopes + np.eye(len(state)) * max(1, len(rows) / 4), slopes.T @ wanted)
            shift, turns = spread @ state[:3], (state[3:] * self._turn_sizes).reshape(-1, 3)
            moved = vertices + np.cross(self._follows @ turns, vertices) - self._follows @ np.cross(turns, pivots)
        return moved, shift
