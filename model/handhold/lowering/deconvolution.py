"""Replace transposed convolutions with ordinary ones, for which ONNX Runtime has far better kernels."""

from itertools import product

import onnx

from handhold.lowering.rewrite import Rewrite, attributes


def without_deconvolutions(model: onnx.ModelProto) -> onnx.ModelProto:
    """A 4×4 one of stride 2 is four 2×2 convolutions: one for each corner of the 2×2 blocks of its result."""
    graph, replaced = Rewrite(model), set()
    for node in graph.original:
        if (
            node.op_type == "ConvTranspose"
            and attributes(node)["pads"] + attributes(node)["strides"] == [1] * 4 + [2] * 2
        ):
            unit, corners = graph.unit(node), []
            for row, column in product((0, 1), repeat=2):
                taps = graph.op("Slice", node.input[1], [3 - row, 3 - column], [-5, -5], [2, 3], [-2, -2])
                kernel, pads = graph.op("Transpose", taps, perm=[1, 0, 2, 3]), [1 - row, 1 - column, row, column]
                corner = graph.op("Conv", node.input[0], kernel, *node.input[2:], pads=pads, kernel_shape=[2, 2])
                for after in unit.nodes[1:]:
                    corner = graph.op(after.op_type, corner, *after.input[1:], **attributes(after))
                corners.append(corner)
            graph.op("DepthToSpace", graph.op("Concat", *corners, axis=1), blocksize=2, output=unit.output)
            replaced |= {step.output[0] for step in unit.nodes}
        elif node.output[0] not in replaced:
            graph.keep(node)
    return graph.finish()
