"""Fuse two opinions on a hand's joints: the hand stage's mesh is bent towards the joint head's."""

import math
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from handhold.arrays import Floats
from handhold.backends import Arrays
from handhold.bundle.hand_model import HandModel
from handhold.geometry.skeleton import WRIST
from handhold.geometry.transforms import MIRROR
from handhold.geometry.vectors import lengths
from handhold.modeling.compact.config import VERIFIER_MARGIN, VERIFIER_SIZE
from handhold.pipeline.batching import Steps, ask, together
from handhold.pipeline.config import FusionConfig, LargeConfig
from handhold.pipeline.crops import NEVER_ZERO, Picture, View, knuckle_direction
from handhold.pipeline.hand import RoughHand
from handhold.pipeline.large import views_like


class Opinion(NamedTuple):
    """The joint head's answer for one hand."""

    joints: Floats  # (21, 3) in the picture's camera, with their mean at a distance of 1
    error: float  # their mean expected error across the view, in half sides of its crop


class Fused(NamedTuple):
    vertices: Floats  # (778, 3) in the picture's camera
    joint_errors: Floats  # (21,) expected, from the wrist, in metres


def _read(view: View, outputs: Arrays, left: bool) -> Opinion:
    shown_as_right = int(left == view.mirrored)
    joints = view.from_crop(outputs["points"][shown_as_right].astype(float), 1) @ view.rotation
    error = float(np.exp(outputs["point_errors"][shown_as_right, :, 0]).mean())
    return Opinion(joints / lengths(joints.mean(0)), error)


def _opinion(picture: Picture, view: View, left: bool) -> Steps[Opinion]:
    return _read(view, (yield from ask("verify", {"image": picture.crop(view, VERIFIER_SIZE)})), left)


class JointFusion:
    def __init__(self, hand: HandModel, config: FusionConfig, large: LargeConfig | None = None) -> None:
        self._large = large
        self._regressor, self._spread, self._config = hand.regressor.astype(float), hand.joint_spread, config

    def second_opinion(self, picture: Picture, hand: RoughHand) -> Steps[Opinion]:
        """From the verifier's run on this hand. If its crop was a poor one, also from a better one, in a mirror.

        The large model has the time to average over several good crops and their mirror images.
        """
        config, seen = self._config, hand.verified.view
        first, down = _read(seen, hand.verified.outputs, hand.left), knuckle_direction(hand.places) + NEVER_ZERO
        view = picture.view_of(hand.circle, VERIFIER_MARGIN, down, not seen.mirrored)
        if self._large:
            views = [*views_like(view, self._large), *views_like(View(MIRROR @ view.rotation, view.tan), self._large)]
            opinions: list[Opinion] = yield from together(*(_opinion(picture, one, hand.left) for one in views))
            joints, errors = map(np.array, zip(*opinions, strict=True))
            weights = errors**-config.trust_power
            return Opinion(np.average(joints, 0, weights), float(np.average(errors, 0, weights)))
        offset = lengths(view.rotation[2] - seen.rotation[2]) / view.tan * VERIFIER_MARGIN
        upright = view.rotation[1] @ seen.rotation[1] > config.upright_cosine
        if upright and max(float(offset), abs(math.log(seen.tan / view.tan))) < config.recrop_distance:
            return first
        second = yield from _opinion(picture, view, hand.left)
        odds = config.poor_crop_odds * (second.error / first.error) ** config.trust_power
        share = odds / (odds + 1)
        joints = second.joints + share * (first.joints - second.joints)
        return Opinion(joints, second.error + share * (first.error - second.error))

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
