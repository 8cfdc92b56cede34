"""Turn a training run into a model bundle."""

import shutil
from functools import partial
from pathlib import Path

from handhold.bundle.hand_model import HandModel
from handhold.bundle.manifest import HAND_FILE, OBJECTS_FILE, WEIGHTS_FILE
from handhold.bundle.staging import staged_bundle
from handhold.bundle.templates import load_templates
from handhold.errors import ModelError
from handhold.export.onnx_graphs import write_graph
from handhold.modeling.compact.graphs import GRAPHS, example_inputs
from handhold.modeling.compact.network import GEOMETRY, load_network
from handhold.modeling.paper.network import is_paper_state, load_paper_network
from handhold.training import checkpoint
from handhold.training.paper.export import write_bundle


def export(run: Path, meshes: Path, output: Path) -> float:
    """Write the bundle once ONNX Runtime agrees with PyTorch, and return their largest relative difference."""
    state, progress = checkpoint.load(run / WEIGHTS_FILE)
    if not progress.samples:
        raise ModelError(f"The weights in {run} are untrained. Run `handhold train` first.")
    if is_paper_state(state):
        hand, templates = HandModel.load(meshes / HAND_FILE), list(load_templates(meshes / OBJECTS_FILE).values())
        return write_bundle(load_paper_network(run / WEIGHTS_FILE), hand, templates, progress, output)
    with staged_bundle(output, "compact", progress.samples) as folder:
        kept = {
            name: value for name, value in state.items() if name.startswith("network.") or not name.endswith(GEOMETRY)
        }
        checkpoint.save(folder / WEIGHTS_FILE, kept, progress)
        network = load_network(folder / WEIGHTS_FILE)
        shutil.copyfile(meshes / HAND_FILE, folder / HAND_FILE)
        templates = list(load_templates(meshes / OBJECTS_FILE).values())
        if len(templates) != len(network.grasp.templates):
            counts = f"{len(templates)} objects, and the weights {len(network.grasp.templates)}"
            raise ModelError(f"{meshes} holds {counts}. Give --meshes without added objects, and add them afterwards.")
        shutil.copyfile(meshes / OBJECTS_FILE, folder / OBJECTS_FILE)
        examples = [example_inputs(network, batch) for batch in (2, 1, 3)]
        worst = max(
            write_graph(
                network,
                partial(function, network),
                [e[graph] for e in examples],
                folder / f"{graph}.onnx",
                folder / WEIGHTS_FILE,
            )
            for graph, function in GRAPHS.items()
        )
    return worst
