"""ONNX Runtime, on CUDA or the CPU."""

import io
import logging
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import onnxruntime

from handhold.backends.onnx_bound import CPU, CUDA, BoundGraph, fixed_batch_options, open_session
from handhold.backends.onnx_cpu import CpuGraphs
from handhold.backends.protocol import Arrays, Backend, Request, UnavailableError, in_batches
from handhold.backends.two_threads import TwoThreads
from handhold.bundle.manifest import INT8_CHECK_FILE, Bundle
from handhold.errors import ModelError

MOST_CORES = 4  # the graphs are too small for more
_log = logging.getLogger(__name__)


def _cuda_fault(path: Path) -> str | None:
    """Why the GPU wheel cannot run the graph at `path` on CUDA, which it offers even without a card."""
    with redirect_stdout(io.StringIO()) as printed:  # standard output is for results
        onnxruntime.preload_dlls()
    try:
        providers = open_session(path, fixed_batch_options(1), [CUDA, CPU]).get_providers()
    except ModelError as error:
        if not isinstance(error.__cause__, RuntimeError):  # a fault of the graph has one of ONNX Runtime's own types
            raise
        return str(error.__cause__)
    return None if CUDA in providers else printed.getvalue().strip() or "its CUDA provider did not start"


def _choose_device(path: Path, wanted: str) -> str:
    offered = CUDA in onnxruntime.get_available_providers()
    if wanted == "cpu" or (wanted == "auto" and not offered):
        return "cpu"
    fault = _cuda_fault(path) if offered else "the CPU's wheel is installed, or has overwritten the GPU's"
    if fault is None:
        return "cuda"
    if wanted == "cuda":
        raise UnavailableError(
            f"ONNX Runtime cannot use CUDA here ({fault}). It needs handhold[gpu] and an NVIDIA card. Or use the CPU."
        )
    _log.warning("Falling back to the CPU: ONNX Runtime cannot use CUDA here (%s).", fault)
    return "cpu"


def _int8_is_exact(bundle: Bundle) -> bool:
    """On x86 without VNNI, sums of 8-bit products overflow in silence. The bundle holds such a sum to try."""
    session = open_session(bundle.folder / INT8_CHECK_FILE, None, [CPU])
    return bool((session.run(None, {"bytes": np.full((16, 64), 255, np.uint8)})[0] == 64 * 255 * 127).all())


class OnnxBackend:
    """On a CPU, a lone request gets all the cores. Several run two at a time on half each, which wastes far less."""

    name = "onnx"

    def __init__(self, bundle: Bundle, device: str, precision: str) -> None:
        self.device = _choose_device(bundle.graph_file(bundle.graphs[0]), device)
        if precision == "int8" and (self.device != "cpu" or not _int8_is_exact(bundle)):
            raise ModelError("int8 runs only on a CPU with VNNI, or on ARM. Use float32, or float16 on a GPU.")
        self.precision, self._threads = precision, TwoThreads()
        self.lane: Backend | None = None
        self._run: Callable[[Sequence[Request]], list[Arrays]]
        paths = {graph: bundle.graph_file(graph, precision) for graph in bundle.graphs}
        if self.device == "cuda":
            bound = {graph: BoundGraph(path, "cuda") for graph, path in paths.items()}
            self._run = partial(in_batches, lambda graph, inputs: bound[graph](inputs))
        else:
            cores = min(MOST_CORES, cv2.getNumberOfCPUs())  # which, unlike Python's count, heeds a container's quota
            self._run = CpuGraphs(paths, precision, cores).run
            if cores > 1 and len(paths) > 1:  # the paper's one large graph keeps every core busy alone
                self.lane = CpuGraphs(paths, precision, cores // 2)

    def run(self, requests: Sequence[Request]) -> list[Arrays]:
        if (lane := self.lane) and len(requests) > 1:
            return self._threads.map(lambda request: lane.run([request])[0], requests)
        return self._run(requests)
