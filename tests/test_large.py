"""`--model large`: its bundle, the fetching of its backbone, and its answers through both runtimes."""

import os
import subprocess
import sys

import numpy as np
import pytest

from handhold import Predictor
from handhold.bundle.manifest import MANIFEST_FILE, Bundle, model_folder, shipped_folder
from handhold.errors import ModelError
from handhold.geometry.hand_rig import shipped_hand
from handhold.pipeline.config import LargeConfig
from handhold.pipeline.large import joined_hand
from support.example import EXAMPLE, IMAGE, TRUTH
from support.serving import server_thread


def test_its_own_files_are_small_and_the_rest_is_the_compact_models():
    bundle = Bundle.open(model_folder("large"))
    assert {path.name for path in bundle.folder.iterdir()} == {*bundle.manifest.files, MANIFEST_FILE}
    assert sum(path.stat().st_size for path in bundle.folder.iterdir()) <= 6e6
    assert bundle.graph_file("hand", "int8") == shipped_folder() / "hand.int8.onnx"
    assert bundle.graph_file("large_hand", "int8") == bundle.folder / "large_hand.onnx"


def test_a_bundle_in_a_folder_named_large_wins_over_the_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "large").mkdir()
    assert model_folder("large") == shipped_folder() / "large"
    (tmp_path / "large" / MANIFEST_FILE).write_text("{}")
    assert model_folder("large").resolve() == (tmp_path / "large").resolve()


@pytest.mark.slow
def test_without_a_network_the_message_names_the_folder_to_fill(tmp_path):
    environment = os.environ | {"HANDHOLD_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)}
    command = [sys.executable, "-m", "handhold_app", "predict", EXAMPLE, "--model", "large"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert f"into {tmp_path / 'dinov2-base'}" in result.stderr and "model.safetensors" in result.stderr


def test_a_backbone_with_another_checksum_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("HANDHOLD_CACHE", str(tmp_path))
    (tmp_path / "dinov2-base").mkdir()
    (tmp_path / "dinov2-base/model.safetensors").write_bytes(b"half a download")
    with pytest.raises(ModelError, match="is damaged, or is another model"):
        Predictor("large")


@pytest.mark.parametrize(
    ("errors", "least", "most"), [((0.01, 0.01), 0.3, 0.6), ((0.05, 0.005), 0.8, 1), ((0.005, 0.05), 0, 0.1)]
)
def test_the_joined_hand_is_nearer_to_the_surer_one_and_disagreement_lowers_its_confidence(errors, least, most):
    hand, ahead = shipped_hand(), np.array([0, 0, 0.5])
    own = hand.regressor @ hand.vertices + ahead
    moved = own + 0.03 * np.outer(np.arange(21) == 8, [1, 0, 0])
    compact, large = ({"joint_error": np.full(21, np.log(error)), "right": np.array(1.0)} for error in errors)
    compact["vertices"], large["joints"], large["present"] = hand.vertices + ahead, 1.2 * moved, np.array(2.0)
    joined = joined_hand(compact, large, hand.regressor, hand.joint_spread, LargeConfig())
    shares = (hand.regressor @ joined["vertices"] - own) / 0.03
    assert least < shares[8, 0] < most and np.abs(np.delete(shares, 8, 0)).max() < 0.01  # so its distance stays
    assert joined["joint_error"].argmax() == 8


@pytest.mark.slow
def test_the_real_backbone_finds_the_example_alike_in_both_runtimes_and_serves(backbone):
    onnx, options = Predictor("large", "onnx"), {"intrinsics": TRUTH["intrinsics"], "max_hands": 1}
    result, fallback = (model.predict(IMAGE, **options) for model in (onnx, Predictor("large", "torch", "cpu")))
    truth = np.array(TRUTH["joints"])
    assert (result.model.name, result.hand.side, result.object.name) == ("large", "right", TRUTH["object"])
    assert np.linalg.norm(result.hand.joints - result.hand.joints[0] - truth + truth[0], axis=1).mean() < 0.015
    assert np.abs(result.hand.joints - Predictor().predict(IMAGE, **options).hand.joints).max() > 1e-3
    np.testing.assert_allclose(fallback.hand.vertices, result.hand.vertices, atol=5e-4)
    with server_thread(onnx) as server:
        server.wait_until_ready()
        answer = server.post("/predict", content=EXAMPLE.read_bytes(), params={"object": "unknown"}).json()
    assert answer["model"]["name"] == "large" and answer["object"]["name"] is None and answer["contact"]["in_contact"]
