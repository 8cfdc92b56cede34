"""Fuse two opinions on a hand's joints: the hand stage's mesh is bent towards the joint head's."""

import math
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from handhold.arrays import Floats
from handhold.bundle.hand_model import HandModel
from handhold.geometry.skeleton import WRIST
from handhold.geometry.transforms import MIRROR
from handhold.geometry.vectors import lengths
from handhold.modeling.compact.config import VERIFIER_MARGIN
from handhold.pipeline.batching import Steps, together
from handhold.pipeline.config import FusionConfig, LargeConfig
from handhold.pipeline.crops import NEVER_ZERO, Picture, View, knuckle_direction
from handhold.pipeline.detection import Look, look_at
from handhold.pipeline.hand import RoughHand
from handhold.pipeline.large import views_like


class Opinion(NamedTuple):
    """The joint head's answer for one hand."""

    joints: Floats  # (21, 3) in the picture's camera, with their mean at a distance of 1
    error: float  # their mean expected error across the view, in half sides of its crop


class Fused(NamedTuple):
    vertices: Floats  # (778, 3) in the picture's camera
    joint_errors: Floats  # (21,) expected, from the wrist, in metres


def _read(look: Look, left: bool) -> Opinion:
    view, shown_as_right = look.view, int(left == look.view.mirrored)
    joints = view.from_crop(look.outputs["points"][shown_as_right].astype(float), 1) @ view.rotation
    error = float(np.exp(look.outputs["point_errors"][shown_as_right, :, 0]).mean())
    return Opinion(joints / lengths(joints.mean(0)), error)


class JointFusion:
    def __init__(self, hand: HandModel, config: FusionConfig, large: LargeConfig | None = None) -> None:
        self._large = large
        self._regressor, self._spread, self._config = hand.regressor.astype(float), hand.joint_spread, config

    def second_opinion(self, picture: Picture, hand: RoughHand) -> Steps[Opinion]:
        """From the verifier's looks at this hand. If all were on poor crops, also from a better one, in a mirror.

        The large model has the time to average over several good crops and their mirror images.
        """
        config, looks, down = self._config, hand.verified.looks, knuckle_direction(hand.places) + NEVER_ZERO
        view = picture.view_of(hand.circle, VERIFIER_MARGIN, down, not looks[-1].view.mirrored)
        good = [self._is_near(look.view, view) for look in looks]
        views = [] if any(good) else [view]
        if self._large:
            views = [*views_like(view, self._large), *views_like(View(MIRROR @ view.rotation, view.tan), self._large)]
        looks = looks + (yield from together(*(look_at(picture, one) for one in views)))
        joints, errors = map(np.array, zip(*(_read(look, hand.left) for look in looks), strict=True))
        weights = np.where(good + [True] * len(views), 1, config.poor_crop_odds) * errors**-config.trust_power
        weights /= weights.sum()
        return Opinion(np.tensordot(weights, joints, 1), float(weights @ errors))

    def _is_near(self, seen: View, best: View) -> bool:
        offset = float(lengths(best.rotation[2] - seen.rotation[2])) / best.tan * VERIFIER_MARGIN
        upright = best.rotation[1] @ seen.rotation[1] > self._config.upright_cosine
        return bool(upright and max(offset, abs(math.log(seen.tan / best.tan))) < self._config.recrop_distance)

    def __call__(self, hand: RoughHand, vertices: Floats, opinion: Opinion, holding: bool) -> Fused:
        """Bend `vertices` (778, 3), in the picture's camera. The hand keeps its distance.

        Where the two nearly agree, they count alike. Where they differ much, one is wrong, and a mean would be too:
        the one that expects the larger error gives way.
        """
        config, own = self._config, self._regressor @ vertices
        own_errors = np.exp(hand.outputs["joint_error"].astype(float))
        gaps = opinion.joints * lengths(own.mean(0)) - own
        conflict = expit(config.conflict_power * np.log(lengths(gaps) / config.conflict_gap + NEVER_ZERO))
        trust = expit(config.trust_power * np.log(own_errors.mean() / (config.half_side * opinion.error)))
        shares = config.agreed_share + conflict * (trust - config.agreed_share)
        shares[WRIST] *= 1 if holding else config.empty_wrist_share
        errors = np.hypot(own_errors, config.error_share * lengths(gaps - gaps[WRIST]))
        return Fused(vertices + self._spread @ (shares[:, None] * gaps), errors)
