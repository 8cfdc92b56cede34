"""A real hand whose thumb touches each fingertip in turn. The frames are model-labelled."""

import numpy as np
import pytest

from handhold import Predictor
from handhold.geometry.skeleton import TIP_JOINTS
from handhold.video import Video
from support import SHARED
from support.shipped import shipped_backend

VIDEO = SHARED / "everyday/pinches.mp4"
FINGERS = ("index", "middle", "ring", "little")
TOUCHED = {320: "index", 350: None, 366: "middle", 421: "ring", 462: "little"}  # by frame
PINCH = 0.025  # metres between two tips, which lie inside their fingers

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not VIDEO.is_file(), reason="needs ../shared/everyday/pinches.mp4")]


@pytest.fixture(scope="module")
def frames():
    return dict(zip(TOUCHED, Video(VIDEO).pick(TOUCHED), strict=True))


@pytest.mark.parametrize(("number", "touched"), TOUCHED.items())
def test_the_thumb_touches_the_right_fingertip(frames, number, touched):
    thumb, *tips = Predictor(backend=shipped_backend()).predict(frames[number]).hand.joints[list(TIP_JOINTS)]
    gaps = np.linalg.norm(tips - thumb, axis=1)
    found = FINGERS[gaps.argmin()] if gaps.min() < PINCH else None
    assert found == touched, f"the tips are {np.round(1000 * gaps)} mm from the thumb's"
