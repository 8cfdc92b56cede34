"""What the pipeline needs of a runtime, and the choice of one. Each runtime is imported only when it is chosen."""

import logging
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from typing import Any, Protocol, TypeVar

from numpy.typing import NDArray

from handhold.bundle.manifest import PRECISIONS, Bundle, shipped_folder
from handhold.errors import ModelError
from handhold.modeling.registry import model_spec

Arrays = dict[str, NDArray[Any]]
Request = tuple[str, Arrays]  # a graph's name, and its inputs for one sample
Item = TypeVar("Item")
Result = TypeVar("Result")
_BACKENDS = {"onnx": ("OnnxBackend", "handhold[cpu] or handhold[gpu]"), "torch": ("TorchBackend", "handhold[torch]")}
_log = logging.getLogger(__name__)


class UnavailableError(ModelError):
    """A runtime is not installed, or cannot use the device. Another runtime may do."""


class Backend(Protocol):
    name: str  # "onnx" or "torch"
    device: str  # "cpu" or "cuda": the one really in use
    precision: str  # of the convolutions: "float32", "float16" or "int8"

    @property
    def lane(self) -> "Backend | None":
        """The same on half of the cores, for two threads to use at once. None if requests are better batched."""

    def run(self, requests: Sequence[Request]) -> list[Arrays]:
        """Each request's outputs. No array has a batch axis."""


class JoinedBackend:
    """Runs `graphs` on `main` and all others on `other`, and describes itself as `main` does."""

    lane = None

    def __init__(self, main: Backend, graphs: list[str], other: Backend) -> None:
        self.name, self.device, self.precision = main.name, main.device, main.precision
        self.main, self._graphs, self._other = main, graphs, other

    def run(self, requests: Sequence[Request]) -> list[Arrays]:
        ours = iter(self.main.run([request for request in requests if request[0] in self._graphs]))
        others = iter(self._other.run([request for request in requests if request[0] not in self._graphs]))
        return [next(ours if graph in self._graphs else others) for graph, _ in requests]


class WatchedBackend:
    """Calls `watch` after each round, with its requests and the seconds that they took."""

    lane = None

    def __init__(self, backend: Backend, watch: Callable[[Sequence[Request], float], object]) -> None:
        self.name, self.device, self.precision = backend.name, backend.device, backend.precision
        self._backend, self._watch = backend, watch

    def run(self, requests: Sequence[Request]) -> list[Arrays]:
        start = time.perf_counter()
        outputs = self._backend.run(requests)
        self._watch(requests, time.perf_counter() - start)
        return outputs


class TwoThreads:
    """Shares a list of work between the caller and one more thread, which delays nothing that it has not begun."""

    def __init__(self) -> None:
        self._helper = ThreadPoolExecutor(1, "handhold-helper")

    def map(self, function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        results: dict[int, Result] = {}
        queue = enumerate(items)

        def work() -> None:
            try:
                for row, item in queue:
                    results[row] = function(item)
            finally:
                deque(queue, maxlen=0)  # after a failure, leave the other thread nothing to begin

        helping = self._helper.submit(work)
        try:
            work()
        finally:
            if not helping.cancel():
                helping.result()
        return [results[row] for row in range(len(items))]


def _open(name: str, bundle: Bundle, device: str, precision: str) -> Backend:
    kind, extra = _BACKENDS[name]
    try:
        module = import_module(f"handhold.backends.{name}")
    except ImportError as error:
        raise UnavailableError(f"The {name} backend is not installed ({error}). Install {extra}.") from error
    backend: Backend = getattr(module, kind)(bundle, device, precision)
    return backend


def _open_either(backend: str, bundle: Bundle, device: str, precision: str) -> Backend:
    if backend != "auto":
        return _open(backend, bundle, device, precision)
    try:
        return _open("onnx", bundle, device, precision)
    except UnavailableError as first:
        try:
            fallback = _open("torch", bundle, device, precision)
        except ModelError as second:
            raise ModelError(f"{first} {second}") from first
        _log.warning("Falling back to PyTorch: %s", first)
        return fallback


def open_backend(bundle: Bundle, backend: str, device: str, precision: str = "float32") -> Backend:
    """`backend` is "onnx", "torch", or "auto": ONNX Runtime, and PyTorch if that is missing or cannot use `device`."""
    if backend not in ("auto", *_BACKENDS) or device not in ("auto", "cpu", "cuda"):
        raise ModelError(
            f"Backends are auto, onnx and torch; devices auto, cpu and cuda. Got {backend!r} and {device!r}."
        )
    if precision not in PRECISIONS:
        raise ModelError(f"The precisions are {', '.join(PRECISIONS)}; got {precision!r}.")
    main = _open_either(backend, bundle, device, precision)
    if not model_spec(bundle.manifest.name).full_network:
        return main
    guide = _open(main.name, Bundle.open(shipped_folder()), main.device, precision)  # finds the full network's crops
    return JoinedBackend(main, bundle.graphs, guide)
