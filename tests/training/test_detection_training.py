"""Pseudo-labels, the targets made of them, calibration, and the two commands."""

import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.special import expit, logit
from transformers import Dinov2Config, Dinov2Model

from handhold import Predictor
from handhold.bundle.manifest import DETECTION_FILE, WEIGHTS_FILE, Bundle, shipped_folder
from handhold.errors import InputError
from handhold.images import load_image
from handhold.modeling.compact.network import load_detection
from handhold.modeling.weights import packed, read_weights, unpacked
from handhold.pipeline.config import load_config
from handhold.pipeline.crops import Circle
from handhold.pipeline.detection import gather, read_votes
from handhold.training.everyday import recipes
from handhold.training.everyday.calibration import Outcome, fit_logistic
from handhold.training.everyday.detector import map_targets
from handhold.training.everyday.labels import FIRST_HAND, HandLabel, LabelledPicture, similarity, split
from handhold.training.everyday.pseudo_labels import Labeller
from support.commands import handhold
from support.example import EXAMPLE, PLACES

IMAGE = load_image(EXAMPLE)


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
    upright = hand.moved(hand.upright(224, 1.6, mirrored=mirrored))
    np.testing.assert_allclose(upright.direction / np.linalg.norm(upright.direction), [0, 1], atol=1e-6)
    np.testing.assert_allclose([*upright.circle.centre, upright.circle.radius], [111.5, 111.5, 70])


def test_only_what_mediapipe_confirms_gets_joints_and_a_cautious_labeller_keeps_nothing_else():
    """A stand-in teacher is sure of the example's hand, and of a corner that shows none."""
    hand = HandLabel.of_joints(PLACES, 1.0)
    corner = HandLabel(Circle(np.array([330.0, 50.0]), 70.0), hand.direction, hand.joints, 1.0)

    def head(images):
        side = images.shape[-1]
        scaled = discs([hand, corner], len(IMAGE)).warped(np.eye(2, 3) * side / len(IMAGE), side, side)
        maps = torch.tensor(map_targets(scaled, 7)[:6])
        maps[0] = maps[0].logit(1e-3)
        return maps[None], torch.tensor(np.stack([0 * scaled.parts, 0 * scaled.parts, scaled.parts]) * 9.0 - 9)[None]

    verifier = load_detection(shipped_folder() / DETECTION_FILE).verifier
    cautious, bold = (Labeller(lambda images: images, head, verifier, mode)(IMAGE) for mode in (True, False))
    assert [found.posed for found in cautious.hands] == [True]
    assert [found.posed for found in bold.hands] == [True, False]
    assert bold.hands[0].right == 1 and bold.hands[0].circle.overlap(hand.circle) > 0.5
    assert not cautious.is_free(corner.circle) and cautious.is_free(Circle(np.array([20.0, 20.0]), 15))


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


@pytest.mark.slow
def test_photographs_are_labelled_and_train_a_bundle_that_serves(material, tmp_path, monkeypatch):
    rng, labels = np.random.default_rng(0), tmp_path / "labels"
    for source in ("mine/desk", "mine/kept", "rooms"):
        (tmp_path / source).mkdir(parents=True)
        pixels = rng.integers(0, 255, (9, 9, 3), np.uint8) if source == "rooms" else IMAGE
        Image.fromarray(pixels).resize((150, 150)).save(tmp_path / source / "one.jpg")
    (tmp_path / "mine/notes.txt").write_text("not a picture")
    Dinov2Model(
        Dinov2Config(hidden_size=24, num_hidden_layers=1, num_attention_heads=1, patch_size=14)
    ).save_pretrained(tmp_path / "tiny")
    monkeypatch.setattr("handhold.training.everyday.pseudo_labels.MOST_HANDS", 1)  # an untrained teacher sees many
    common = ["--material", material, "--hold-out", "kept"]
    sizes = ["--renders", 8, "--collages", 8, "--minutes", 0.001, "--backbone", tmp_path / "tiny"]
    command = ["label", tmp_path / "mine", "--no-hands", tmp_path / "rooms", *common, *sizes, "-o", labels]
    assert "notes.txt" in handhold(*command)
    training, held_out = split(labels / recipes.PICTURES, ["kept"])
    assert (len(training), len(held_out)) == (10, 1) and (labels / recipes.SHEETS / "mine_desk.jpg").is_file()
    written = {path: path.stat().st_mtime_ns for path in labels.rglob("*.safetensors")}
    handhold(*command)
    assert written == {path: path.stat().st_mtime_ns for path in labels.rglob("*.safetensors")}

    # Exporting the other stages is slow, and test_compact_training.py covers it.
    monkeypatch.setattr(recipes, "export", lambda _, base, output: shutil.copytree(base, output))
    lengths = ["--detector-minutes", 0.001, "--verifier-minutes", 0.001, "--joint-minutes", 0.001]
    lengths += ["--shape-minutes", 0.001, "--crops", 8, "--backbone", tmp_path / "tiny", "--holding", "desk"]
    with pytest.raises(InputError, match="no folder named dsek"):
        handhold("train-detection", labels, *common, "--holding", "dsek", "-o", tmp_path / "run")
    assert "object.confidence" in handhold("train-detection", labels, *common, *lengths, "-o", tmp_path / "run")
    bundle, shipped = Bundle.open(tmp_path / "run/bundle"), Bundle.open(shipped_folder())
    assert load_config(bundle) != load_config(shipped) and bundle.manifest.version != shipped.manifest.version
    assert "verify.int8.onnx" in shipped.manifest.files.keys() - bundle.manifest.files.keys()
    before, after = (read_weights(folder / WEIGHTS_FILE) for folder in (shipped.folder, tmp_path / "run"))
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert changed == {"object.names.weight", "object.names.bias"}
    for log in ("detector", "joints/head", "shapes/teacher/head", "shapes/stage", "shapes/surface/surface"):
        assert json.loads((tmp_path / f"run/{log}.jsonl").read_text().splitlines()[-1])["samples"] > 0
    assert Predictor(bundle.folder).predict(IMAGE, hand_box=(*PLACES.min(0), *PLACES.max(0))).hand.side == "right"
