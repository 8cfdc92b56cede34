"""Things without a name, with the shipped model. `object=unknown` makes one of the example's bottle."""

from dataclasses import replace

import numpy as np
import pytest
import trimesh

from handhold import Predictor
from handhold.evaluation.metrics import chamfer
from handhold.formats import from_dict, to_dict
from handhold.pipeline.association import Associator
from handhold.pipeline.hand import HandFinder
from support.example import IMAGE, SIDE, TRUTH
from support.shipped import shipped_backend

LENS = {"intrinsics": TRUTH["intrinsics"]}


@pytest.fixture(scope="module")
def predictor():
    return Predictor(backend=shipped_backend())


@pytest.mark.parametrize("mirror", [1, -1])
def test_the_surface_is_a_solid_where_the_thing_is(predictor, mirror):
    result = predictor.predict(np.ascontiguousarray(IMAGE[:, ::mirror]), object="unknown", **LENS)
    held, template, flip = result.object, predictor.objects[TRUTH["object"]], [mirror, 1, 1]
    truth = (template.vertices @ np.transpose(TRUTH["rotation"]) + TRUTH["translation"] - TRUTH["joints"][0]) * flip
    assert held.name is None and chamfer(held.vertices - result.hand.joints[0], truth) < 0.02
    true_volume = trimesh.Trimesh(template.vertices, template.faces).volume
    assert held.to_trimesh().is_watertight and 0.5 < held.to_trimesh().volume / true_volume < 2
    np.testing.assert_allclose(held.size, np.ptp(held.model_vertices, axis=0), atol=1e-6)
    assert result.contact.in_contact and result.contact.max_penetration < 0.01
    again = predictor.contact(result.hand, from_dict(to_dict(result)).object, result.contact.threshold)
    assert again.area == pytest.approx(result.contact.area, rel=0.05)


def test_each_word_gives_its_kind_of_object(predictor, monkeypatch):
    def names():
        results = {word: predictor.predict(IMAGE, object=word) for word in ("auto", "known", "unknown", "none")}
        return {word: result.object.name for word, result in results.items() if result.object}

    assert names() == {"auto": TRUTH["object"], "known": TRUTH["object"], "unknown": None}
    monkeypatch.setattr(Associator, "accepted", lambda *_: None)  # no name is sure enough
    assert names() == {"auto": None, "unknown": None}


def test_a_given_depth_scales_the_thing_with_the_hand(predictor):
    near = predictor.predict(IMAGE, object="unknown", **LENS)
    far = predictor.predict(IMAGE, object="unknown", wrist_depth=2 * near.hand.joints[0, 2], **LENS)
    np.testing.assert_allclose(far.object.size, 2 * near.object.size, rtol=0.05)
    moved = far.camera.project(far.object.vertices) - near.camera.project(near.object.vertices)
    assert abs(moved).max() < 0.02 * SIDE and far.contact.in_contact


def test_two_things_are_two_and_two_hands_on_one_share_it(predictor, monkeypatch):
    pair = predictor.predict(np.hstack([IMAGE, IMAGE[:, ::-1]]), object="unknown")
    assert [(held.name, held.id) for held in pair.objects] == [(None, 1), (None, 2)]
    find = HandFinder.__call__

    def twice(self, *arguments):
        (hand,) = yield from find(self, *arguments)
        outputs = hand.outputs | {"vertices": 1.1 * hand.outputs["vertices"]}
        return [hand, replace(hand, outputs=outputs, joints=1.1 * hand.joints)]

    monkeypatch.setattr(HandFinder, "__call__", twice)
    first, second = predictor.predict(IMAGE, object="unknown").interactions
    assert first.object.id == second.object.id and second.contact.in_contact
    np.testing.assert_array_equal(first.object.vertices, second.object.vertices)
