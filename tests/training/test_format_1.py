"""Runs that the first release (2e2c2ff) left behind are resumed whole.

format_1.json.gz describes three checkpoints that it wrote, each after one step of the options below: their metadata,
and each tensor's name, type and shape. The tests fill them with values.
"""

import gzip
import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from handhold.bundle.manifest import WEIGHTS_FILE, shipped_folder
from handhold.modeling import checkpoint
from handhold.modeling.checkpoint import CHECKPOINT_FILE
from handhold.training.paper.trainer import new_network
from support.commands import handhold, log_of
from support.dataset_trees import HAND, TEMPLATES

RUNS = json.loads(gzip.decompress(Path(__file__).with_name("format_1.json.gz").read_bytes()))
OPTIONS = {
    "scenes": ["--start-from", shipped_folder(), "--ablation"],
    "data": ["--scenes", 2],
    "paper": ["--config", "paper", "--width", 4],
}
TYPES = {"F32": torch.float32, "I16": torch.int16, "I64": torch.int64}
OPTIMIZER = ("optimizer.", "adam.")
MOMENT = 1e9  # so large that one more gradient leaves it recognisable


def old_tensors(kind):
    """Usable weights that no new run starts with, and optimizer tensors that each have a value of their own."""
    torch.manual_seed(1)
    if kind == "paper":
        weights = new_network(HAND, list(TEMPLATES.values()), 4).state_dict(prefix="network.")
    else:
        weights = checkpoint.load(shipped_folder() / WEIGHTS_FILE)[0]
    tensors = {}
    for name, (dtype, *shape) in RUNS[kind]["tensors"].items():
        if name.startswith(OPTIMIZER):
            value = torch.tensor(1.0) if name.endswith(".step") else MOMENT * 100 ** torch.rand(())
        else:
            value = weights[name if name in weights else name.replace("ablation.", "network.grasp.")]
            value = value + 1e-4 if name.endswith("bias") else value
        tensors[name] = torch.empty(shape, dtype=TYPES[dtype]).copy_(value)
    return tensors


@pytest.mark.slow
@pytest.mark.parametrize("kind", RUNS)
def test_an_old_run_goes_on_from_every_one_of_its_tensors(kind, material, root, tmp_path):
    old, metadata = old_tensors(kind), RUNS[kind]["metadata"]
    save_file(old, tmp_path / CHECKPOINT_FILE, metadata)
    data = [] if kind == "scenes" else ["--data", root / "ho3d", "--mano", root / "mano.pkl"]
    small = ["--material", material, "--variety", 8, "--batch-size", 4, "--device", "cpu"]
    handhold("train", *OPTIONS[kind], *data, *small, "--steps", 2, "--rate", 0, "-o", tmp_path)

    before, (line,), new = json.loads(metadata["progress"]), log_of(tmp_path), load_file(tmp_path / CHECKPOINT_FILE)
    assert (line["steps"], line["samples"]) == (2, before["samples"] + 4) and line["seconds"] > before["seconds"]
    assert new.keys() == old.keys()
    for name, value in old.items():
        if name.endswith(".step"):
            assert new[name] == 2, name
        elif name.startswith(OPTIMIZER):
            assert 0.89 < new[name].mean() / value.mean() < 1, name
        elif not name.endswith(("running_mean", "running_var", "num_batches_tracked")):
            assert torch.equal(new[name], value), name
    shutil.rmtree(tmp_path)
