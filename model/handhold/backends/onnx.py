"""ONNX Runtime, on CUDA or the CPU."""

import os
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnxruntime

from handhold.backends.onnx_bound import CPU, CUDA, BoundGraph, fixed_batch_options
from handhold.backends.protocol import Arrays
from handhold.bundle import INT8_CHECK_FILE, Bundle
from handhold.errors import ModelError

MOST_THREADS = 4  # the graphs are too small for more


class _CpuGraph:
    """Runs one sample at a time. It stays in the cache, and with every shape known the graph has fewer nodes."""

    def __init__(self, path: Path) -> None:
        options = fixed_batch_options(1)
        options.intra_op_num_threads = min(MOST_THREADS, os.cpu_count() or 1)
        # Each graph has its own threads. Spinning after one run would take the cores from the next graph's.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        # Small pieces of work, so that one thread takes over while the HTTP thread has the other's core.
        options.add_session_config_entry("session.dynamic_block_base", "4")
        self._session = onnxruntime.InferenceSession(path, options, [CPU])
        self._names = [output.name for output in self._session.get_outputs()]

    def __call__(self, inputs: Arrays) -> Arrays:
        count = len(next(iter(inputs.values())))
        rows = [
            self._session.run(self._names, {n: a[row : row + 1] for n, a in inputs.items()}) for row in range(count)
        ]
        return dict(
            zip(self._names, rows[0] if count == 1 else map(np.concatenate, zip(*rows, strict=True)), strict=True)
        )


def _cuda_works(path: Path) -> bool:
    """The GPU wheel offers CUDA without a card, and then runs on the CPU in silence."""
    if CUDA not in onnxruntime.get_available_providers():
        return False
    onnxruntime.preload_dlls()
    return CUDA in onnxruntime.InferenceSession(path, fixed_batch_options(1), [CUDA, CPU]).get_providers()


def _int8_is_exact(bundle: Bundle) -> bool:
    """On x86 without VNNI, sums of 8-bit products overflow in silence. The bundle holds such a sum to try."""
    session = onnxruntime.InferenceSession(bundle.folder / INT8_CHECK_FILE, providers=[CPU])
    return bool((session.run(None, {"bytes": np.full((16, 64), 255, np.uint8)})[0] == 64 * 255 * 127).all())


def _quickest(bundle: Bundle, device: str) -> str:
    if device == "cuda":
        return "float16" if "float16" in bundle.precisions else "float32"
    return "int8" if "int8" in bundle.precisions and _int8_is_exact(bundle) else "float32"


class OnnxBackend:
    name = "onnx"

    def __init__(self, bundle: Bundle, device: str, precision: str) -> None:
        self.device = "cuda" if device != "cpu" and _cuda_works(bundle.graph_file(bundle.graphs[0])) else "cpu"
        if device == "cuda" and self.device != "cuda":
            raise ModelError(
                "ONNX Runtime cannot use CUDA here. It needs handhold[gpu] and an NVIDIA card. Or use the CPU."
            )
        self.precision = _quickest(bundle, self.device) if precision == "auto" else precision
        self._graphs: dict[str, Callable[[Arrays], Arrays]] = {}
        for graph in bundle.graphs:
            path = bundle.graph_file(graph, self.precision)
            self._graphs[graph] = BoundGraph(path, "cuda") if self.device == "cuda" else _CpuGraph(path)

    def run(self, graph: str, inputs: Arrays) -> Arrays:
        return self._graphs[graph](inputs)
