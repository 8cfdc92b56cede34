"""Turn a training run into a model bundle."""

import shutil
from functools import partial
from pathlib import Path

from handhold.bundle.hand_model import HandModel
from handhold.bundle.manifest import (
    CONFIG_FILE,
    DETECTION_FILE,
    HAND_FILE,
    OBJECTS_FILE,
    WEIGHTS_FILE,
    Bundle,
    staged_bundle,
)
from handhold.bundle.templates import load_templates
from handhold.errors import ModelError
from handhold.export.onnx_graphs import write_graphs
from handhold.export.paper import write_bundle
from handhold.modeling import checkpoint
from handhold.modeling.checkpoint import Progress
from handhold.modeling.compact.graphs import DETECTION_GRAPHS, GRAPHS, example_crops, example_inputs
from handhold.modeling.compact.network import GEOMETRY, DetectionNetwork, check_meshes, load_detection, load_network
from handhold.modeling.large.heads import is_large_state
from handhold.modeling.paper.network import is_paper_state, load_paper_network
from handhold.modeling.registry import COMPACT
from handhold.modeling.weights import packed
from handhold.pipeline.config import PipelineConfig


def export(run: Path, meshes: Path, output: Path) -> float:
    """Write the bundle once ONNX Runtime agrees with PyTorch, and return their largest relative difference."""
    state, progress = checkpoint.load(run / WEIGHTS_FILE)
    if not progress.samples:
        raise ModelError(f"The weights in {run} are untrained. Run `handhold train` first.")
    if is_large_state(state):
        raise ModelError(f"{run} holds the large model's heads, whose bundle `train-detection` writes itself.")
    if is_paper_state(state):
        hand, templates = HandModel.load(meshes / HAND_FILE), list(load_templates(meshes / OBJECTS_FILE).values())
        return write_bundle(load_paper_network(run / WEIGHTS_FILE), hand, templates, progress, output)
    with staged_bundle(output, COMPACT.name, progress.samples) as folder:
        kept = {
            name: value for name, value in state.items() if name.startswith("network.") or not name.endswith(GEOMETRY)
        }
        checkpoint.save(folder / WEIGHTS_FILE, packed(kept), progress)
        network = load_network(folder / WEIGHTS_FILE)
        shutil.copyfile(meshes / HAND_FILE, folder / HAND_FILE)
        templates = list(load_templates(meshes / OBJECTS_FILE).values())
        if len(templates) != len(network.grasp.templates):
            counts = f"{len(templates)} objects, and the weights {len(network.grasp.templates)}"
            raise ModelError(f"{meshes} holds {counts}. Give --meshes without added objects, and add them afterwards.")
        check_meshes(run, state, HandModel.load(meshes / HAND_FILE), templates)
        shutil.copyfile(meshes / OBJECTS_FILE, folder / OBJECTS_FILE)
        return write_graphs(network, GRAPHS, partial(example_inputs, network), folder / WEIGHTS_FILE)


def export_detection(
    network: DetectionNetwork, progress: Progress, config: PipelineConfig, base: Bundle, output: Path
) -> None:
    """Write `base` with `network` as its detection stages, and with `config`."""
    with staged_bundle(output, base.manifest.name, base.manifest.samples) as folder:
        for name in base.manifest.files:
            if name.split(".")[0] not in DETECTION_GRAPHS:
                shutil.copyfile(base.folder / name, folder / name)
        config.save(folder / CONFIG_FILE)
        state = checkpoint.halved(network.state_dict(prefix="network."))
        checkpoint.save(folder / DETECTION_FILE, packed(state), progress)
        write_graphs(load_detection(folder / DETECTION_FILE), DETECTION_GRAPHS, example_crops, folder / DETECTION_FILE)
