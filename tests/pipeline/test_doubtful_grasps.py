"""Where depths cannot tell a grasp from a reach, the look of the hand decides."""

import pytest

from handhold import Predictor
from handhold.backends import WatchedBackend
from support.doubts import looking_farther
from support.example import IMAGE, TRUTH
from support.shipped import shipped_backend

CHILD = 1.35  # times as far away as it is


def predict(backend=None):
    return Predictor(backend=backend or shipped_backend()).predict(IMAGE, intrinsics=TRUTH["intrinsics"])


def test_a_small_hand_is_brought_to_what_it_holds(monkeypatch):
    looking_farther(monkeypatch, CHILD)
    result = predict()
    assert result.contact.in_contact and result.contact.max_penetration < 0.01
    assert result.hand.joints[0, 2] == pytest.approx(TRUTH["joints"][0][2], rel=0.08)


def test_an_empty_hand_stays_behind_a_bystander(monkeypatch):
    looking_farther(monkeypatch, 1.5, holding=-5)
    result = predict()
    assert result.contact.min_distance > 0.05
    assert result.object.translation[2] == pytest.approx(TRUTH["translation"][2], rel=0.04)


def test_a_clear_grasp_costs_one_run_of_each_network():
    graphs = []
    predict(WatchedBackend(shipped_backend(), lambda requests, _: graphs.extend(graph for graph, _ in requests)))
    assert sorted(graphs) == ["detect", "grasp", "hand", "locate", "object", "verify"]
