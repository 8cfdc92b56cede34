"""PyTorch, on CUDA or the CPU."""

from collections.abc import Callable, Sequence
from functools import partial

import torch

from handhold.backends.protocol import Arrays, Request, in_batches
from handhold.bundle.manifest import DETECTION_FILE, WEIGHTS_FILE, Bundle, added_graph, added_weights
from handhold.errors import ModelError
from handhold.modeling.compact.graphs import DETECTION_GRAPHS, GRAPHS, OBJECT_GRAPHS, Named
from handhold.modeling.compact.network import load_added, load_detection, load_network
from handhold.modeling.paper.config import PAPER_NAMES
from handhold.modeling.paper.network import load_paper_network


class TorchBackend:
    name, precision, lane = "torch", "float32", None
    _graphs: dict[str, Callable[[Named], Named]]

    def __init__(self, bundle: Bundle, device: str, precision: str) -> None:
        if precision != self.precision:
            raise ModelError(f"The torch backend runs in float32 only. Use the onnx backend for {precision}.")
        if device == "cuda" and not torch.cuda.is_available():
            raise ModelError(
                "PyTorch cannot use CUDA here. Install a CUDA build on a machine with an NVIDIA card, or use the CPU."
            )
        self.device = "cuda" if device != "cpu" and torch.cuda.is_available() else "cpu"
        if self.device == "cuda":  # TF32 keeps 10 bits of a float32's 23. These settings hold for the whole process.
            torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
        self.networks = torch.nn.ModuleList()
        if bundle.manifest.name in PAPER_NAMES:
            self.networks.append(paper := load_paper_network(bundle.folder / WEIGHTS_FILE))
            self._graphs = {"paper": paper.serve}
        else:
            self.networks.append(compact := load_network(bundle.folder / WEIGHTS_FILE))
            self._graphs = {name: partial(function, compact) for name, function in GRAPHS.items()}
            self.networks.append(detection := load_detection(bundle.detection.folder / DETECTION_FILE))
            self._graphs |= {name: partial(function, detection) for name, function in DETECTION_GRAPHS.items()}
        for number in range(1, bundle.added + 1):
            self.networks.append(added := load_added(bundle.folder / added_weights(number)))
            self._graphs |= {added_graph(name, number): partial(run, added) for name, run in OBJECT_GRAPHS.items()}
        self.networks.to(self.device)

    def run(self, requests: Sequence[Request]) -> list[Arrays]:
        return in_batches(self._run, requests)

    def _run(self, graph: str, inputs: Arrays) -> Arrays:
        with torch.inference_mode():
            outputs = self._graphs[graph]({name: torch.from_numpy(a).to(self.device) for name, a in inputs.items()})
        return {name: tensor.cpu().numpy() for name, tensor in outputs.items()}
