"""The runtimes that run a bundle's graphs. Each is imported only when it is chosen."""

import logging
from importlib import import_module

from handhold.backends.protocol import Backend, UnavailableError
from handhold.bundle.manifest import Bundle
from handhold.errors import ModelError

_log = logging.getLogger(__name__)
_BACKENDS = {"onnx": ("OnnxBackend", "handhold[cpu] or handhold[gpu]"), "torch": ("TorchBackend", "handhold[torch]")}


def _open(name: str, bundle: Bundle, device: str, precision: str) -> Backend:
    kind, extra = _BACKENDS[name]
    try:
        module = import_module(f"handhold.backends.{name}")
    except ImportError as error:
        raise UnavailableError(f"The {name} backend is not installed ({error}). Install {extra}.") from error
    backend: Backend = getattr(module, kind)(bundle, device, precision)
    return backend


def open_backend(bundle: Bundle, backend: str, device: str, precision: str = "float32") -> Backend:
    """`backend` is "onnx", "torch", or "auto": ONNX Runtime, and PyTorch if that is missing or cannot use `device`."""
    if backend not in ("auto", *_BACKENDS) or device not in ("auto", "cpu", "cuda"):
        raise ModelError(
            f"Backends are auto, onnx and torch; devices auto, cpu and cuda. Got {backend!r} and {device!r}."
        )
    if precision not in bundle.precisions:
        known = ", ".join(bundle.precisions)
        raise ModelError(f"This model's precisions are {known}; got {precision!r}. `handhold quantize` adds others.")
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
