"""PyTorch, on CUDA or the CPU."""

import torch

from handhold.backends.protocol import Arrays
from handhold.bundle import WEIGHTS_FILE, Bundle
from handhold.errors import ModelError
from handhold.network.compact import load_network
from handhold.network.graphs import GRAPHS


class TorchBackend:
    name = "torch"

    def __init__(self, bundle: Bundle, device: str) -> None:
        if device == "cuda" and not torch.cuda.is_available():
            raise ModelError(
                "PyTorch cannot use CUDA here. Install a CUDA build on a machine with an NVIDIA card, or use the CPU."
            )
        self.device = "cuda" if device != "cpu" and torch.cuda.is_available() else "cpu"
        self._network = load_network(bundle.folder / WEIGHTS_FILE).to(self.device)

    def run(self, graph: str, inputs: Arrays) -> Arrays:
        with torch.inference_mode():
            outputs = GRAPHS[graph](
                self._network, {name: torch.from_numpy(a).to(self.device) for name, a in inputs.items()}
            )
        return {name: tensor.cpu().numpy() for name, tensor in outputs.items()}
