"""Pseudo-labels, the targets made of them, calibration, and the two commands."""

import json

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.special import expit, logit

from handhold import Predictor
from handhold.bundle.manifest import WEIGHTS_FILE, Bundle, model_folder, shipped_folder
from handhold.errors import InputError
from handhold.images import load_image
from handhold.modeling.weights import packed, read_weights, unpacked
from handhold.pipeline.config import load_config
from handhold.pipeline.crops import Circle
from handhold.pipeline.detection import gather, read_votes
from handhold.training.everyday import recipes
from handhold.training.everyday.calibration import Outcome, fit_logistic
from handhold.training.everyday.detector import map_targets
from handhold.training.everyday.labels import FIRST_HAND, HandLabel, LabelledPicture, similarity, split
from support.commands import handhold
from support.example import EXAMPLE, PLACES

IMAGE, SMALL = load_image(EXAMPLE), 200


def discs(hands, size=192):
    parts, places = np.zeros((size, size), np.uint8), np.indices((size, size))[::-1].transpose(1, 2, 0)
    for number, hand in enumerate(hands):
        parts[np.linalg.norm(places - hand.circle.centre, axis=2) < 0.8 * hand.circle.radius] = FIRST_HAND + number
    return LabelledPicture(np.dstack([parts * 40] * 3), parts, hands)


@pytest.mark.parametrize("seed", range(10))
def test_the_targets_of_touching_hands_read_back_as_those_hands(seed):
    rng = np.random.default_rng(seed)
    radius, centre, angle = rng.uniform(12, 35), rng.uniform(70, 120, 2), rng.uniform(0, 7)
    centres = [centre, centre + 1.2 * radius * np.array([np.cos(angle), np.sin(angle)])]
    hands = [HandLabel(Circle(c, radius), rng.uniform(-1, 1, 2), np.full((21, 2), np.nan), np.nan) for c in centres]
    maps = map_targets(discs(hands), 8)[:6]
    maps[0] = logit(maps[0].clip(1e-4, 1 - 1e-4))
    found = gather(read_votes(maps, 8, 0.2, np.array([9.5, -0.5]), 2.0), 8)
    assert len(found) == 2
    for hand in hands:
        expected = Circle(2 * hand.circle.centre + [10.5, 0.5], 2 * radius)
        nearest = min(found, key=lambda candidate: candidate.circle.distance(expected))
        assert nearest.circle.distance(expected) < 1e-3
        np.testing.assert_allclose(nearest.direction, hand.direction, atol=1e-4)


@pytest.mark.parametrize("seed", range(10))
def test_labels_follow_their_pixels_and_a_mirror_swaps_the_side(seed, tmp_path):
    rng, mirrored = np.random.default_rng(seed), seed % 2 == 1
    hand = HandLabel.of_joints(rng.uniform(70, 120, (21, 2)), 1.0)
    discs([hand]).save(tmp_path / "one.safetensors")
    matrix = similarity(hand.circle.centre, rng.uniform(50, 70, 2), rng.uniform(0.3, 1.2), rng.uniform(0, 7), mirrored)
    picture = LabelledPicture.load(tmp_path / "one.safetensors").warped(matrix, 128, 128)
    for shown in (picture.parts, picture.pixels[..., 0] > 80):
        np.testing.assert_allclose(np.argwhere(shown).mean(0)[::-1], picture.hands[0].circle.centre, atol=0.5)
    assert picture.hands[0].right == (not mirrored)


def test_calibration_recovers_true_chances_and_allows_so_many_wrong_photographs():
    rng = np.random.default_rng(0)
    values = rng.normal(3, 2, 4000)
    right = rng.random(4000) < expit(1.5 * values - 4)
    outcomes = [
        Outcome({"x": x, "noise": rng.normal()}, y, n // 2) for n, (x, y) in enumerate(zip(values, right, strict=True))
    ]
    model = fit_logistic(outcomes, 40)
    assert (model.weights["x"], model.weights["noise"], model.bias) == pytest.approx((1.5, 0, -4), abs=0.25)
    kept = {o.photograph for o in outcomes if not o.right and model.chance(o.evidence) >= model.threshold}
    assert 37 <= len(kept) <= 40


def test_packed_weights_are_a_quarter_the_size_and_within_half_a_step():
    state = {"a.weight": torch.randn(300, 300, 1, 1) * torch.rand(300, 1, 1, 1), "b.weight": torch.randn(9, 9)}
    stored = packed(state)
    restored = unpacked(stored)
    assert stored["a.weight"].dtype == torch.int8 and restored.keys() == state.keys()
    assert torch.equal(restored["b.weight"], state["b.weight"])
    assert ((restored["a.weight"] - state["a.weight"]).abs() <= state["a.weight"].abs().amax(1, True) / 253).all()


@pytest.fixture(scope="module")
def labels(material, backbone, tmp_path_factory):
    """Made by `label`, of the example twice and of one picture without a hand."""
    rng, folder = np.random.default_rng(0), tmp_path_factory.mktemp("photographs")
    for source in ("mine/desk", "mine/kept", "rooms"):
        (folder / source).mkdir(parents=True)
        pixels = rng.integers(0, 255, (9, 9, 3), np.uint8) if source == "rooms" else IMAGE
        Image.fromarray(pixels).resize((SMALL, SMALL)).save(folder / source / "one.jpg")
    (folder / "mine/notes.txt").write_text("not a picture")
    command = ["label", folder / "mine", "--no-hands", folder / "rooms", "--material", material, "--renders", 8]
    assert "notes.txt" in handhold(*command, "-o", folder / "labels")
    written = {path: path.stat().st_mtime_ns for path in folder.rglob("*.safetensors")}
    handhold(*command, "-o", folder / "labels")
    assert written == {path: path.stat().st_mtime_ns for path in folder.rglob("*.safetensors")}
    return folder / "labels"


def test_the_large_model_labels_a_hand_with_its_joints_side_and_mask(labels):
    training, (held_out,) = split(labels / recipes.PICTURES, ["kept"])
    assert len(training) == 10 and (labels / recipes.SHEETS / "mine_desk.jpg").is_file()
    picture, true_places = LabelledPicture.load(held_out), PLACES * SMALL / len(IMAGE)
    (hand,) = picture.hands
    assert hand.right == 1 and np.median(np.linalg.norm(hand.joints - true_places, axis=1)) < 0.1 * hand.circle.radius
    assert picture.teaching.held[0] > 0.5 and 0.03 < (picture.teaching.outlines == 1).mean() < 0.6
    shown = np.argwhere(picture.parts == FIRST_HAND)[:, ::-1]
    assert len(shown) > 0.4 * hand.circle.radius**2 and Circle.around(shown).overlap(hand.circle) > 0.4


def train(labels, material, output, *more):
    sizes = ["--detector-minutes", 0.001, "--hand-minutes", 0.001, "--shape-minutes", 0.001, "--crops", 8]
    sizes += ["--verifier-minutes", 0.001, "--joint-minutes", 0.001]
    common = ["--material", material, "--hold-out", "kept", "--variety", 8, "-o", output]
    return handhold("train-detection", labels, *common, *sizes, *more)


def test_labels_train_a_bundle_that_serves(labels, material, tmp_path):
    with pytest.raises(InputError, match="no folder named dsek"):
        train(labels, material, tmp_path, "--holding", "dsek")
    assert "object.confidence" in train(labels, material, tmp_path, "--holding", "desk")
    bundle, shipped = Bundle.open(tmp_path / "bundle"), Bundle.open(shipped_folder())
    assert load_config(bundle) != load_config(shipped) and "int8" not in bundle.precisions
    before, after = (read_weights(folder / WEIGHTS_FILE) for folder in (shipped.folder, tmp_path))
    changed = (after.keys() - before.keys()) | {
        name
        for name in before
        if not torch.allclose(before[name].float(), after[name].float(), atol=1e-3 * float(before[name].abs().max()))
    }
    assert "hand.corrector.for_joints.bias" in changed
    assert not {name for name in changed if not name.startswith(("hand.", "grasp.", "object.names."))}
    for log in ("detector", "verifier/head", "joints/head", "hand", "names/none", "shape", "surface/surface"):
        assert json.loads((tmp_path / f"{log}.jsonl").read_text().splitlines()[-1])["samples"] > 0
    assert Predictor(bundle.folder).predict(IMAGE, hand_box=(*PLACES.min(0), *PLACES.max(0))).hand.side == "right"


def test_labels_train_the_large_models_heads(labels, material, tmp_path, monkeypatch):
    for module in ("detector", "hands", "shapes"):  # the backbone takes a tenth of a second for each crop
        monkeypatch.setattr(f"handhold.training.everyday.{module}.batch_size", lambda *_: 6)
    monkeypatch.setattr(recipes, "calibrate", lambda *_: "")  # likewise; the compact model's test runs it
    train(labels, material, tmp_path, "--holding", "desk", "--model", "large")
    bundle, shipped = Bundle.open(tmp_path / "bundle"), Bundle.open(model_folder("large"))
    assert bundle.manifest.name == "large" and bundle.manifest.samples == shipped.manifest.samples + 6
    before, after = (read_weights(one.folder / WEIGHTS_FILE) for one in (shipped, bundle))
    assert all(
        not torch.equal(before[name], after[name])
        for name in ("detector.maps.bias", "hand.whole.bias", "shape.held.bias")
    )
    assert Predictor(bundle.folder).predict(IMAGE, object="none", max_hands=1).hand.side == "right"
