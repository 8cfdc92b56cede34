"""Run an ONNX graph the way a GPU needs: at a few fixed batch sizes, warmed up, with buffers that never move."""

import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnxruntime
from onnxruntime import OrtValue

from handhold.backends.protocol import Arrays
from handhold.bundle.manifest import BATCH
from handhold.errors import ModelError

CUDA, CPU = "CUDAExecutionProvider", "CPUExecutionProvider"
BATCH_SIZES = (1, 4, 16)  # CUDA tunes itself again for each new shape, for hundreds of milliseconds
_TYPES = {"tensor(float)": np.float32, "tensor(uint8)": np.uint8, "tensor(int64)": np.int64}
_NO_CAPTURE = "This session cannot use the"  # how it refuses a CUDA graph if any node has no CUDA kernel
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
    try:
        return onnxruntime.InferenceSession(path, options, providers, enable_fallback=False)
    except Exception as error:  # its errors share no other base
        raise ModelError(f"ONNX Runtime {onnxruntime.__version__} cannot load {path}: {error}") from error


def _open(path: Path, batch: int, device: str) -> onnxruntime.InferenceSession:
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


class _FixedBatch:
    """A CUDA graph replays on the addresses that it recorded, so every input is copied into the same buffer."""

    def __init__(self, path: Path, batch: int, device: str) -> None:
        self.batch, self._session = batch, _open(path, batch, device)
        self._binding = self._session.io_binding()
        ones = {v.name: np.ones([batch, *v.shape[1:]], _TYPES[v.type]) for v in self._session.get_inputs()}
        ones |= {name: 0 * array for name, array in ones.items() if array.dtype == np.int64}  # object numbers
        self._inputs = {name: OrtValue.ortvalue_from_numpy(array, device, 0) for name, array in ones.items()}
        self._held = ones  # on the CPU, these arrays are the buffers
        self._outputs = {
            v.name: OrtValue.ortvalue_from_shape_and_type([batch, *v.shape[1:]], _TYPES[v.type], device, 0)
            for v in self._session.get_outputs()
        }
        for name, value in self._inputs.items():
            self._binding.bind_ortvalue_input(name, value)
        for name, value in self._outputs.items():
            self._binding.bind_ortvalue_output(name, value)
        for _ in range(3):  # tune, record, replay
            self._session.run_with_iobinding(self._binding)

    def __call__(self, inputs: Arrays) -> Arrays:
        """Takes up to `batch` rows. The last is repeated to fill the rest."""
        count = len(next(iter(inputs.values())))
        for name, array in inputs.items():
            self._inputs[name].update_inplace(array.take(range(self.batch), axis=0, mode="clip"))
        self._session.run_with_iobinding(self._binding)
        return {name: value.numpy()[:count].copy() for name, value in self._outputs.items()}


class BoundGraph:
    """Takes any number of rows, from any thread. `device` "cpu" runs the same code without a card.

    ONNX Runtime keeps a CUDA graph for each thread that runs a session, so one thread records and replays them all.
    """

    def __init__(self, path: Path, device: str) -> None:
        self._thread = ThreadPoolExecutor(1, f"handhold-{path.stem}")
        self._sizes = self._thread.submit(lambda: [_FixedBatch(path, batch, device) for batch in BATCH_SIZES]).result()

    def __call__(self, inputs: Arrays) -> Arrays:
        return self._thread.submit(self._run, inputs).result()

    def _run(self, inputs: Arrays) -> Arrays:
        count, most, parts = len(next(iter(inputs.values()))), BATCH_SIZES[-1], []
        for start in range(0, count, most):
            run = next(size for size in self._sizes if size.batch >= min(most, count - start))
            parts.append(run({name: array[start : start + most] for name, array in inputs.items()}))
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
