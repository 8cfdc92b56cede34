"""Association: which object each hand handles, and at what depths they lie.

Each was posed in its own crop. Depth fusion (`geometry.depth`) makes their depths agree, which is right only if this
object is the thing in that hand. The size of the disagreement, its residual, tells whether it is.
"""

import math
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import expit

from handhold.arrays import Floats
from handhold.backends import Arrays
from handhold.geometry.depth import FusedDepths, fuse_depths
from handhold.geometry.vectors import lengths, mean_point
from handhold.pipeline.added import AddedFinder
from handhold.pipeline.batching import Steps, together
from handhold.pipeline.config import AssociationConfig, PipelineConfig
from handhold.pipeline.crops import Picture
from handhold.pipeline.detection import Detections, Locator, LocatorMaps
from handhold.pipeline.estimates import Hints
from handhold.pipeline.hand import RoughHand
from handhold.pipeline.object import ObjectFinder, RoughObject

_HAND_FIELDS = ("vertices", "depth_error", "reach", "reach_error", "features", "summary")
_OBJECT_FIELDS = ("number", "rotation", "translation", "depth_error", "features", "summary")


@dataclass(frozen=True)
class Association:
    """A hand and the known object that it handles, if any."""

    hand: RoughHand
    held: RoughObject | None
    shared_with: int | None = (
        None  # the place in the list of an earlier hand on the same object, which decides its pose
    )


def _fused_depths(hand: RoughHand, held: RoughObject) -> FusedDepths:
    range_ratio = math.hypot(*held.outputs["translation"]) / math.hypot(*mean_point(hand.joints))
    errors = hand.outputs["depth_error"], held.outputs["depth_error"], hand.outputs["reach_error"]
    return fuse_depths(np, range_ratio, hand.outputs["reach"], hand.view.tan, *map(float, errors))


def depth_residual(hand: RoughHand, held: RoughObject) -> float:
    """By how many standard deviations the object is too far for this hand; negative if it is too near."""
    return _residual(_fused_depths(hand, held))


def _residual(fused: FusedDepths) -> float:
    return float(fused.gap / math.sqrt(fused.variance))


def grasp_inputs(hand: RoughHand, held: RoughObject, is_small: bool, config: AssociationConfig) -> Arrays:
    """For the grasp stage. The reach gives way as far as the object may be a bystander, which is not pulled in.

    A hand that `is_small` looks farther away than it is, so its object may seem much too near.
    """
    inputs = {f"hand_{name}": hand.outputs[name] for name in _HAND_FIELDS}
    inputs |= {f"object_{name}": held.outputs[name] for name in _OBJECT_FIELDS}
    fused = _fused_depths(hand, held)
    explained = config.small_hand_residual if is_small else config.bystander_residual
    bystander = expit(config.bystander_slope * (abs(_residual(fused)) - explained))
    return inputs | {
        "hand_reach": np.array(hand.outputs["reach"] + bystander * fused.gap / hand.view.tan),
        "hand_tan": np.array(hand.view.tan),
        "object_tan": np.array(held.view.tan),
        "object_to_hand": hand.view.rotation @ held.view.rotation.T,
    }


class Associator:
    def __init__(self, locator: Locator, objects: ObjectFinder, added: AddedFinder, config: PipelineConfig) -> None:
        self._locator, self._objects, self._added = locator, objects, added
        self._config, self._naming = config.association, config.calibration.name

    def __call__(
        self, picture: Picture, detections: Detections, hands: list[RoughHand], hints: Hints
    ) -> Steps[list[Association]]:
        """Each hand with its object, the main hand first. The user's object and depth are that hand's."""
        added = yield from self._added.named(picture, hints.object_number, hands)
        if hints.object_number is not None and not (hints.side or hints.main_hand) and len(hands) > 1:
            named = (added or self._locator.read_object(detections.whole, None, hints.object_number)).circle
            holder = min(hands, key=lambda hand: float(lengths(hand.circle.centre - named.centre)))
            hands = [holder, *(hand for hand in hands if hand is not holder)]
        tasks = []
        for place, hand in enumerate(hands):
            maps = detections.zoomed if hand.verified.located else detections.whole
            own_hints = Hints(no_object=hints.no_object) if place else hints
            tasks.append(self._associate(picture, maps, hand, own_hints, None if place else added))
        return self.share_objects((yield from together(*tasks)))

    def object_alone(self, picture: Picture, maps: LocatorMaps, hints: Hints) -> Steps[RoughObject | None]:
        """Any known object, in a picture without hands."""
        added = yield from self._added.named(picture, hints.object_number, [])
        held = added or (yield from self._find_object(picture, maps, None, hints))
        return (yield from self._or_added(picture, None, held and self.accepted(None, held, hints), hints))

    def share_objects(self, associations: list[Association]) -> list[Association]:
        """Give each hand on one thing the first such hand's result for it."""
        shared = []
        for place, association in enumerate(associations):
            for earlier_place, earlier in enumerate(associations[:place]):
                if association.held and earlier.held and self._objects.same_object(association.held, earlier.held):
                    association = Association(association.hand, earlier.held, earlier_place)
                    break
            shared.append(association)
        return shared

    def accepted(self, hand: RoughHand | None, held: RoughObject, hints: Hints) -> RoughObject | None:
        """The object with the calibrated confidence in its name; None if that is low and no name was given."""
        if held.added:  # it has its own check, and the calibration was fitted before it was added
            return held
        evidence = dict(held.evidence)
        if hand:  # another thing's size would put it at another depth
            residual = min(abs(depth_residual(hand, held)), self._config.max_residual)
            evidence |= {"beside_hand": 1.0, "depth_surprise": residual}
        held = replace(held, evidence=evidence, confidence=self._naming.chance(evidence))
        return held if hints.object_number is not None or held.confidence >= self._naming.threshold else None

    def _associate(
        self, picture: Picture, maps: LocatorMaps, hand: RoughHand, hints: Hints, added: RoughObject | None
    ) -> Steps[Association]:
        """`added` is the hand's object if the user has named an added one, which is searched for only once."""
        held = added or (yield from self._find_object(picture, maps, hand, hints))
        if held and hints.wrist_depth:
            hand = self._resized(hand, held, hints.wrist_depth)
        if held and hints.object_number is None:
            held = yield from self._at_a_fitting_depth(picture, hand, held)
        held = held and self.accepted(hand, held, hints)
        return Association(hand, (yield from self._or_added(picture, hand, held, hints)))

    def _or_added(
        self, picture: Picture, hand: RoughHand | None, held: RoughObject | None, hints: Hints
    ) -> Steps[RoughObject | None]:
        """`held`, unless an added object is likelier, and near enough for the hand."""
        if hints.no_object or not hints.known_objects or hints.object_number is not None:
            return held
        added = yield from self._added.likeliest(picture, hand.circle if hand else None, held.confidence if held else 0)
        too_far = added and hand and depth_residual(hand, added) > self._config.max_residual
        return added if added and not too_far else held

    def _find_object(
        self, picture: Picture, maps: LocatorMaps, hand: RoughHand | None, hints: Hints
    ) -> Steps[RoughObject | None]:
        if hints.no_object:
            return None
        number, circle = hints.object_number, hand.circle if hand else None
        maps = yield from self._locator.zoom_in(picture, maps, lambda _: circle, number)
        return (yield from self._objects(picture, self._locator.read_object(maps, circle, number), number))

    def _depths_agree(self, hand: RoughHand, held: RoughObject) -> bool:
        return abs(depth_residual(hand, held)) < self._config.bystander_residual

    def _resized(self, hand: RoughHand, held: RoughObject, wrist_depth: float) -> RoughHand:
        """The hand, resized to lie at that depth if only then it fits the object: it is a child's, or a giant's."""
        factor = wrist_depth / hand.joints[0, 2]
        error = np.array(math.log(self._config.given_depth_error))
        outputs = hand.outputs | {"vertices": factor * hand.outputs["vertices"], "depth_error": error}
        resized = replace(hand, outputs=outputs, joints=factor * hand.joints)
        return resized if self._depths_agree(resized, held) and not self._depths_agree(hand, held) else hand

    def _at_a_fitting_depth(self, picture: Picture, hand: RoughHand, held: RoughObject) -> Steps[RoughObject | None]:
        """If the object's depth does not suit the hand, try its runner-up, and then another object beside the hand."""
        if self._depths_agree(hand, held):
            return held
        if held.runner_up and self._depths_agree(hand, held.runner_up):
            return held.runner_up
        located = yield from self._locator.another_object(picture, hand.circle, held.circle)
        other = yield from self._objects(picture, located, None)
        if other and other.number != held.number and self._depths_agree(hand, other):
            return other
        # Only one that is too far is dropped. One that is too near may be in a child's hand.
        return held if depth_residual(hand, held) < self._config.max_residual else None


def tilt_to_depth(
    vertices: Floats, regressor: Floats, depth: float, depth_error: float, joint_error: float, config: AssociationConfig
) -> Floats:
    """Turn a hand (778, 3) about its fingers, along the lines of sight, towards a given `depth` of its wrist.

    The miss is partly in the depth of the whole grasp and partly in the hand's tilt; this mends the tilt's share.
    Errors are expected sizes in metres.
    """
    joints, tilt_error = regressor @ vertices, config.tilt_share * joint_error
    miss, variance = depth - joints[0, 2], depth_error**2 + tilt_error**2
    share = tilt_error**2 / variance / (1 + (miss**2 / variance / config.max_tilt_residual**2) ** 2)
    fingers = joints[3::4].mean(0)
    arm = joints[0] - fingers
    levers = (vertices - fingers) @ arm / (arm @ arm)
    turned: Floats = vertices * (1 + share * miss * levers / vertices[:, 2])[:, None]
    return turned


def shift_to_depth(vertices: Floats, regressor: Floats, depth: float) -> Floats:
    """The shift (3,) along the line of sight that puts the wrist at `depth`."""
    centre = vertices.mean(0)
    shift: Floats = centre / centre[2] * (depth - regressor[0] @ vertices[:, 2])
    return shift
