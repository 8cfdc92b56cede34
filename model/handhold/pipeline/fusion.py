"""Draw a hand's mesh towards the verifier's joints. On real hands in plain view they err less than the hand's stage."""

import numpy as np
from scipy.special import expit

from handhold.arrays import Floats
from handhold.bundle.hand_model import HandModel
from handhold.geometry.vectors import lengths
from handhold.pipeline.crops import Picture
from handhold.pipeline.verification import Verified

TOLERANCE = 0.2  # radii; a gap of this size is half closed. Smaller ones are mostly the two's different definitions
PLAIN_VIEW = 0.5  # the landmark network's logit at which its joints count half


class JointFusion:
    def __init__(self, hand: HandModel) -> None:
        self._regressor = hand.regressor.astype(float)
        nearness = lengths(hand.vertices[:, None] - self._regressor @ hand.vertices + 1e-3) ** -4
        shares = nearness / nearness.sum(1, keepdims=True)
        self._spread = shares @ np.linalg.inv(self._regressor @ shares)  # from moves of joints to those of vertices

    def __call__(self, picture: Picture, vertices: Floats, verified: Verified) -> Floats:
        """`vertices` (778, 3), in the picture's camera, moved across the lines of sight."""
        joints = self._regressor @ vertices
        gaps = verified.joints - picture.project(joints)
        disagreement = (lengths(gaps).mean() / (TOLERANCE * verified.circle.radius + 1e-9)) ** 4
        share = expit(2 * (verified.landmark_present - PLAIN_VIEW)) * disagreement / (1 + disagreement)
        moves = share * gaps / picture.matrix.diagonal()[:2] * joints[:, 2:]
        moved: Floats = vertices + self._spread @ np.pad(moves, ((0, 0), (0, 1)))
        return moved
