"""Training fails loudly: weights that do not load, and runs that diverge."""

import json
import math

import pytest
import torch

from handhold import ModelError
from handhold.bundle.manifest import WEIGHTS_FILE, shipped_folder
from handhold.training import checkpoint
from handhold.training.checkpoint import Progress
from handhold.training.runs import LOG_FILE, Monitor, check_meshes, load_meshes, save_run, start_from


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        ({"network.hand_encoder.conv1.weight": torch.ones(1)}, "not of the compact network"),
        ({"other": torch.ones(1)}, "None of the weights"),
        ({"weight": torch.ones(3, 2), "bias": torch.ones(2)}, "another shape, such as weight"),
    ],
)
def test_weights_that_do_not_load_are_an_error(tmp_path, saved, message):
    checkpoint.save(tmp_path / WEIGHTS_FILE, saved, Progress(samples=5))
    with pytest.raises(ModelError, match=message):
        start_from(tmp_path, torch.nn.Linear(2, 2))


def test_layers_that_start_untrained_are_named(tmp_path, caplog):
    checkpoint.save(tmp_path / WEIGHTS_FILE, {"weight": torch.ones(2, 2)}, Progress(steps=3, samples=5))
    layer = torch.nn.Linear(2, 2)
    assert start_from(tmp_path, layer) == Progress(samples=5)
    assert (layer.weight == 1).all() and "such as bias" in caplog.text


def test_meshes_are_those_that_the_weights_were_trained_with():
    (hand, templates), (state, _) = load_meshes(shipped_folder()), checkpoint.load(shipped_folder() / WEIGHTS_FILE)
    listed = list(templates.values())
    check_meshes(shipped_folder(), state, hand, listed)
    for others in (listed[::-1], listed[1:]):
        with pytest.raises(ModelError, match="other meshes"):
            check_meshes(shipped_folder(), state, hand, others)
    with pytest.raises(ModelError, match="no mesh of duck"):
        load_meshes(shipped_folder(), ["025_mug", "duck"])


def save(run, monitor, steps, weight=1.0):
    for loss, error in steps:
        monitor.add({"loss": torch.tensor(float(loss)), "hand_mm": torch.tensor(float(error))})
    state = {"layer.weight": torch.full((2, 2), weight)}
    return save_run(run, monitor, state, checkpoint.halved(state), Progress(steps=len(steps)))


@pytest.mark.parametrize(
    ("steps", "weight", "sign"),
    [
        ([(1, 15)] * 100 + [(math.nan, 15)] * 15, 1.0, "loss is nan"),
        ([(50, 900)] * 3, 1.0, "hand_mm is 900"),
        ([(1, 15)], math.nan, "layer.weight is not finite"),
        ([(1, 15)], 1e6, "layer.weight is not finite"),
    ],
    ids=["no loss", "a blown-up error", "broken weights", "weights too large for half precision"],
)
def test_a_diverged_run_stops_and_leaves_its_last_save(tmp_path, steps, weight, sign):
    monitor = Monitor()
    save(tmp_path, monitor, [(1, 15)])
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(ModelError, match=f"diverged.*{sign}"):
        save(tmp_path, monitor, steps, weight)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_degenerate_scene_and_an_untrained_start_are_not_divergence(tmp_path):
    assert save(tmp_path, Monitor(), [(1, 0), (math.nan, 300), (3, 600)]) == {"hand_mm": 300}
    assert json.loads((tmp_path / LOG_FILE).read_text())["loss"] == 2
