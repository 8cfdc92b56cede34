"""PyTorch, on CUDA or the CPU.

Python launches a graph's hundreds of small kernels more slowly than a card runs them. So each graph is recorded as a
CUDA graph, once for each fixed batch size, and a batch then costs one copy in, one launch and one copy out.
"""

import logging
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from importlib import import_module

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from handhold.backends import Arrays, Request
from handhold.backends.batches import BATCH_SIZES, Rounds, SampleBuffer, padded_size
from handhold.backends.torch_layers import fold_norms, halve_weights, put_channels_last
from handhold.bundle.manifest import Bundle
from handhold.errors import ModelError
from handhold.modeling.registry import model_spec

Named = dict[str, Tensor]
GraphFunction = Callable[[Named], Named]
_log = logging.getLogger(__name__)


class _Mirror:
    """A `SampleBuffer`, and its twin on the device. For a card it is pinned, so that copies do not hold Python up."""

    def __init__(self, example: Arrays, device: str) -> None:
        def allocate(shape: tuple[int, int]) -> NDArray[np.uint8]:
            self._on_host = torch.empty(shape, dtype=torch.uint8, pin_memory=device == "cuda")
            return self._on_host.numpy()

        self.samples = SampleBuffer(example, allocate)
        self._on_device = self._on_host.to(device, copy=True)
        self.tensors = {
            name: self._on_device[:, columns].view(getattr(torch, dtype.name)).view(len(self._on_device), *shape)
            for name, (columns, dtype, shape) in self.samples.fields.items()
        }

    def upload(self, count: int) -> None:
        self._on_device[:count].copy_(self._on_host[:count], non_blocking=True)

    def download(self, count: int) -> None:
        self._on_host[:count].copy_(self._on_device[:count], non_blocking=True)


class TorchGraph:
    """One graph, with a stream of its own. It learns its shapes from its first sample, and is recorded then."""

    def __init__(self, name: str, function: GraphFunction, device: str, precision: str) -> None:
        self._name, self._function, self._device, self._is_half = name, function, device, precision == "float16"
        self._stream = torch.cuda.Stream() if device == "cuda" else None  # type: ignore[no-untyped-call]
        self._mirrors: tuple[_Mirror, _Mirror] | None = None  # of the inputs and of the outputs
        self._recorded: dict[int, torch.cuda.CUDAGraph] = {}  # by batch size
        self.records = device == "cuda"  # Hooks on the layers run only if this is cleared before the first batch.

    def start(self, samples: Sequence[Arrays]) -> Callable[[], list[Arrays]]:
        count = len(samples)
        with torch.no_grad(), torch.cuda.stream(self._stream):
            inputs, outputs = self._mirrors = self._mirrors or self._prepare(samples[0])
            inputs.samples.write(samples)
            inputs.upload(count)
            if self._recorded:
                self._recorded[padded_size(count)].replay()
            else:
                self._forward(inputs, outputs, count)
            outputs.download(count)
        return partial(self._wait, outputs, count)

    def _wait(self, outputs: _Mirror, count: int) -> list[Arrays]:
        if self._stream:
            self._stream.synchronize()
        return outputs.samples.read(count)

    def _compute(self, inputs: _Mirror, count: int) -> Named:
        batch = {name: t[:count].clone(memory_format=torch.contiguous_format) for name, t in inputs.tensors.items()}
        # Autocast leaves alone what a network marks as needing float32. Its cache must not outlive a recording.
        with torch.autocast(self._device, torch.float16, enabled=self._is_half, cache_enabled=False):
            return self._function(batch)

    def _forward(self, inputs: _Mirror, outputs: _Mirror, count: int) -> None:
        for name, tensor in self._compute(inputs, count).items():
            outputs.tensors[name][:count].copy_(tensor)

    def _prepare(self, example: Arrays) -> tuple[_Mirror, _Mirror]:
        inputs = _Mirror(example, self._device)
        answer = {name: t.float() if t.is_floating_point() else t for name, t in self._compute(inputs, 1).items()}
        outputs = _Mirror({name: tensor[0].cpu().numpy() for name, tensor in answer.items()}, self._device)
        if self.records:
            self._record(partial(self._forward, inputs, outputs))
        return inputs, outputs

    def _record(self, forward: Callable[[int], None]) -> None:
        for size in BATCH_SIZES:
            forward(size)  # cuDNN chooses its kernels now, which it cannot do while they are recorded
        torch.cuda.current_stream().synchronize()
        recorded = {size: torch.cuda.CUDAGraph() for size in reversed(BATCH_SIZES)}
        pool = torch.cuda.graph_pool_handle()  # No two sizes run at once, so the smaller reuse the largest's memory.
        try:
            for size, graph in recorded.items():
                graph.capture_begin(pool=pool, capture_error_mode="thread_local")
                try:
                    forward(size)
                finally:
                    graph.capture_end()
        except RuntimeError as error:
            _log.warning("%s runs without a CUDA graph: %s", self._name, error.__context__ or error)
        else:
            self._recorded = recorded


class TorchNetworks:
    """A backend for any `networks`, which it changes for good, and the `functions` that stand for their graphs."""

    name, lane = "torch", None

    def __init__(
        self, networks: Sequence[nn.Module], functions: Mapping[str, GraphFunction], device: str, precision: str
    ) -> None:
        self.device, self.precision = device, precision
        self.networks = nn.ModuleList(networks).requires_grad_(False)
        fold_norms(self.networks)
        if precision == "float16":
            halve_weights(self.networks)
        put_channels_last(self.networks.to(device))
        if device == "cuda":  # These settings hold for the whole process.
            torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False  # 10 bits of float32's 23
            torch.backends.cuda.enable_cudnn_sdp(False)  # cuDNN would compile its attention for each shape
            torch.cuda.synchronize()  # The graphs' streams do not wait for the one that moved the weights.
        self.graphs = {name: TorchGraph(name, function, device, precision) for name, function in functions.items()}
        self._rounds = Rounds(self.graphs)

    def run(self, requests: Sequence[Request]) -> list[Arrays]:
        return self._rounds.run(requests)


class TorchBackend(TorchNetworks):
    """The networks of a bundle. float16 needs no files of its own."""

    def __init__(self, bundle: Bundle, device: str, precision: str) -> None:
        if precision not in ("float32", "float16"):
            raise ModelError(f"The torch backend runs in float32 or float16. Use the onnx backend for {precision}.")
        if device == "cuda" and not torch.cuda.is_available():
            raise ModelError(
                "PyTorch cannot use CUDA here. Install a CUDA build on a machine with an NVIDIA card, or use the CPU."
            )
        networks, functions = import_module(model_spec(bundle.manifest.name).module).load_graphs(bundle)
        chosen = "cuda" if device != "cpu" and torch.cuda.is_available() else "cpu"
        super().__init__(networks, functions, chosen, precision)
