"""Rewrites that leave a graph's results as they are, and make ONNX Runtime quicker on a CPU.

onnxslim and onnxscript's optimizer fold weights into new constants, which makes the `hand` graph 17.3 and 8.6 MB
instead of 0.1, and gains no speed. These take it from 7.2 to 6.7 ms on one EPYC core (the tenth percentile of 100
runs), all by its dead channels. The other rewrites are for other graphs.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from onnx import NodeProto

from handhold.arrays import Floats
from handhold.export.editor import GraphEditor, Layer, attributes

VECTOR = 16  # a CPU works on this many channels at once
WORTHWHILE = 0.8  # a block that would keep a larger share of its channels than this is left whole

Corners = list[list[str]]  # maps (B, C, H, W) of the even and odd rows, and in each of the even and odd columns


def rewritten(model: onnx.ModelProto, weights: Mapping[str, Floats]) -> onnx.ModelProto:
    """`model` after every rewrite. Of the values of its `weights`, only their `dead_channels` affect the result."""
    return _fold_norms(_replace_prelus(_replace_deconvolutions(_drop_dead_channels(model, weights)), weights))


def dead_channels(kernel: Floats) -> np.typing.NDArray[np.bool_]:
    """Which input channels (C,) a convolution's kernel (O, C, H, W) ignores."""
    return np.asarray(np.abs(kernel).sum((0, 2, 3)) == 0)


def _inverted_residual(graph: GraphEditor, node: NodeProto) -> list[Layer]:
    """The expansion that starts at `node`, its depthwise convolution and its projection; or nothing."""
    layers: list[Layer] = []
    conv = node if node.op_type == "Conv" else None
    for depthwise in (False, True, False):
        if conv is None or (attributes(conv)["group"] > 1) != depthwise:
            return []
        layers.append(graph.layer(conv))
        conv = graph.only_reader(layers[-1].nodes[-1], "Conv")
    return layers


def _drop_dead_channels(model: onnx.ModelProto, weights: Mapping[str, Floats]) -> onnx.ModelProto:
    """Leave out expanded channels that nothing reads. The hand encoder's last three blocks have hundreds each."""
    graph = GraphEditor(model)

    def narrow(node: NodeProto, inputs: range, channels: str, axis: int) -> None:
        for place in inputs:
            node.input[place] = graph.op("Gather", node.input[place], channels, axis=axis)

    def visit(node: NodeProto) -> list[NodeProto]:
        if layers := _inverted_residual(graph, node):
            projection = layers[-1].conv
            dead = dead_channels(weights[projection.input[1]])
            count = VECTOR * -(-max(1, int(np.sum(~dead))) // VECTOR)
            if count <= WORTHWHILE * len(dead):
                channels = graph.constant(np.argsort(dead, kind="stable")[:count].astype(np.int32))
                for step in filter(None, [step for layer in layers[:2] for step in (layer.conv, layer.norm)]):
                    narrow(step, range(1, len(step.input)), channels, 0)
                narrow(projection, range(1, 2), channels, 1)
                next(setting for setting in layers[1].conv.attribute if setting.name == "group").i = count
        return []  # the nodes were changed in place

    return graph.edit(visit)


def _corner(graph: GraphEditor, layer: Layer, row: int, column: int) -> str:
    source, weights, *bias = layer.conv.input
    taps = graph.op("Slice", weights, [3 - row, 3 - column], [-5, -5], [2, 3], [-2, -2])
    kernel, pads = graph.op("Transpose", taps, perm=[1, 0, 2, 3]), [1 - row, 1 - column, row, column]
    corner = graph.op("Conv", source, kernel, *bias, pads=pads, kernel_shape=[2, 2])
    for after in layer.nodes[1:]:
        corner = graph.op(after.op_type, corner, *after.input[1:], **attributes(after))
    return corner


def _interleave(graph: GraphEditor, corners: Corners, output: str) -> None:
    """With channels last this copies long runs. DepthToSpace would move each value alone, on one thread."""
    op = graph.op
    rows = [op("Concat", *(op("Transpose", corner, perm=[0, 2, 3, 1]) for corner in row), axis=3) for row in corners]
    shape = op("Mul", op("Gather", op("Shape", corners[0][0]), [0, 2, 3, 1]), [1, 2, 2, 1])
    op("Transpose", op("Reshape", op("Concat", *rows, axis=2), shape), perm=[0, 3, 1, 2], output=output)


def _mean(graph: GraphEditor, corners: Corners, node: NodeProto, axis: int) -> None:
    """The mean (B, C, 2·L) over rows or columns, without ever building the whole map."""
    op, pairs = graph.op, corners if axis == 3 else zip(*corners, strict=True)
    lines = [op("Add", *(op("ReduceMean", corner, [axis], keepdims=0) for corner in pair)) for pair in pairs]
    both = op("Concat", *(op("Unsqueeze", line, [3]) for line in lines), axis=3)
    op("Mul", op("Reshape", both, [0, 0, -1]), 0.5, output=node.output[0])


def _replace_deconvolutions(model: onnx.ModelProto) -> onnx.ModelProto:
    """ONNX Runtime has far better kernels for ordinary convolutions than for transposed ones.

    A transposed 4×4 one of stride 2 is four 2×2 convolutions: one for each corner of the 2×2 blocks of its result.
    """
    graph, split = GraphEditor(model), dict[str, Corners]()

    def visit(node: NodeProto) -> list[NodeProto]:
        settings = attributes(node)
        if node.op_type == "ConvTranspose" and settings["pads"] + settings["strides"] == [1] * 4 + [2] * 2:
            layer = graph.layer(node)
            split[layer.output] = [[_corner(graph, layer, row, column) for column in (0, 1)] for row in (0, 1)]
            _interleave(graph, split[layer.output], layer.output)
            return layer.nodes
        if node.op_type == "ReduceMean" and node.input[0] in split and not settings["keepdims"]:
            axes = graph.value(node.input[1]).tolist()
            if axes in ([2], [3]):
                _mean(graph, split[node.input[0]], node, axes[0])
                return [node]
        return []

    return graph.edit(visit)


def _replace_prelus(model: onnx.ModelProto, weights: Mapping[str, Floats]) -> onnx.ModelProto:
    """ONNX Runtime has to change a map's layout and back around a PReLU, but not around convolutions.

    PReLU(x) = x + (1 − slope) ReLU(−x): two scalings of channels, into which the ReLU and the sum are fused.
    """
    graph = GraphEditor(model)

    def visit(node: NodeProto) -> list[NodeProto]:
        if node.op_type != "PRelu":
            return []
        features, slopes = node.input
        while slopes not in weights:  # through the reshaping
            slopes = graph.producers[slopes].input[0]
        count = len(weights[slopes])
        scaling: dict[str, Any] = {"group": count, "kernel_shape": [1, 1], "pads": [0] * 4}
        negated = graph.op("Conv", features, graph.op("Expand", -1.0, np.array([count, 1, 1, 1])), **scaling)
        gains = graph.op("Reshape", graph.op("Sub", 1.0, slopes), [-1, 1, 1, 1])
        change = graph.op("Conv", graph.op("Relu", negated), gains, **scaling)
        graph.op("Add", change, features, output=node.output[0])
        return [node]

    return graph.edit(visit)


def _fold_norms(model: onnx.ModelProto) -> onnx.ModelProto:
    """Fold each batch norm that follows a matrix product into it. ONNX Runtime does so only after a convolution."""
    graph = GraphEditor(model)

    def visit(node: NodeProto) -> list[NodeProto]:
        if not (node.op_type == "Gemm" and attributes(node).get("transB") and (norm := graph.layer(node).norm)):
            return []
        gain, shift = graph.affine(Layer(node, norm, None))
        weights = graph.op("Mul", node.input[1], graph.op("Reshape", gain, [-1, 1]))
        graph.op("Gemm", node.input[0], weights, shift, output=norm.output[0], **attributes(node))
        return [node, norm]

    return graph.edit(visit)
