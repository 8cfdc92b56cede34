"""Write ONNX graphs that hold no weights of their own, but point into the bundle's safetensors file."""

import json
import logging
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import onnxscript.optimizer
import torch
from onnx import TensorProto, helper
from torch import Tensor, nn

from handhold.bundle.manifest import BATCH
from handhold.errors import ModelError
from handhold.export.dead_channels import without_dead_channels
from handhold.export.deconvolution import without_deconvolutions
from handhold.export.norms import with_folded_norms

OPSET = 18  # later ones take GridSample off the GPU
TOLERANCE = 2e-3  # of an output's largest value
_TYPES = {"F16": TensorProto.FLOAT16, "F32": TensorProto.FLOAT, "I16": TensorProto.INT16, "I64": TensorProto.INT64}
Named = dict[str, Tensor]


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
    for value in [value for value in graph.input if value.name in linked]:
        graph.input.remove(value)
        entry = header[value.name]
        start, end = entry["data_offsets"]
        tensor = graph.initializer.add(name=value.name, data_type=_TYPES[entry["dtype"]], dims=entry["shape"])
        tensor.data_location = TensorProto.EXTERNAL
        for key, text in [("location", weights.name), ("offset", 8 + size + start), ("length", end - start)]:
            tensor.external_data.add(key=key, value=str(text))
        if tensor.data_type != linked[value.name]:
            tensor.name += ".stored"
            graph.node.insert(0, helper.make_node("Cast", [tensor.name], [value.name], to=linked[value.name]))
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
        model = with_folded_norms(without_deconvolutions(model))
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
