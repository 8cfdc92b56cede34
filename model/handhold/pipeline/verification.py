"""Check each candidate for a hand on its own crop, which also gives its side and a better circle."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import expit

from handhold.arrays import Floats
from handhold.modeling.compact.config import VERIFIER_MARGIN, VERIFIER_SIZE
from handhold.pipeline.batching import Steps, ask
from handhold.pipeline.crops import Circle, Picture, knuckle_direction
from handhold.pipeline.detection import LIKELY, SAME_HAND, Candidate
from handhold.pipeline.localization import LocatedHand

HOPELESS, SURE = -3.0, 3.0  # logits of presence; between them, the verifier looks again in a mirror
DETECTOR_WEIGHT, GRASP_WEIGHT = 3.0, 1.5  # of their logits in a rank, where the verifier's weighs 1
SIDE_WEIGHT = 2.0  # of the verifier's side for a hand in plain view, where the locator's weighs 1
PART = 0.6  # a candidate that lies so far within the locator's hand is what shows of it
AGREED = 0.6  # the overlap at which the locator's circle and the verifier's say the same


@dataclass(frozen=True)
class Verified:
    """In pixels of the picture. Scores are logits."""

    candidate: Candidate
    located: LocatedHand | None  # if the locator saw the same hand
    present: float
    landmark_present: float
    right: float
    joints: Floats  # (21, 2)

    @cached_property
    def circle(self) -> Circle:
        return Circle.around(self.joints)

    @property
    def rank(self) -> float:
        """A rough logit of presence, before the hand's stage has run."""
        grasp = self.located.score if self.located and self.located.sure_grasp else 0
        return self.present + DETECTOR_WEIGHT * self.candidate.score + GRASP_WEIGHT * grasp

    @property
    def side(self) -> float:
        """That it is a right hand. The verifier's word counts as far as its landmark network sees a hand at all."""
        trust = SIDE_WEIGHT * float(expit(self.landmark_present / 2))
        return trust * self.right + (self.located.right if self.located else 0)

    @property
    def aim(self) -> tuple[Circle, Floats]:
        """The circle and direction for the hand's crop. Of a mostly hidden hand, the verifier sees only what shows."""
        if located := self.located:
            agreed = located.circle.overlap(self.circle) > (SAME_HAND if located.sure_grasp else AGREED)
            if agreed or (located.sure_grasp and self.landmark_present < 0):
                return located.circle, located.direction
        return self.circle, knuckle_direction(self.joints)


def with_located(candidates: list[Candidate], located: LocatedHand) -> list[tuple[Candidate, LocatedHand | None]]:
    """Each candidate, with the locator's hand if it is the same one. If none is, that hand is one more.

    The locator takes faces for hands, but is right about a sure grasp. Beside that,
    unlikely candidates are dropped, and so are fragments of it, such as fingertips on the object's far side.
    """
    if not located.sure_grasp:
        same = next((c for c in candidates if c.circle.overlap(located.circle) > SAME_HAND), None)
        pairs = [(c, located if c is same and located.score > 0 else None) for c in candidates]
        return [*pairs, (located.candidate, located)] if same is None and located.score > 0 else pairs
    parts = [c for c in candidates if c.circle.nesting(located.circle) > PART]
    same = next(iter(parts), located.candidate)
    dropped = [same, *(c for c in parts if c.circle.radius < located.circle.radius / 2)]
    others = [c for c in candidates if expit(c.score) > LIKELY and all(c is not one for one in dropped)]
    return [(same, located), *((other, None) for other in others)]


def verify(picture: Picture, candidate: Candidate, located: LocatedHand | None) -> Steps[Verified]:
    circle, direction, scores = candidate.circle, candidate.direction, []
    for mirrored in (False, True):
        view = picture.look_at(circle, VERIFIER_MARGIN, direction + 1e-9, mirrored)
        verdict = yield from ask("verify", {"image": picture.crop(view, VERIFIER_SIZE)})
        scores.append([verdict["present"], verdict["landmark_present"], verdict["right"] * (-1 if mirrored else 1)])
        joints = picture.unproject(view, verdict["joints"])
        if not HOPELESS < verdict["present"] < SURE or (located and located.sure_grasp):
            break
        circle, direction = Circle.around(joints), knuckle_direction(joints)
    present, landmark_present, right = np.mean(scores, 0).tolist()
    return Verified(candidate, located, present, landmark_present, right, joints)
