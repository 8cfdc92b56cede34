"""Edit an ONNX graph: one walk over its nodes, and what rewrites and quantization need to recognise on the way."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike, NDArray
from onnx import NodeProto, helper, numpy_helper


def attributes(node: NodeProto) -> dict[str, Any]:
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


@dataclass(frozen=True)
class Layer:
    """A convolution, with the batch norm and the ReLU or ReLU6 that alone read its result."""

    conv: NodeProto
    norm: NodeProto | None
    activation: NodeProto | None

    @property
    def nodes(self) -> list[NodeProto]:
        return [node for node in (self.conv, self.norm, self.activation) if node is not None]

    @property
    def output(self) -> str:
        return str(self.nodes[-1].output[0])


class GraphEditor:
    """Makes one edited copy of `model`; see `edit`."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self._model = deepcopy(model)
        self.original = list(deepcopy(model).graph.node)
        self.producers = {name: node for node in self.original for name in node.output}
        self._readers: dict[str, list[NodeProto]] = defaultdict(list)
        for node in self.original:
            for name in node.input:
                self._readers[name].append(node)
        self._nodes: list[NodeProto] = []
        self._constants: dict[tuple[str, tuple[int, ...], bytes], str] = {}
        taken = [*self.producers, *(tensor.name for tensor in model.graph.initializer)]
        self._count = max((int(name[1:]) for name in taken if re.fullmatch(r"_\d+", name)), default=0)

    def only_reader(self, node: NodeProto, *kinds: str) -> NodeProto | None:
        """The node of one of `kinds` that alone reads `node`'s result, if there is one."""
        readers = self._readers[node.output[0]]
        return readers[0] if len(readers) == 1 and readers[0].op_type in kinds else None

    def value(self, name: str) -> NDArray[Any]:
        """Of a constant that the graph itself holds."""
        return numpy_helper.to_array(next(tensor for tensor in self._model.graph.initializer if tensor.name == name))

    def layer(self, conv: NodeProto) -> Layer:
        norm = self.only_reader(conv, "BatchNormalization")
        return Layer(conv, norm, self.only_reader(norm or conv, "Relu", "Clip"))

    def affine(self, layer: Layer) -> tuple[str, str]:
        """The gain and the shift, for each output channel or for all, that follow the layer's bare convolution."""
        bias = layer.conv.input[2] if len(layer.conv.input) > 2 else self.constant(0.0)
        if layer.norm is None:
            return self.constant(1.0), bias
        scale, offset, mean, variance = layer.norm.input[1:]
        gain = self.op("Div", scale, self.op("Sqrt", self.op("Add", variance, attributes(layer.norm)["epsilon"])))
        return gain, self.op("Add", offset, self.op("Mul", gain, self.op("Sub", bias, mean)))

    def _name(self) -> str:
        self._count += 1
        return f"_{self._count}"

    def constant(self, value: ArrayLike) -> str:
        array = np.asarray(value)
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        key = (array.dtype.str, array.shape, array.tobytes())
        if key not in self._constants:
            self._constants[key] = self._name()
            self._model.graph.initializer.append(numpy_helper.from_array(array, self._constants[key]))
        return self._constants[key]

    def op(self, kind: str, *inputs: ArrayLike, output: str = "", **settings: Any) -> str:
        """Add a node, and return its output's name. An input is a name, or else a constant."""
        names = [value if isinstance(value, str) else self.constant(value) for value in inputs]
        self._nodes.append(helper.make_node(kind, names, [output or self._name()], **settings))
        return str(self._nodes[-1].output[0])

    def edit(self, visit: Callable[[NodeProto], Sequence[NodeProto]]) -> onnx.ModelProto:
        """Show each node to `visit`, in order, and return the edited model.

        `visit` adds nodes with `op`, and returns those of the original that they replace. If none, the node stays.
        """
        replaced: set[str] = set()
        for node in self.original:
            if node.output[0] not in replaced:
                if nodes := visit(node):
                    replaced.update(each.output[0] for each in nodes)
                else:
                    self._nodes.append(node)
        return self._pruned()

    def _pruned(self) -> onnx.ModelProto:
        """The new model, without what its outputs do not need."""
        graph, nodes = self._model.graph, []
        needed = {output.name for output in graph.output}
        for node in reversed(self._nodes):
            if needed.intersection(node.output):
                needed.update(node.input)
                nodes.append(node)
        tensors = [tensor for tensor in graph.initializer if tensor.name in needed]
        del graph.node[:], graph.initializer[:], graph.value_info[:]
        graph.node.extend(reversed(nodes))
        graph.initializer.extend(tensors)
        for domain in {node.domain for node in nodes} - {entry.domain for entry in self._model.opset_import}:
            self._model.opset_import.append(helper.make_opsetid(domain, 1))
        return self._model


@dataclass(frozen=True)
class Step:
    """A convolution's `layer`, a sum of two maps with its ReLU, or a node that only picks among one map's values."""

    nodes: list[NodeProto]
    maps: list[str]  # that it reads
    layer: Layer | None = None

    @property
    def output(self) -> str:
        return str(self.nodes[-1].output[0])


def _picks(node: NodeProto) -> bool:
    return node.op_type == "MaxPool" or (node.op_type == "Resize" and attributes(node)["mode"] == b"nearest")


def find_trunk(graph: GraphEditor) -> dict[str, Step]:
    """The part of a graph that works on feature maps. It holds nearly all the arithmetic, and needs few digits.

    The steps come in order, each under the name of its first node's output.
    """
    steps: dict[str, Step] = {}
    maps: set[str] = set()
    for node in graph.original:
        if node.op_type == "Conv" and len(attributes(node)["pads"]) == 4:
            layer = graph.layer(node)
            step = Step(layer.nodes, node.input[:1], layer)
        elif node.op_type == "Add" and maps.issuperset(node.input):
            step = Step([node, *filter(None, [graph.only_reader(node, "Relu")])], node.input[:])
        elif _picks(node) and node.input[0] in maps:
            step = Step([node], node.input[:1])
        else:
            continue
        steps[node.output[0]] = step
        maps.add(step.output)
    return steps


def replace_steps(graph: GraphEditor, steps: Mapping[str, Step], convert: Callable[[Step], None]) -> onnx.ModelProto:
    """Keep every other node. `convert` must add nodes that give its step's output."""

    def visit(node: NodeProto) -> list[NodeProto]:
        if not (step := steps.get(node.output[0])):
            return []
        convert(step)
        return step.nodes

    return graph.edit(visit)
