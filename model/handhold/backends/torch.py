"""PyTorch, on CUDA or the CPU."""

from collections.abc import Callable, Sequence
from importlib import import_module

import torch

from handhold.backends import Arrays, Request, in_batches
from handhold.bundle.manifest import Bundle
from handhold.errors import ModelError
from handhold.modeling.registry import model_spec


class TorchBackend:
    name, precision, lane = "torch", "float32", None
    _graphs: dict[str, Callable[[dict[str, torch.Tensor]], dict[str, torch.Tensor]]]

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
        networks, self._graphs = import_module(model_spec(bundle.manifest.name).module).load_graphs(bundle)
        self.networks = torch.nn.ModuleList(networks).to(self.device)

    def run(self, requests: Sequence[Request]) -> list[Arrays]:
        return in_batches(self._run, requests)

    def _run(self, graph: str, inputs: Arrays) -> Arrays:
        with torch.inference_mode():
            outputs = self._graphs[graph]({name: torch.from_numpy(a).to(self.device) for name, a in inputs.items()})
        return {name: tensor.cpu().numpy() for name, tensor in outputs.items()}
