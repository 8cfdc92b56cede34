"""Find a graph that has been traced before. Tracing takes 5 to 20 seconds a graph, and nearly all of an export's time.

A graph holds no weights, so new weights need no new graph. Each graph carries, as its `doc_string`, a fingerprint of
all that it was made from, and is used again only where that is the same.

PyTorch's older exporter traces quicker, but is deprecated, and its `grasp` graph runs in 7.6 ms instead of 5.8.
"""

import hashlib
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import onnx
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from handhold.bundle.manifest import model_folder
from handhold.export.rewrites import dead_channels
from handhold.modeling.weights import SCALE

_GRAPH_WRITERS = ("onnx_graphs.py", "editor.py", "rewrites.py")  # a change to these may change any graph


class _Recorder(TorchDispatchMode):  # type: ignore[no-untyped-call]
    """Describes each operation that PyTorch runs: its name, its settings, and where its tensors came from."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.lines: list[str] = []
        self.labels = WeakIdKeyDictionary()

    def describe(self, tensor: Tensor) -> str:
        """A tensor without a label is a constant, which the graph holds itself, so its values count."""
        label = self.labels.get(tensor)  # type: ignore[no-untyped-call]
        label = label or hashlib.sha256(tensor.detach().cpu().numpy().tobytes()).hexdigest()
        return f"{label} {tensor.dtype} {tuple(tensor.shape)}"

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.lines.append(f"{operation} {tree_map_only(Tensor, self.describe, (args, kwargs))}")
        results = operation(*args, **(kwargs or {}))
        for place, result in enumerate(tree_leaves(results)):
            if isinstance(result, Tensor):
                self.labels[result] = f"result {place} of {len(self.lines)}"
        return results


def fingerprint(
    function: Callable[[dict[str, Tensor]], dict[str, Tensor]],
    inputs: dict[str, Tensor],
    weights: Mapping[str, Tensor],
    header: Mapping[str, Any],
) -> str:
    """A hash of what `function` does to `inputs`, and of how its `weights` are stored, by their file's `header`.

    The values of the inputs and weights do not count, except for dead channels, which the graph leaves out.
    """
    recorder = _Recorder()
    for name, tensor in inputs.items():
        recorder.labels[tensor] = name
    for name, tensor in weights.items():
        if name in header:
            dead = dead_channels(tensor.detach().cpu().numpy()).nonzero()[0].tolist() if tensor.ndim == 4 else []
            recorder.labels[tensor] = f"{name} {header[name]['dtype']} {name + SCALE in header} {dead}"
    with recorder:
        outputs = function(inputs)
    ends = [f"{name} {recorder.describe(tensor)}" for name, tensor in [*inputs.items(), *outputs.items()]]
    writers = [Path(__file__).with_name(name).read_text(encoding="utf-8") for name in _GRAPH_WRITERS]
    return hashlib.sha256("\n".join([*recorder.lines, *ends, *writers]).encode()).hexdigest()


def _cache_file(fingerprint: str) -> Path:
    """In PyTorch's cache, which `TORCH_HOME` moves. It is safe to delete."""
    return Path(torch.hub.get_dir(), "handhold-graphs", f"{fingerprint}.onnx")


def find(fingerprint: str, file_name: str) -> onnx.ModelProto | None:
    """The graph with this fingerprint: a shipped bundle's `file_name`, or one that an earlier export kept."""
    for path in (model_folder("compact") / file_name, model_folder("large") / file_name, _cache_file(fingerprint)):
        if path.is_file() and (model := onnx.load(path, load_external_data=False)).doc_string == fingerprint:
            return model
    return None


def keep(model: onnx.ModelProto) -> None:
    path = _cache_file(model.doc_string)
    unfinished = path.with_suffix(f".{os.getpid()}")  # another export must never read half a file
    with suppress(OSError):  # a read-only home only makes the next export slower
        path.parent.mkdir(parents=True, exist_ok=True)
        unfinished.write_bytes(model.SerializeToString())
        unfinished.replace(path)
