"""How the hand stage's joints and the joint head's are weighed."""

from types import SimpleNamespace

import numpy as np
import pytest

from handhold.bundle.manifest import Bundle, shipped_folder
from handhold.pipeline.config import FusionConfig
from handhold.pipeline.fusion import JointFusion, Opinion

HAND = Bundle.open(shipped_folder()).hand
VERTICES = HAND.vertices + np.array([0, 0, 0.5])
JOINTS = HAND.regressor @ VERTICES
STAGE = SimpleNamespace(outputs={"joint_error": np.log(np.full(21, 0.01))})
INDEX_TIP, SURE, UNSURE = 8, 0.02, 0.2


def fused(gap, error):
    """The index fingertip's share of a `gap` across the view, and each joint's expected error."""
    other = JOINTS.copy()
    other[INDEX_TIP, 0] += gap
    result = JointFusion(HAND, FusionConfig())(
        STAGE, VERTICES, Opinion(other / np.linalg.norm(other.mean(0)), error), holding=True
    )
    moves = HAND.regressor @ result.vertices - JOINTS
    assert abs(np.delete(moves, INDEX_TIP, 0)).max() < 1e-3
    return moves[INDEX_TIP, 0] / gap, result.joint_errors


@pytest.mark.parametrize("error", [SURE, UNSURE])
def test_near_opinions_are_averaged(error):
    assert fused(0.003, error)[0] == pytest.approx(FusionConfig.agreed_share, abs=0.02)


def test_a_conflict_goes_to_the_head_only_if_it_is_sure_and_lowers_that_joints_confidence():
    (to_sure, errors), (to_unsure, _) = fused(0.07, SURE), fused(0.07, UNSURE)
    assert to_sure > 0.9 and to_unsure < 0.1
    assert errors.argmax() == INDEX_TIP and errors[INDEX_TIP] > 2 * np.median(errors)
