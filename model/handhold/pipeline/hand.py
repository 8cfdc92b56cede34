"""The hands' meshes: run the hand stage on each verified candidate, and keep the real hands."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from handhold.arrays import Floats
from handhold.backends import Arrays
from handhold.bundle.hand_model import HandModel
from handhold.geometry.vectors import lengths
from handhold.modeling.compact.config import HAND_MARGIN, HAND_SIZE
from handhold.modeling.large.config import INPUT_SIZE
from handhold.pipeline.batching import Steps, ask, together
from handhold.pipeline.config import Evidence, HandConfig, LargeConfig, PipelineConfig
from handhold.pipeline.crops import NEVER_ZERO, Circle, Picture, View, knuckle_direction
from handhold.pipeline.detection import Candidate, Detections, Detector, LocatedHand, Verified, Verifier
from handhold.pipeline.estimates import Hints
from handhold.pipeline.large import ask_large, joined_hand, views_like
from handhold.results import Side


@dataclass(frozen=True)
class PosedHand:
    """The hand stage's answer for one crop."""

    view: View
    outputs: Arrays
    left: bool
    joints: Floats  # (21, 3) in the picture's camera
    places: Floats  # (21, 2) their pixels
    circle: Circle  # around them


@dataclass(frozen=True)
class RoughHand(PosedHand):
    """The same, with the verifier's word on it."""

    verified: Verified
    evidence: Evidence  # that it is a hand
    confidence: float  # the chance of that


class HandFinder:
    """Runs the `hand` graph."""

    def __init__(self, hand: HandModel, config: PipelineConfig) -> None:
        self._regressor, self._spread = hand.regressor.astype(float), hand.joint_spread
        self._config, self._presence = config.hand, config.calibration.hand
        self._detector, self._verifier = Detector(config.detection, large=config.large is not None), Verifier(config)
        self._large, self._min_rank = config.large, (config.large or config.hand).min_rank
        self._part_nesting, self._decided_side = config.detection.part_nesting, config.verification.decided_side_logit

    def __call__(self, picture: Picture, detections: Detections, hints: Hints) -> Steps[list[RoughHand]]:
        """The main hand, and then the others with the most confident first. All of them run side by side."""
        hands: list[RoughHand] = []
        if hints.main_hand:
            candidate = yield from self._detector.inside(picture, hints.main_hand)
            pointed_out = yield from self._verifier(picture, candidate)
            hands.append((yield from self.estimate(picture, pointed_out, hints.side)))
            if hints.max_hands == 1:
                return hands
        proposals = self._verifier.matched(detections.candidates, detections.located)
        if self._verifier.is_lone_grasp(proposals):
            hand = yield from self._grasping(picture, proposals[0][0], detections.located)
            verified = [hand.verified]
            rough = [hand] if self._plausible(verified, hints) else []
        else:
            verified = yield from self._verifier.ranked(picture, proposals)
            rough = yield from together(*(self.estimate(picture, one) for one in self._plausible(verified, hints)))
        for hand in sorted(rough, key=lambda one: one.confidence, reverse=True):
            if hand.confidence >= self._presence.threshold and not any(self.same_hand(hand, kept) for kept in hands):
                hands.append(hand)
        if hints.side and not hints.main_hand:
            hands = yield from self._side_first(hints.side, picture, hands, verified, detections)
        return hands[: hints.max_hands]

    def estimate(self, picture: Picture, verified: Verified, side: Side | None = None) -> Steps[RoughHand]:
        """Run the hand stage; again where the side is in doubt, or the crop was a poor one."""
        circle, down = self._verifier.hand_crop(verified)
        run = partial(self._run, picture, circle, down)
        best = yield from run(side == "left" if side else verified.right < 0)
        best = best if side else (yield from self._either_side(best, run, verified))
        best = yield from self._well_cropped(picture, best, circle)
        return (yield from self._finished(picture, best, verified, keeps_side=side is not None))

    def _grasping(self, picture: Picture, candidate: Candidate, located: LocatedHand) -> Steps[RoughHand]:
        """The locator's hand of a confident grasp. The verifier comes last, so that one good crop is all it needs."""
        hand = yield from self._run(picture, located.circle, located.candidate.direction, located.right < 0)
        hand = yield from self._well_cropped(picture, hand, located.circle)
        posed = replace(candidate, circle=hand.circle, direction=knuckle_direction(hand.places))
        verified = yield from self._verifier(picture, posed, located)
        best = yield from self._either_side(hand, partial(self._run, picture, posed.circle, posed.direction), verified)
        best = best if best is hand else (yield from self._well_cropped(picture, best, hand.circle))
        return (yield from self._finished(picture, best, verified, keeps_side=False))

    def follow(
        self, picture: Picture, candidate: Candidate, located: LocatedHand | None, left: bool
    ) -> Steps[RoughHand]:
        """The same for a hand whose place and side are known, so that the verifier can run beside the hand stage."""
        posing = self._run(picture, candidate.circle, candidate.direction, left)
        verified, hand = yield from together(self._verifier(picture, candidate, located, keeps_side=True), posing)
        hand = yield from self._well_cropped(picture, hand, candidate.circle)
        return (yield from self._finished(picture, hand, verified, keeps_side=True))

    def _either_side(
        self, first: PosedHand, run: Callable[[bool], Steps[PosedHand]], verified: Verified
    ) -> Steps[PosedHand]:
        """`first`, or `run` for the other side if its own is in doubt and the other is likelier."""
        head_start = -verified.right if first.left else verified.right
        if head_start >= self._decided_side:
            return first
        other = yield from run(not first.left)
        return other if self._side_score(other) - self._side_score(first) > head_start else first

    def _well_cropped(self, picture: Picture, best: PosedHand, circle: Circle) -> Steps[PosedHand]:
        """`best`, or a second run if it lies askew in its crop or far from `circle`, which that was cut around."""
        config, direction = self._config, knuckle_direction(best.places)
        length = lengths(direction)
        has_direction = length > config.min_direction_length * best.circle.radius
        askew = has_direction and best.view.rotation[1, :2] @ direction < config.upright_cosine * length
        if askew or best.circle.distance(circle) > config.recrop_distance:
            best = yield from self._run(picture, best.circle, direction, best.left)
        return best

    def _finished(self, picture: Picture, hand: PosedHand, verified: Verified, keeps_side: bool) -> Steps[RoughHand]:
        """With its confidence. The large head is slow, so it runs only now that the hand stage has a good crop."""
        if self._large:
            run = partial(self._run, picture, hand.circle, knuckle_direction(hand.places), large=self._large)
            hand = yield from run(hand.left)
            hand = hand if keeps_side else (yield from self._either_side(hand, run, verified))
        gap = float(lengths(hand.places - verified.joints).mean()) / hand.circle.radius
        evidence = self._evidence(verified, hand.outputs, gap)
        return RoughHand(**vars(hand), verified=verified, evidence=evidence, confidence=self._presence.chance(evidence))

    def _averaged(self, picture: Picture, view: View, config: LargeConfig) -> Steps[Arrays]:
        """The hand stage's outputs for `view`, with the mean of its meshes for views like that."""
        views = [view, *views_like(view, config)]
        answers: list[Arrays] = yield from together(*(self._infer(picture, one) for one in views))
        mean = np.mean([answer["vertices"] @ one.rotation for answer, one in zip(answers, views, strict=True)], 0)
        return answers[0] | {"vertices": mean @ view.rotation.T, "right": np.mean([one["right"] for one in answers], 0)}

    def _run(
        self, picture: Picture, circle: Circle, down: Floats, left: bool, large: LargeConfig | None = None
    ) -> Steps[PosedHand]:
        """The hand stage, once, on a crop of `circle` in which the direction `down` (2,) points down."""
        view = picture.view_of(circle, HAND_MARGIN, down + NEVER_ZERO, left)
        outputs = yield from (self._averaged(picture, view, large) if large else self._infer(picture, view))
        if large:
            second = yield from ask_large("large_hand", picture.crop(view, INPUT_SIZE), {"tan": np.array(view.tan)})
            outputs = joined_hand(outputs, second, self._regressor, self._spread, large)
        joints = self._regressor @ outputs["vertices"] @ view.rotation
        return PosedHand(view, outputs, left, joints, picture.project(joints), self.circle_around(picture, joints))

    def _infer(self, picture: Picture, view: View) -> Steps[Arrays]:
        return ask("hand", {"image": picture.crop(view, HAND_SIZE), "tan": np.array(view.tan)})

    def circle_around(self, picture: Picture, joints: Floats) -> Circle:
        """For joints (21, 3) in the picture's camera."""
        around = Circle.around(picture.project(joints))
        least = self._config.min_radius * picture.matrix[0, 0] / joints[:, 2].mean()
        return Circle(around.centre, max(around.radius, least))

    def same_hand(self, one: RoughHand, other: RoughHand) -> bool:
        return self._is_part(one.circle, other.circle, one.verified, other.verified) or self.same_joints(one, other)

    def same_joints(self, one: RoughHand, other: RoughHand) -> bool:
        config, is_pair = self._config, self._is_pair(one.verified, other.verified)
        gap = lengths(one.places - other.places).mean() / max(one.circle.radius, other.circle.radius)
        return bool(gap < (config.pair_joints_distance if is_pair else config.same_joints_distance))

    def _is_pair(self, one: Verified, other: Verified) -> bool:
        """Whether they are surely a left and a right hand, which overlap when they are clasped."""
        return one.right * other.right < 0 and min(abs(one.right), abs(other.right)) >= self._decided_side

    def _is_part(self, circle: Circle, around: Circle, one: Verified, other: Verified) -> bool:
        return circle.nesting(around) > self._part_nesting and not self._is_pair(one, other)

    def _plausible(self, verified: list[Verified], hints: Hints) -> list[Verified]:
        """Those worth a run of the hand stage. A given side may be that of any of them."""
        kept: list[Verified] = []
        for one in verified:
            is_part = any(self._is_part(one.circle, better.circle, one, better) for better in kept)
            if one.rank > self._min_rank and not is_part:
                kept.append(one)
        return kept if hints.side else kept[: hints.max_hands + self._config.spare_candidates]

    def _side_first(
        self, side: Side, picture: Picture, hands: list[RoughHand], verified: list[Verified], detections: Detections
    ) -> Steps[list[RoughHand]]:
        """With a hand of `side` first. If none is seen, the best hand is one; if there is no hand, the best guess."""
        for hand in hands:
            if hand.left == (side == "left"):
                return [hand, *(other for other in hands if other is not hand)]
        best = hands[0].verified if hands else next(iter(verified), None)
        best = best or (yield from self._verifier(picture, detections.located.candidate))
        return [(yield from self.estimate(picture, best, side)), *hands[1:]]

    def _side_score(self, hand: PosedHand) -> float:
        """That its crop was mirrored the right way."""
        config, outputs = self._config, hand.outputs
        error = outputs["joint_error"].mean()
        return float(config.side_logit_weight * outputs["right"] - config.side_error_weight * error)

    def _evidence(self, verified: Verified, outputs: Arrays, joint_gap: float) -> Evidence:
        """The verifier and the hand stage seldom agree on the joints (`joint_gap`, in radii) of what is no hand."""
        located, limit = verified.located, self._config.max_evidence_logit
        logits = {
            "detector": verified.candidate.score,
            "locator": located.score if located else 0,
            "sure_grasp": bool(located and located.confident_grasp),
            "verifier": verified.present,
            "landmark_network": verified.landmark_present,
            "hand_stage": outputs["present"],
        } | ({"large_head": outputs["large_present"]} if "large_present" in outputs else {})
        return {name: min(max(float(value), -limit), limit) for name, value in logits.items()} | {
            "joint_error": float(outputs["joint_error"].mean()),
            "disagreement": float(np.log(self._config.disagreement_floor + joint_gap)),
        }


def joint_confidence(expected_errors: Floats, config: HandConfig) -> Floats:
    """The chance that each joint is right, given the size of its error in metres that the hand stage expects."""
    return np.asarray(1 - np.exp(-config.right_joint_error / (config.photograph_error * expected_errors)))
