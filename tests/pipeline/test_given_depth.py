"""What a given `wrist_depth` does to a known object."""

import numpy as np
import pytest

from handhold import Predictor
from support.doubts import looking_farther
from support.example import IMAGE, TRUTH
from support.shipped import shipped_backend

FARTHER = 1.5  # so far that the hand is clear of an object which stays


class Touching:
    """The shipped graphs, with a chosen logit for whether the hand touches its object."""

    name, device, precision, lane = "onnx", "cpu", "float32", None

    def __init__(self, logit):
        self.logit = np.float32(logit)

    def run(self, requests):
        return [one | {"touching": self.logit} if "touching" in one else one for one in shipped_backend().run(requests)]


@pytest.mark.parametrize(("logit", "calibrated", "factor"), [(-1, True, 1), (-1, False, FARTHER), (5, True, FARTHER)])
def test_it_moves_with_the_hand_unless_it_lies_apart_before_a_calibrated_camera(logit, calibrated, factor):
    predictor = Predictor(backend=Touching(logit))
    options = {"intrinsics": TRUTH["intrinsics"]} if calibrated else {}
    before = predictor.predict(IMAGE, **options)
    after = predictor.predict(IMAGE, wrist_depth=FARTHER * before.hand.joints[0, 2], **options)
    assert after.object.translation[2] / before.object.translation[2] == pytest.approx(factor, rel=0.06)


@pytest.mark.parametrize(("miss", "is_pulled_in"), [(1.05, True), (1.2, False)])
def test_a_depth_that_only_nearly_suits_an_object_does_not_pull_it_in(monkeypatch, miss, is_pulled_in):
    looking_farther(monkeypatch, 1.5, holding=-5)
    depth = miss * TRUTH["joints"][0][2]
    result = Predictor(backend=shipped_backend()).predict(IMAGE, intrinsics=TRUTH["intrinsics"], wrist_depth=depth)
    assert (result.contact.area > 1e-3) == is_pulled_in
    assert result.object.translation[2] == pytest.approx(TRUTH["translation"][2], rel=0.06)
