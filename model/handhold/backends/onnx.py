"""ONNX Runtime, on CUDA or the CPU.

A GPU needs a few fixed batch sizes, warmed up, with buffers that never move: `BoundGraph`. A CPU runs one sample at a
time, because a sample stays in the cache and a batch would not: `CpuGraphs`.
"""

import io
import logging
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stdout
from functools import cache
from pathlib import Path

import cv2
import numpy as np
import onnxruntime
from onnxruntime import OrtValue

from handhold.backends import Arrays, Backend, Request, TwoThreads, UnavailableError
from handhold.backends.batches import BATCH_SIZES, Rounds, SampleBuffer, padded_size
from handhold.bundle.backbone import backbone_file
from handhold.bundle.manifest import BACKBONE_GRAPH, BATCH, INT8_CHECK_FILE, Bundle, graph_name
from handhold.errors import ModelError

CUDA, CPU = "CUDAExecutionProvider", "CPUExecutionProvider"
MOST_CORES = 4  # the graphs are too small for more
_TYPES = {"tensor(float)": np.float32, "tensor(uint8)": np.uint8, "tensor(int64)": np.int64}
_NO_CAPTURE = "This session cannot use the"  # how it refuses a CUDA graph if any node has no CUDA kernel
_WEIGHTS_FOLDER = "session.model_external_initializers_file_folder_path"
_log = logging.getLogger(__name__)


def fixed_batch_options(batch: int) -> onnxruntime.SessionOptions:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.add_free_dimension_override_by_name(BATCH, batch)
    return options


def open_session(
    path: Path, options: onnxruntime.SessionOptions | None, providers: Sequence[str | tuple[str, dict[str, str]]]
) -> onnxruntime.InferenceSession:
    """Without ONNX Runtime's own fallback, which prints to standard output and goes on with the CPU."""
    graph: Path | bytes = path
    if options and path.name == graph_name(BACKBONE_GRAPH):
        graph = path.read_bytes()  # only a graph that is given as bytes may have its weights elsewhere
        options.add_session_config_entry(_WEIGHTS_FOLDER, str(backbone_file().parent))
    try:
        return onnxruntime.InferenceSession(graph, options, providers, enable_fallback=False)
    except Exception as error:  # its errors share no other base
        raise ModelError(f"ONNX Runtime {onnxruntime.__version__} cannot load {path}: {error}") from error


def _open_bound(path: Path, batch: int, device: str) -> onnxruntime.InferenceSession:
    def session(**settings: str) -> onnxruntime.InferenceSession:
        cuda = [(CUDA, {"cudnn_conv_algo_search": "HEURISTIC", "use_tf32": "0"} | settings)] * (device == "cuda")
        return open_session(path, fixed_batch_options(batch), [*cuda, CPU])

    try:
        return session(enable_cuda_graph="1")
    except ModelError as error:
        if _NO_CAPTURE not in str(error):
            raise
        _log.warning("%s runs without a CUDA graph: %s", path.name, error.__cause__)
        return session()


def _example(values: Sequence[onnxruntime.NodeArg]) -> Arrays:
    """A sample that a graph can take: ones, and 0 for the number of an object."""
    return {v.name: np.full(v.shape[1:], v.type != "tensor(int64)", _TYPES[v.type]) for v in values}


class _FixedBatch:
    """A session for one batch size, bound to buffers on the device."""

    def __init__(self, path: Path, batch: int, device: str) -> None:
        self._batch, self._session = batch, _open_bound(path, batch, device)
        self._binding = self._session.io_binding()
        self.examples = _example(self._session.get_inputs()), _example(self._session.get_outputs())
        # On the CPU, these arrays are the buffers.
        self._held = [{name: np.stack([array] * batch) for name, array in one.items()} for one in self.examples]
        self._inputs, self._outputs = (
            {name: OrtValue.ortvalue_from_numpy(array, device, 0) for name, array in one.items()} for one in self._held
        )
        for name, value in self._inputs.items():
            self._binding.bind_ortvalue_input(name, value)
        for name, value in self._outputs.items():
            self._binding.bind_ortvalue_output(name, value)
        for _ in range(3):  # tune, record, replay
            self._session.run_with_iobinding(self._binding)

    def run(self, inputs: SampleBuffer, outputs: SampleBuffer) -> None:
        for name, value in self._inputs.items():
            value.update_inplace(np.ascontiguousarray(inputs.arrays[name][: self._batch]))
        self._session.run_with_iobinding(self._binding)
        for name, value in self._outputs.items():
            outputs.arrays[name][: self._batch] = value.numpy()


class BoundGraph:
    """One graph at each fixed batch size. `device` "cpu" runs the same code without a card.

    ONNX Runtime keeps a CUDA graph for each thread that runs a session, so one thread records and replays them all.
    """

    def __init__(self, path: Path, device: str) -> None:
        self._thread = ThreadPoolExecutor(1, f"handhold-{path.stem}")
        self._sizes = {size: self._thread.submit(_FixedBatch, path, size, device).result() for size in BATCH_SIZES}
        self._inputs, self._outputs = map(SampleBuffer, self._sizes[1].examples)

    def start(self, samples: Sequence[Arrays]) -> Callable[[], list[Arrays]]:
        return self._thread.submit(self._run, samples).result

    def _run(self, samples: Sequence[Arrays]) -> list[Arrays]:
        self._inputs.write(samples)
        self._sizes[padded_size(len(samples))].run(self._inputs, self._outputs)
        return self._outputs.read(len(samples))


@cache
def _share_one_arena() -> None:
    """Each session would otherwise keep its own working memory, although only two ever run at once."""
    kind = onnxruntime.OrtAllocatorType.ORT_ARENA_ALLOCATOR
    memory = onnxruntime.OrtMemoryInfo("Cpu", kind, 0, onnxruntime.OrtMemType.DEFAULT)
    onnxruntime.create_and_register_allocator(memory, onnxruntime.OrtArenaCfg({}))


class _CpuSession:
    def __init__(self, path: Path, threads: int) -> None:
        options = fixed_batch_options(1)
        options.intra_op_num_threads = threads
        # Each session has its own threads. Spinning after one run would take the cores from the next one's.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        options.add_session_config_entry("session.dynamic_block_base", "4")  # a slowed thread then takes less work
        _share_one_arena()
        options.add_session_config_entry("session.use_env_allocators", "1")
        self._session = open_session(path, options, [CPU])
        self._names = [output.name for output in self._session.get_outputs()]

    def __call__(self, inputs: Arrays) -> Arrays:
        outputs = self._session.run(self._names, {name: array[None] for name, array in inputs.items()})
        return {name: array[0] for name, array in zip(self._names, outputs, strict=True)}


class CpuGraphs:
    """One session for each graph. Requests run in turn."""

    name, device, lane = "onnx", "cpu", None

    def __init__(self, paths: Mapping[str, Path], precision: str, threads: int) -> None:
        self.precision, self._sessions = precision, {graph: _CpuSession(path, threads) for graph, path in paths.items()}

    def run(self, requests: Sequence[Request]) -> list[Arrays]:
        return [self._sessions[graph](inputs) for graph, inputs in requests]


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
    session = open_session(bundle.base.folder / INT8_CHECK_FILE, None, [CPU])
    return bool((session.run(None, {"bytes": np.full((16, 64), 255, np.uint8)})[0] == 64 * 255 * 127).all())


class OnnxBackend:
    """On a CPU, a lone request gets all the cores. Several run two at a time on half each, which wastes far less."""

    name = "onnx"

    def __init__(self, bundle: Bundle, device: str, precision: str) -> None:
        self.device = _choose_device(bundle.graph_file(bundle.base.graphs[0]), device)
        if precision not in bundle.precisions:
            known = ", ".join(bundle.precisions)
            raise ModelError(
                f"This model's precisions are {known}, not {precision!r}. `handhold quantize` adds others."
            )
        if precision == "int8" and (self.device != "cpu" or not _int8_is_exact(bundle)):
            raise ModelError("int8 runs only on a CPU with VNNI, or on ARM. Use float32, or float16 on a GPU.")
        self.precision, self._threads = precision, TwoThreads()
        self.lane: Backend | None = None
        self._run: Callable[[Sequence[Request]], list[Arrays]]
        paths = {graph: bundle.graph_file(graph, precision) for graph in bundle.graphs}
        if self.device == "cuda":
            self._run = Rounds({graph: BoundGraph(path, "cuda") for graph, path in paths.items()}).run
        else:
            cores = min(MOST_CORES, cv2.getNumberOfCPUs())  # which, unlike Python's count, heeds a container's quota
            self._run = CpuGraphs(paths, precision, cores).run
            # The paper's one graph, or a backbone, keeps every core busy alone, and is too large to load twice.
            if cores > 1 and len(paths) > 1 and BACKBONE_GRAPH not in paths:
                self.lane = CpuGraphs(paths, precision, cores // 2)

    def run(self, requests: Sequence[Request]) -> list[Arrays]:
        if (lane := self.lane) and len(requests) > 1:
            return self._threads.map(lambda request: lane.run([request])[0], requests)
        return self._run(requests)
