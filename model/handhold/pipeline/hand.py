"""The hands' meshes."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.special import expit

from handhold.arrays import Floats
from handhold.backends import Arrays
from handhold.bundle.hand_model import HandModel
from handhold.geometry.skeleton import BONE_JOINTS, PARENTS, skinned
from handhold.geometry.transforms import MIRROR, nearest_rotation
from handhold.geometry.vectors import lengths
from handhold.modeling.compact.config import HAND_MARGIN, HAND_SIZE, WRONG_SIDE_SHARE
from handhold.pipeline.batching import Steps, ask, together
from handhold.pipeline.config import Evidence, Logistic
from handhold.pipeline.crops import Circle, Picture, View, knuckle_direction
from handhold.pipeline.detection import NESTED, Candidate, LocatedHand, Verified, detect_in, verify, with_located
from handhold.pipeline.estimates import Hints
from handhold.results import Side

_SIDE_BIAS = np.log((1 - WRONG_SIDE_SHARE) / WRONG_SIDE_SHARE)
RECROP = 0.22  # a crop this far from its result (`Circle.distance`) is taken again
SURE_SIDE = 4  # below this logit, the other side is tried too
LEAST_RADIUS = 0.055  # metres; a crop is never tighter than a fist
PLAUSIBLE = -0.5  # the `Verified.rank` below which the hand's stage is not run
SAME_JOINTS = 0.55  # radii; two results whose joints are on average nearer than this are of one hand
SPARE = 2  # candidates beyond `max_hands` that go to the hand's stage, which may reject some
MOST_LOGIT = 8.0  # beyond which a network's certainty says no more


@dataclass(frozen=True)
class RoughHand:
    """The hand's stage's answer for one crop."""

    verified: Verified
    view: View
    outputs: Arrays
    left: bool
    joints: Floats  # (21, 3) in the picture's camera
    places: Floats  # (21, 2) their pixels
    circle: Circle  # around them

    @property
    def side_score(self) -> float:
        """That the crop was mirrored the right way. A hand of the wrong side also leaves its joints less certain."""
        return float(self.outputs["right"] / 2 - 5 * self.outputs["joint_error"].mean())

    @cached_property
    def evidence(self) -> Evidence:
        """That this is a hand. The verifier and the hand's stage seldom agree on the joints of what is none."""
        verified = self.verified
        logits = {
            "detector": verified.candidate.score,
            "locator": verified.located.score if verified.located else 0,
            "sure_grasp": bool(verified.located and verified.located.sure_grasp),
            "verifier": verified.present,
            "landmark_network": verified.landmark_present,
            "hand_stage": self.outputs["present"],
        }
        return {name: min(max(float(value), -MOST_LOGIT), MOST_LOGIT) for name, value in logits.items()} | {
            "joint_error": float(self.outputs["joint_error"].mean()),
            "disagreement": float(np.log(0.05 + lengths(self.places - verified.joints).mean() / self.circle.radius)),
        }

    def repeats(self, other: "RoughHand") -> bool:
        gap = lengths(self.places - other.places).mean() / max(self.circle.radius, other.circle.radius)
        return self.circle.nesting(other.circle) > NESTED or bool(gap < SAME_JOINTS)


class HandFinder:
    """`presence` says from a hand's evidence whether it is one."""

    def __init__(self, regressor: Floats, presence: Logistic) -> None:
        self._regressor, self._presence = regressor, presence

    def confidence(self, hand: RoughHand) -> float:
        return self._presence.chance(hand.evidence)

    def __call__(
        self, picture: Picture, candidates: list[Candidate], located: LocatedHand, hints: Hints
    ) -> Steps[list[RoughHand]]:
        """The main hand, and then the others with the most confident first. All of them run side by side."""
        hands: list[RoughHand] = []
        if hints.main_hand:
            pointed_out = yield from verify(picture, (yield from detect_in(picture, hints.main_hand)), None)
            hands.append((yield from self._estimate(picture, pointed_out, hints.side)))
            if hints.max_hands == 1:
                return hands
        verified = yield from together(*(verify(picture, *pair) for pair in with_located(candidates, located)))
        verified.sort(key=lambda one: -one.rank)
        plausible: list[Verified] = []
        for one in verified:
            if one.rank > PLAUSIBLE and all(one.circle.nesting(kept.circle) < NESTED for kept in plausible):
                plausible.append(one)
        plausible = plausible if hints.side else plausible[: hints.max_hands + SPARE]
        rough = yield from together(*(self._estimate(picture, one, None) for one in plausible))
        for hand in sorted(rough, key=self.confidence, reverse=True):
            if self.confidence(hand) >= self._presence.threshold and not any(map(hand.repeats, hands)):
                hands.append(hand)
        if hints.side and not hints.main_hand:
            hands = yield from self._led_by(hints.side, picture, hands, verified, located)
        return hands[: hints.max_hands]

    def _led_by(
        self, side: Side, picture: Picture, hands: list[RoughHand], verified: list[Verified], located: LocatedHand
    ) -> Steps[list[RoughHand]]:
        """With a hand of `side` first. If none is seen, the best hand is one; if there is no hand, the best guess."""
        for hand in hands:
            if hand.left == (side == "left"):
                return [hand, *(other for other in hands if other is not hand)]
        best = hands[0].verified if hands else next(iter(verified), None)
        best = best or (yield from verify(picture, located.candidate, None))
        return [(yield from self._estimate(picture, best, side)), *hands[1:]]

    def _run(self, picture: Picture, verified: Verified, circle: Circle, down: Floats, left: bool) -> Steps[RoughHand]:
        view = picture.view_of(circle, HAND_MARGIN, down + 1e-9, left)
        outputs = yield from ask("hand", {"image": picture.crop(view, HAND_SIZE), "tan": np.array(view.tan)})
        joints = self._regressor @ outputs["vertices"] @ view.rotation
        around = Circle.around(places := picture.project(joints))
        radius = max(around.radius, LEAST_RADIUS * picture.matrix[0, 0] / joints[:, 2].mean())
        return RoughHand(verified, view, outputs, left, joints, places, replace(around, radius=radius))

    def _estimate(self, picture: Picture, verified: Verified, side: Side | None) -> Steps[RoughHand]:
        """Run the hand's stage; again where the side is in doubt, or the crop was a poor one."""
        circle, down = verified.aim
        best = yield from self._run(picture, verified, circle, down, side == "left" if side else verified.side < 0)
        head_start = abs(verified.side) / 2
        if side is None and best.outputs["right"] - _SIDE_BIAS + head_start < SURE_SIDE:
            other = yield from self._run(picture, verified, circle, down, not best.left)
            if other.side_score - best.side_score > head_start:
                best = other
        length = lengths(pointing := knuckle_direction(best.places))
        askew = length > 0.5 * best.circle.radius and best.view.rotation[1, :2] @ pointing < 0.8 * length
        if askew or best.circle.distance(circle) > RECROP:
            best = yield from self._run(picture, verified, best.circle, pointing, best.left)
        return best


NEAR = 0.02  # metres from its true place, measured from the wrist, within which a joint counts as right


def chance_near(expected: Floats) -> Floats:
    """That errors are below `NEAR`, given their expected sizes."""
    return np.asarray(1 - np.exp(-NEAR / expected.astype(float)))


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


_PARENTS = np.array([bone - 1 if bone % 3 != 1 and bone else 0 for bone in range(16)])  # of the bones


class HandFit:
    """Where the network is unsure it averages poses, which shortens and thins fingers. This undoes that."""

    PLAY = 0.08  # by how much a bone's length may differ from its share of the hand

    def __init__(self, hand: HandModel) -> None:
        self._rest, self._weights = hand.vertices.astype(float), hand.weights.astype(float)
        self._shares = (self._weights**3 / (self._weights**3).sum(0)).T
        centres, regressor = self._shares @ self._rest, hand.regressor.astype(float)
        self._arms = self._shares[..., None] * (self._rest - centres[:, None])
        self._to_bones = regressor - regressor[list(PARENTS)]
        self._length = lengths(self._to_bones @ self._rest).sum()
        self._pivots = (regressor[list(BONE_JOINTS)] @ self._rest)[..., None]
        self._from_centres, self._spans = self._pivots - centres[..., None], self._pivots - self._pivots[_PARENTS]

    def __call__(self, vertices: Floats, left: bool) -> Floats:
        """The nearest possible hand (778, 3) to `vertices`."""
        return self._right(vertices @ MIRROR) @ MIRROR if left else self._right(vertices)

    def _right(self, vertices: Floats) -> Floats:
        size = lengths(self._to_bones @ vertices).sum() / self._length
        linear = size * nearest_rotation(vertices.T @ self._arms)
        # Place each bone on its own vertices, then pull the chain together.
        starts = self._shares @ vertices + (linear @ self._from_centres)[..., 0]
        spans = (linear[_PARENTS] @ self._spans)[..., 0]
        play = self.PLAY * lengths(spans)
        for link in range(3):
            bones = slice(1 + link, 16, 3)
            slip = starts[bones] - starts[_PARENTS[bones]] - spans[bones]
            starts[bones] -= slip * (1 - play[bones] / np.maximum(play[bones], lengths(slip)))[:, None]
        maps = np.concatenate([linear, starts[..., None] - linear @ self._pivots], 2)
        return skinned(self._rest, self._weights, maps)
