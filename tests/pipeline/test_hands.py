"""Every hand in a picture, and nothing that is not there, with the shipped model."""

import subprocess
import tarfile
from dataclasses import replace
from io import BytesIO
from types import SimpleNamespace

import numpy as np
import pytest
import skimage.data
from PIL import Image

from handhold import InputError, Predictor
from handhold.backends import WatchedBackend
from handhold.bundle.manifest import WEIGHTS_FILE, Bundle, shipped_folder
from handhold.modeling import checkpoint
from handhold.pipeline.config import load_config
from handhold.pipeline.crops import Circle
from handhold.pipeline.hand import HandFinder
from support import ROOT
from support.example import IMAGE, PLACES, SIDE, TRUTH
from support.serving import encode
from support.shipped import shipped_backend

PAIR = np.hstack([IMAGE, IMAGE[:, ::-1]])
TRUE_PLACES = {"right": PLACES, "left": PLACES * [-1, 1] + [2 * SIDE - 1, 0]}
SPAN = np.ptp(PLACES, axis=0).max()


@pytest.fixture(scope="module")
def predictor():
    return Predictor(backend=shipped_backend())


def miss(hand, truth):
    """In widths of the hand."""
    return np.linalg.norm(hand.joints_2d - truth, axis=1).mean() / np.ptp(truth, axis=0).max()


def box_around(places):
    return (*places.min(0) - 8, *places.max(0) + 8)


def test_two_grasps_give_two_hands_with_their_own_objects(predictor):
    result = predictor.predict(PAIR)
    assert sorted(hand.side for hand in result.hands) == ["left", "right"]
    assert result.hand.confidence >= result.others[0].hand.confidence
    assert [one.object.id for one in result.interactions] == [1, 2]
    for one in result.interactions:
        assert miss(one.hand, TRUE_PLACES[one.hand.side]) < 0.1
        assert one.object.name == TRUTH["object"] and one.contact.in_contact


@pytest.mark.parametrize("max_hands", [1, 4])
@pytest.mark.parametrize("side", ["left", "right"])
def test_a_side_or_a_box_picks_the_main_hand_and_overrules_nothing(predictor, side, max_hands):
    for options in ({"hand": side}, {"hand_box": box_around(TRUE_PLACES[side])}):
        result = predictor.predict(PAIR, max_hands=max_hands, **options)
        assert result.hand.side == side and miss(result.hand, TRUE_PLACES[side]) < 0.1
        assert result.object.name == TRUTH["object"]
        assert len(result.hands) == min(2, max_hands) == len({hand.side for hand in result.hands})


def test_a_side_that_is_not_seen_overrules_the_best_hand(predictor):
    for options in ({}, {"hand_box": box_around(PLACES)}):
        assert [hand.side for hand in predictor.predict(IMAGE, hand="left", **options).hands] == ["left"]


def test_hand_box_counts_in_the_whole_image_and_must_lie_in_the_crop(predictor):
    left, crop = box_around(TRUE_PLACES["left"]), (SIDE // 4, 0, 2 * SIDE, SIDE)
    assert miss(predictor.predict(PAIR, box=crop, hand_box=left).hand, TRUE_PLACES["left"]) < 0.1
    for options in ({"hand_box": (900, 0, 950, 50)}, {"hand_box": left, "box": (0, 0, 100, 100)}):
        with pytest.raises(InputError) as refusal:
            predictor.predict(PAIR, **options)
        assert refusal.value.field == "hand_box"


def test_the_hands_of_a_request_run_as_one_batch():
    rounds = []
    watched = WatchedBackend(shipped_backend(), lambda requests, _: rounds.append([graph for graph, _ in requests]))
    Predictor(backend=watched).predict(PAIR)
    assert ["hand", "hand"] in rounds and any(graphs.count("grasp") == 2 for graphs in rounds)


def test_two_hands_on_one_thing_share_its_id_and_its_pose(predictor, monkeypatch):
    """The second hand is the first, a tenth farther away."""
    find = HandFinder.__call__

    def twice(self, *arguments):
        (hand,) = yield from find(self, *arguments)
        outputs = hand.outputs | {"vertices": 1.1 * hand.outputs["vertices"]}
        return [hand, replace(hand, outputs=outputs, joints=1.1 * hand.joints)]

    alone = predictor.predict(IMAGE, wrist_depth=0.9)
    monkeypatch.setattr(HandFinder, "__call__", twice)
    first, second = predictor.predict(IMAGE, wrist_depth=0.9).interactions
    assert first.object.id == second.object.id == 1
    for one in (first, second):
        np.testing.assert_allclose(one.object.pose, alone.object.pose, atol=1e-4)
        assert one.contact.in_contact and one.contact.max_penetration < 0.01 and miss(one.hand, PLACES) < 0.1


@pytest.mark.parametrize(("width", "corner"), [(4000, (3100, 300)), (4000, (1300, 1250)), (1280, (90, 700))])
def test_a_hand_of_a_twentieth_of_the_picture_is_found(predictor, width, corner):
    scale = width / 20 / SPAN
    picture = Image.fromarray(skimage.data.coffee()).resize((width, width * 3 // 4))
    picture.paste(Image.fromarray(IMAGE).resize((round(scale * SIDE),) * 2), corner)
    (hand,) = predictor.predict(encode(picture, "JPEG", quality=90)).hands
    assert miss(hand, scale * PLACES + corner) < 0.15


NOTHING = {
    "a face": lambda: skimage.data.astronaut()[:256, 100:356],
    "a cat": skimage.data.chelsea,
    "a rocket": skimage.data.rocket,
    "noise": lambda: np.random.default_rng(0).integers(0, 256, (300, 300, 3), np.uint8),
    "coarse noise": lambda: np.random.default_rng(0).integers(0, 256, (8, 8, 3), np.uint8),
}


@pytest.mark.parametrize("name", NOTHING)
def test_no_hand_and_no_name_is_seen_where_there_is_none(predictor, name):
    result = predictor.predict(NOTHING[name]())
    assert (result.hand, result.object, result.others) == (None, None, [])


@pytest.mark.slow
def test_a_bundle_of_format_1_opens_whole_and_answers(predictor, tmp_path):
    archive = subprocess.run(["git", "archive", "2e2c2ff", "weights"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip("the first release's weights are not in this clone's history")
    with tarfile.open(fileobj=BytesIO(archive.stdout)) as files:
        files.extractall(tmp_path, filter="data")
    folder = tmp_path / "weights"
    assert Bundle.open(folder).manifest.format == 1
    assert checkpoint.load(folder / WEIGHTS_FILE)[1].samples == 2_923_872
    for backend in ("onnx", "torch"):
        result = Predictor(folder, backend).predict(PAIR, hand="right")
        assert (result.model.version, result.object.name, len(result.hands)) == ("e0eeb86f1558", TRUTH["object"], 2)
        assert miss(result.hand, PLACES) < 0.1


@pytest.mark.parametrize(
    ("sides", "gap", "is_one"),
    [((15, -15), 0.4, False), ((15, 15), 0.4, True), ((15, -2), 0.4, True), ((15, -15), 0.1, True)],
)
def test_overlapping_results_are_two_hands_only_if_surely_left_and_right_and_not_on_the_same_joints(sides, gap, is_one):
    bundle, radius = Bundle.open(shipped_folder()), Circle.around(PLACES).radius
    one, other = (
        SimpleNamespace(places=places, circle=Circle.around(places), verified=SimpleNamespace(right=side))
        for places, side in zip([PLACES, PLACES + np.array([gap * radius, 0])], sides, strict=True)
    )
    assert HandFinder(bundle.hand, load_config(bundle)).same_hand(one, other) == is_one
