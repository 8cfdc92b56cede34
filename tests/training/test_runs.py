"""The weights and meshes that a run starts from."""

import pytest
import torch

from handhold import ModelError
from handhold.bundle.manifest import WEIGHTS_FILE, shipped_folder
from handhold.modeling import checkpoint
from handhold.modeling.checkpoint import Progress
from handhold.modeling.compact.network import check_meshes
from handhold.training.runs import load_meshes, start_from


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
