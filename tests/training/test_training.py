"""`handhold train` and `handhold export` for the compact network."""

import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from typer.testing import CliRunner

from handhold import ModelError, Predictor
from handhold.bundle.manifest import WEIGHTS_FILE, shipped_folder
from handhold.export.compact import export
from handhold.modeling.compact.network import GEOMETRY
from handhold.modeling.layers.graph import neighbour_table, sum_neighbours
from handhold.modeling.layers.mobile import MobileEncoder
from handhold.modeling.weights import LEAST_PACKED
from handhold.training import checkpoint
from handhold.training.runs import keep_meshes, load_meshes
from handhold.training.start import rebase
from handhold_app.cli import app
from support.example import EXAMPLE
from support.serving import wait_for


def arguments(material, output, steps, *more):
    options = ["--steps", steps, "--batch-size", 4, "--variety", 8, "--save-seconds", 0, "--device", "cpu", *more]
    return [str(word) for word in ["train", "--material", material, "-o", output, *options]]


def run(words):
    assert CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False).exit_code == 0


def log(folder):
    return [json.loads(line) for line in (folder / "log.jsonl").read_text().splitlines()]


def test_a_killed_run_resumes_and_a_seed_repeats_it(material, tmp_path):
    killed, whole = tmp_path / "killed", tmp_path / "whole"
    with subprocess.Popen([sys.executable, "-m", "handhold_app", *arguments(material, killed, 4)]) as process:
        wait_for(lambda: list(killed.glob("preview_*.jpg")), 200)
        process.kill()
    assert checkpoint.load(killed / checkpoint.CHECKPOINT_FILE)[1].steps < 4
    run(arguments(material, killed, 4))
    steps = [line["steps"] for line in log(killed)]
    assert steps == sorted(set(steps)) and (steps[-1], log(killed)[-1]["samples"]) == (4, 16)
    run(arguments(material, whole, 1))
    assert log(whole)[0]["hand_vertices"] == pytest.approx(log(killed)[0]["hand_vertices"], abs=1e-3)


def test_every_stage_learns_and_the_export_serves(material, tmp_path):
    hand, templates = load_meshes(shipped_folder())
    templates["025_mug"] = replace(templates["025_mug"], vertices=1.1 * templates["025_mug"].vertices)
    keep_meshes(tmp_path / "meshes", replace(hand, vertices=1.1 * hand.vertices), templates)
    options = ["--start-from", shipped_folder(), "--rate", 0.05, "--ablation"]
    run(arguments(material, tmp_path / "run", 1, *options, "--meshes", tmp_path / "meshes"))
    with pytest.raises(ModelError, match="other meshes"):
        run(arguments(material, tmp_path / "run", 2, *options, "--meshes", shipped_folder()))
    run(["export", tmp_path / "run", "-o", tmp_path / "bundle"])
    exported_hand, exported = load_meshes(tmp_path / "bundle")
    np.testing.assert_allclose(exported_hand.vertices, 1.1 * hand.vertices)
    np.testing.assert_allclose(exported["025_mug"].vertices, templates["025_mug"].vertices)
    before, after = (checkpoint.load(folder / WEIGHTS_FILE)[0] for folder in (shipped_folder(), tmp_path / "bundle"))
    changed = {name for name in before if name.endswith("weight") and not torch.equal(before[name], after[name])}
    changed = {name for name in changed if before[name].numel() < LEAST_PACKED}  # packing alone may change the others
    for part in ("locator.encoder", "hand.lixels", "object.mask", "refiner.hand.attention", "refiner.object.middle.1"):
        assert any(part in name for name in changed), part
    assert not any("encoder.stages.0" in name for name in changed)
    assert Predictor(tmp_path / "bundle").predict(EXAMPLE).object.name == "006_mustard_bottle"


def test_tuning_the_hand_changes_only_its_heads_and_the_refinement(material, tmp_path):
    options = ["--start-from", shipped_folder(), "--minutes", 0.05, "--variety", 8, "--hand-only"]
    run(["train", "--material", material, "-o", tmp_path, *options])
    before, after = (checkpoint.load(folder / WEIGHTS_FILE)[0] for folder in (shipped_folder(), tmp_path))
    before = checkpoint.halved(before)  # as a run stores them
    assert after.keys() == {name for name in before if name.startswith("network.")}
    changed = {name for name in after if not name.endswith(GEOMETRY) and not torch.equal(before[name], after[name])}
    assert "hand" in {name.split(".")[1] for name in changed} <= {"hand", "grasp"}
    assert not any("encoder.stages" in name for name in changed)


def test_untrained_weights_are_not_exported(tmp_path):
    checkpoint.save(tmp_path / WEIGHTS_FILE, {"network.x": torch.zeros(1)}, checkpoint.Progress())
    with pytest.raises(ModelError, match="untrained"):
        export(tmp_path, shipped_folder(), tmp_path / "bundle")
    assert not (tmp_path / "bundle").exists()


def test_rebasing_keeps_an_encoders_function(material):
    torch.manual_seed(0)
    encoder, images = MobileEncoder(24, 64).eval(), torch.rand(2, 3, 96, 96)
    encoder.load_state_dict(load_file(material / "hand_encoder.safetensors"))
    before = encoder(images)[1]
    rebase(encoder, images)
    assert before.std() > 0.01
    torch.testing.assert_close(encoder(images)[1], before, atol=0.01, rtol=0.01)
    torch.testing.assert_close(encoder.top[0].conv.weight.flatten(1).norm(dim=1), torch.ones(1152))


def test_the_neighbour_sum_and_its_gradient():
    table = neighbour_table(torch.tensor([[0, 1, 2], [2, 1, 3]]), 4)[None]
    nodes = torch.tensor([1.0, 10, 100, 1000], dtype=torch.float64).view(1, 4, 1).requires_grad_()
    assert sum_neighbours(nodes, table).flatten().tolist() == [110, 1101, 1011, 110]
    assert torch.autograd.gradcheck(lambda values: sum_neighbours(values, table), [nodes])
