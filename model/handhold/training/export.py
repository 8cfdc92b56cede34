"""Turn a training run into a model bundle."""

import shutil
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from handhold.bundle import HAND_FILE, OBJECTS_FILE, WEIGHTS_FILE, Bundle
from handhold.errors import ModelError
from handhold.network.compact import load_network
from handhold.network.graphs import GRAPHS, example_inputs
from handhold.training import checkpoint
from handhold.training.onnx_graphs import write_graph


def export(run: Path, meshes: Path, output: Path) -> float:
    """Write the bundle once ONNX Runtime agrees with PyTorch, and return their largest relative difference."""
    state, progress = checkpoint.load(run / WEIGHTS_FILE)
    if not progress.samples:
        raise ModelError(f"The weights in {run} are untrained. Run `handhold train` first.")
    with TemporaryDirectory() as temporary:
        folder = Path(temporary)
        checkpoint.save(folder / WEIGHTS_FILE, {k: v for k, v in state.items() if k.startswith("network.")}, progress)
        for name in (HAND_FILE, OBJECTS_FILE):
            shutil.copyfile(meshes / name, folder / name)
        network = load_network(folder / WEIGHTS_FILE)
        examples = [example_inputs(network, batch) for batch in (2, 1, 3)]
        worst = max(
            write_graph(network, partial(function, network), [e[graph] for e in examples], folder / f"{graph}.onnx")
            for graph, function in GRAPHS.items()
        )
        Bundle.seal(folder, "compact", progress.samples, sorted(path.name for path in folder.iterdir()))
        output.mkdir(parents=True, exist_ok=True)
        for path in folder.iterdir():
            shutil.copyfile(path, output / path.name)
    return worst
