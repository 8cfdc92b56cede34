"""Write ONNX graphs that hold no weights of their own, but point into the bundle's safetensors file."""

import json
import logging
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import TypeVar

import numpy as np
import onnx
import onnxruntime
import onnxscript.optimizer
import torch
from onnx import TensorProto, helper
from torch import Tensor, nn

from handhold.bundle.manifest import BATCH, added_graph, graph_name
from handhold.errors import ModelError
from handhold.export.dead_channels import without_dead_channels
from handhold.export.deconvolution import without_deconvolutions
from handhold.export.norms import with_folded_norms
from handhold.export.prelu import without_prelus
from handhold.modeling.weights import SCALE

OPSET = 18  # later ones take GridSample off the GPU
TOLERANCE = 2e-3  # of an output's largest value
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


def _link_weights(model: onnx.ModelProto, weights: Path) -> onnx.ModelProto:
    with weights.open("rb") as file:
        size = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(size))
    # As inputs, the weights are safe from being folded into new constants.
    linked = {tensor.name: tensor.data_type for tensor in model.graph.initializer if tensor.name in header}
    for tensor in [tensor for tensor in model.graph.initializer if tensor.name in linked]:
        model.graph.input.append(helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
        model.graph.initializer.remove(tensor)
    model = onnxscript.optimizer.optimize(model)
    graph = model.graph

    def link(name: str) -> TensorProto:
        start, end = header[name]["data_offsets"]
        tensor: TensorProto = graph.initializer.add(
            name=name, data_type=_TYPES[header[name]["dtype"]], dims=header[name]["shape"]
        )
        tensor.data_location = TensorProto.EXTERNAL
        for key, text in [("location", weights.name), ("offset", 8 + size + start), ("length", end - start)]:
            tensor.external_data.add(key=key, value=str(text))
        return tensor

    for value in [value for value in graph.input if value.name in linked]:
        graph.input.remove(value)
        tensor, wanted = link(value.name), linked[value.name]
        if tensor.data_type != wanted:
            tensor.name += ".stored"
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


def write_graph(
    network: nn.Module, function: Callable[[Named], Named], examples: list[Named], path: Path, weights: Path
) -> float:
    """Export `function`, whose weights are `network`'s and lie in `weights`, beside `path`, with the prefix "network.".

    It is traced on the first of `examples` and compared with PyTorch on the others. Returns the largest difference,
    relative to each output's largest value.
    """
    traced, *others = examples
    warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning)  # PyTorch warns about its own code
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # it lists every optional package that is missing
    with torch.no_grad():
        program = torch.onnx.export(
            _Graph(network, function, list(traced)).eval(),
            (list(traced.values()),),
            input_names=list(traced),
            output_names=list(function(traced)),
            dynamic_shapes=([{0: torch.export.Dim.DYNAMIC} for _ in traced],),
            opset_version=OPSET,
            optimize=False,
            verbose=False,
        )
        assert program is not None
        values = {name: value.cpu().numpy() for name, value in network.state_dict(prefix="network.").items()}
        model = without_dead_channels(_link_weights(program.model_proto, weights), values)
        model = with_folded_norms(without_prelus(without_deconvolutions(model), values))
        path.write_bytes(model.SerializeToString())
        session, worst = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"]), 0.0
        for inputs in others:
            outputs = session.run(None, {name: value.numpy() for name, value in inputs.items()})
            for (name, expected), output in zip(function(inputs).items(), outputs, strict=True):
                difference = float(np.abs(output - expected.numpy()).max() / (expected.abs().max().item() + 1e-9))
                if not difference < TOLERANCE:
                    raise ModelError(f"In {path.name}, {name} differs from PyTorch by {difference:.2g} of its size.")
                worst = max(worst, difference)
    return worst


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
