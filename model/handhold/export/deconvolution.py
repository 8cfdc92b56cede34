"""Replace transposed convolutions with ordinary ones, for which ONNX Runtime has far better kernels."""

import onnx
from onnx import NodeProto

from handhold.export.rewrite import Rewrite, Unit, attributes

Corners = list[list[str]]  # maps (B, C, H, W) of the even and odd rows, and in each of the even and odd columns


def _corner(graph: Rewrite, unit: Unit, row: int, column: int) -> str:
    source, weights, *bias = unit.conv.input
    taps = graph.op("Slice", weights, [3 - row, 3 - column], [-5, -5], [2, 3], [-2, -2])
    kernel, pads = graph.op("Transpose", taps, perm=[1, 0, 2, 3]), [1 - row, 1 - column, row, column]
    corner = graph.op("Conv", source, kernel, *bias, pads=pads, kernel_shape=[2, 2])
    for after in unit.nodes[1:]:
        corner = graph.op(after.op_type, corner, *after.input[1:], **attributes(after))
    return corner


def _interleave(graph: Rewrite, corners: Corners, output: str) -> None:
    """With channels last this copies long runs. DepthToSpace would move each value alone, on one thread."""
    op = graph.op
    rows = [op("Concat", *(op("Transpose", corner, perm=[0, 2, 3, 1]) for corner in row), axis=3) for row in corners]
    shape = op("Mul", op("Gather", op("Shape", corners[0][0]), [0, 2, 3, 1]), [1, 2, 2, 1])
    op("Transpose", op("Reshape", op("Concat", *rows, axis=2), shape), perm=[0, 3, 1, 2], output=output)


def _mean(graph: Rewrite, corners: Corners, node: NodeProto, axis: int) -> None:
    """The mean (B, C, 2·L) over rows or columns, without ever building the whole map."""
    op, pairs = graph.op, corners if axis == 3 else zip(*corners, strict=True)
    lines = [op("Add", *(op("ReduceMean", corner, [axis], keepdims=0) for corner in pair)) for pair in pairs]
    both = op("Concat", *(op("Unsqueeze", line, [3]) for line in lines), axis=3)
    op("Mul", op("Reshape", both, [0, 0, -1]), 0.5, output=node.output[0])


def without_deconvolutions(model: onnx.ModelProto) -> onnx.ModelProto:
    """A 4×4 one of stride 2 is four 2×2 convolutions: one for each corner of the 2×2 blocks of its result."""
    graph, replaced, split = Rewrite(model), set(), dict[str, Corners]()
    for node in graph.original:
        settings = attributes(node)
        if node.op_type == "ConvTranspose" and settings["pads"] + settings["strides"] == [1] * 4 + [2] * 2:
            unit = graph.unit(node)
            split[unit.output] = [[_corner(graph, unit, row, column) for column in (0, 1)] for row in (0, 1)]
            _interleave(graph, split[unit.output], unit.output)
            replaced |= {step.output[0] for step in unit.nodes}
        elif (
            node.op_type == "ReduceMean"
            and node.input[0] in split
            and not settings["keepdims"]
            and (axes := graph.value(node.input[1]).tolist()) in ([2], [3])
        ):
            _mean(graph, split[node.input[0]], node, axes[0])
        elif node.output[0] not in replaced:
            graph.keep(node)
    return graph.finish()
