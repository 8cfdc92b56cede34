"""Write ONNX graphs that hold no weights of their own, but point into the bundle's safetensors file."""

import gc
import json
import logging
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import onnx
import onnxruntime
import onnxscript.optimizer
import torch
from onnx import TensorProto, helper
from torch import Tensor, nn

from handhold.bundle.manifest import BATCH, added_graph, graph_name
from handhold.errors import ModelError
from handhold.export import reuse
from handhold.export.rewrites import rewritten
from handhold.modeling.weights import SCALE

OPSET = 18  # later ones take GridSample off the GPU
TOLERANCE = 2e-3  # of an output's largest value
STORED = ".stored"  # what a weight's name gains while it is still in the file's type
_TYPES = {
    "I8": TensorProto.INT8,
    "F16": TensorProto.FLOAT16,
    "F32": TensorProto.FLOAT,
    "I16": TensorProto.INT16,
    "I64": TensorProto.INT64,
}
Named = dict[str, Tensor]
_Network = TypeVar("_Network", bound=nn.Module)


class _Graph(nn.Module):
    def __init__(self, network: nn.Module, function: Callable[[Named], Named], names: list[str]) -> None:
        super().__init__()
        self.network, self.function, self.names = network, function, names

    def forward(self, values: list[Tensor]) -> list[Tensor]:
        return list(self.function(dict(zip(self.names, values, strict=True))).values())


def _read_header(weights: Path) -> dict[str, Any]:
    """Each tensor's `dtype`, `shape` and `data_offsets` in a safetensors file. The offsets count from its start."""
    with weights.open("rb") as file:
        size = int.from_bytes(file.read(8), "little")
        header: dict[str, Any] = json.loads(file.read(size))
    header.pop("__metadata__", None)
    for entry in header.values():
        entry["data_offsets"] = [8 + size + offset for offset in entry["data_offsets"]]
    is_ours = any(name.startswith("network.") for name in header)  # a published file's names have no prefix
    return header if is_ours else {f"network.{name}": entry for name, entry in header.items()}


def _point_at(model: onnx.ModelProto, weights: Path) -> None:
    """Tell each of the graph's external tensors where it lies in `weights`."""
    header = _read_header(weights)
    for tensor in model.graph.initializer:
        if tensor.data_location == TensorProto.EXTERNAL:
            start, end = header[tensor.name.removesuffix(STORED)]["data_offsets"]
            del tensor.external_data[:]
            for key, text in [("location", weights.name), ("offset", start), ("length", end - start)]:
                tensor.external_data.add(key=key, value=str(text))


def _without_weights(model: onnx.ModelProto, header: Mapping[str, Any]) -> onnx.ModelProto:
    """Optimize `model`, and make its weights external tensors, with nodes that unpack those stored in fewer bits."""
    # As inputs, the weights are safe from being folded into new constants.
    linked = {tensor.name: tensor.data_type for tensor in model.graph.initializer if tensor.name in header}
    for tensor in [tensor for tensor in model.graph.initializer if tensor.name in linked]:
        model.graph.input.append(helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
        model.graph.initializer.remove(tensor)
    model = onnxscript.optimizer.optimize(model)
    graph = model.graph

    def link(name: str) -> TensorProto:
        tensor: TensorProto = graph.initializer.add(
            name=name, data_type=_TYPES[header[name]["dtype"]], dims=header[name]["shape"]
        )
        tensor.data_location = TensorProto.EXTERNAL
        return tensor

    for value in [value for value in graph.input if value.name in linked]:
        graph.input.remove(value)
        tensor, wanted = link(value.name), linked[value.name]
        if tensor.data_type != wanted:
            tensor.name += STORED
            cast = value.name
            if value.name + SCALE in header:
                cast += ".whole"
                graph.node.insert(0, helper.make_node("Mul", [cast, link(value.name + SCALE).name], [value.name]))
            graph.node.insert(0, helper.make_node("Cast", [tensor.name], [cast], to=wanted))
    for value in [*graph.input, *graph.output]:
        value.type.tensor_type.shape.dim[0].dim_param = BATCH
    del graph.value_info[:], graph.metadata_props[:]
    for item in [*graph.node, *graph.input, *graph.output, *graph.initializer]:
        del item.metadata_props[:]  # stack traces
    for node in graph.node:
        node.name = ""
    return model


def _trace(network: nn.Module, function: Callable[[Named], Named], inputs: Named) -> onnx.ModelProto:
    warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning)  # PyTorch warns about its own code
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # it lists every optional package that is missing
    gc.disable()  # the exporter makes so many objects that collecting them takes a fifth of its time
    try:
        program = torch.onnx.export(
            _Graph(network, function, list(inputs)).eval(),
            (list(inputs.values()),),
            input_names=list(inputs),
            output_names=list(function(inputs)),
            dynamic_shapes=([{0: torch.export.Dim.DYNAMIC} for _ in inputs],),
            opset_version=OPSET,
            optimize=False,
            verbose=False,
        )
    finally:
        gc.enable()
    assert program is not None
    model: onnx.ModelProto = program.model_proto
    return model


def _compare(path: Path, function: Callable[[Named], Named], examples: list[Named]) -> float:
    """The largest difference between the graph at `path` and PyTorch, relative to each output's largest value."""
    session, worst = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"]), 0.0
    for inputs in examples:
        outputs = session.run(None, {name: value.numpy() for name, value in inputs.items()})
        for (name, expected), output in zip(function(inputs).items(), outputs, strict=True):
            difference = float(np.abs(output - expected.numpy()).max() / (expected.abs().max().item() + 1e-9))
            if not difference < TOLERANCE:
                raise ModelError(f"In {path.name}, {name} differs from PyTorch by {difference:.2g} of its size.")
            worst = max(worst, difference)
    return worst


@torch.no_grad()
def write_graph(
    network: nn.Module, function: Callable[[Named], Named], examples: list[Named], path: Path, weights: Path
) -> float:
    """Export `function`, whose weights are `network`'s and lie in `weights`, beside `path`, with the prefix "network.".

    It is traced on the first of `examples`, unless the same computation has been traced before. Either way it is
    compared with PyTorch on the others. Returns the largest difference, relative to each output's largest value.
    """
    traced, *others = examples
    header, state = _read_header(weights), network.eval().state_dict(prefix="network.", keep_vars=True)
    fingerprint = reuse.fingerprint(function, traced, state, header)
    model = reuse.find(fingerprint, path.name)
    if model is None:
        values = {name: value.detach().cpu().numpy() for name, value in state.items()}
        model = rewritten(_without_weights(_trace(network, function, traced), header), values)
        model.doc_string = fingerprint
    _point_at(model, weights)
    path.write_bytes(model.SerializeToString())
    difference = _compare(path, function, others)
    reuse.keep(model)
    return difference


def write_graphs(
    network: _Network,
    graphs: Mapping[str, Callable[[_Network, Named], Named]],
    examples: Callable[[int], dict[str, Named]],
    weights: Path,
    added: int = 0,
) -> float:
    """`write_graph` for each of `graphs`, beside `weights`. `examples` gives their inputs at a batch size."""
    batches = [examples(size) for size in (2, 1, 3)]
    paths = {graph: weights.with_name(graph_name(added_graph(graph, added))) for graph in graphs}
    return max(
        write_graph(network, partial(function, network), [batch[graph] for batch in batches], paths[graph], weights)
        for graph, function in graphs.items()
    )
