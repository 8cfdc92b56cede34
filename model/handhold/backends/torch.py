"""PyTorch, on CUDA or the CPU."""

from collections.abc import Callable
from functools import partial

import torch

from handhold.backends.protocol import Arrays
from handhold.bundle import WEIGHTS_FILE, Bundle
from handhold.errors import ModelError
from handhold.network.compact import load_network
from handhold.network.graphs import GRAPHS, Named
from handhold.network.paper import load_paper_network
from handhold.network.paper_config import PAPER_NAMES


class TorchBackend:
    name = "torch"
    network: torch.nn.Module
    _graphs: dict[str, Callable[[Named], Named]]

    def __init__(self, bundle: Bundle, device: str) -> None:
        if device == "cuda" and not torch.cuda.is_available():
            raise ModelError(
                "PyTorch cannot use CUDA here. Install a CUDA build on a machine with an NVIDIA card, or use the CPU."
            )
        self.device = "cuda" if device != "cpu" and torch.cuda.is_available() else "cpu"
        if bundle.manifest.name in PAPER_NAMES:
            self.network = paper = load_paper_network(bundle.folder / WEIGHTS_FILE)
            self._graphs = {"paper": paper.serve}
        else:
            self.network = compact = load_network(bundle.folder / WEIGHTS_FILE)
            self._graphs = {name: partial(function, compact) for name, function in GRAPHS.items()}
        self.network.to(self.device)

    def run(self, graph: str, inputs: Arrays) -> Arrays:
        with torch.inference_mode():
            outputs = self._graphs[graph]({name: torch.from_numpy(a).to(self.device) for name, a in inputs.items()})
        return {name: tensor.cpu().numpy() for name, tensor in outputs.items()}
