"""ONNX Runtime, on CUDA or the CPU."""

import os

import onnxruntime

from handhold.backends.protocol import Arrays
from handhold.bundle import Bundle
from handhold.errors import ModelError

CUDA, CPU = "CUDAExecutionProvider", "CPUExecutionProvider"
MOST_THREADS = 4  # the graphs are too small for more


class OnnxBackend:
    name = "onnx"

    def __init__(self, bundle: Bundle, device: str) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = min(MOST_THREADS, os.cpu_count() or 1)
        options.log_severity_level = 3
        # Each graph has its own threads. Spinning after one run would take the cores from the next graph's.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        # Small pieces of work, so that one thread takes over while the HTTP thread has the other's core.
        options.add_session_config_entry("session.dynamic_block_base", "4")
        providers: list[str | tuple[str, dict[str, str]]] = [CPU]
        if device != "cpu" and CUDA in onnxruntime.get_available_providers():
            onnxruntime.preload_dlls()
            providers.insert(0, (CUDA, {"cudnn_conv_algo_search": "HEURISTIC", "use_tf32": "0"}))
        self._sessions = {
            graph: onnxruntime.InferenceSession(bundle.folder / f"{graph}.onnx", options, providers)
            for graph in bundle.graphs
        }
        self._outputs = {
            graph: [output.name for output in session.get_outputs()] for graph, session in self._sessions.items()
        }
        # The GPU wheel offers CUDA without a card, and then runs on the CPU in silence.
        self.device = "cuda" if all(CUDA in session.get_providers() for session in self._sessions.values()) else "cpu"
        if device == "cuda" and self.device != "cuda":
            raise ModelError(
                "ONNX Runtime cannot use CUDA here. It needs handhold[gpu] and an NVIDIA card. Or use the CPU."
            )

    def run(self, graph: str, inputs: Arrays) -> Arrays:
        return dict(zip(self._outputs[graph], self._sessions[graph].run(None, inputs), strict=True))
