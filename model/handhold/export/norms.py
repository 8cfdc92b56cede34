"""Fold each batch norm that follows a matrix product into it. ONNX Runtime does so only after a convolution."""

import onnx

from handhold.export.rewrite import Rewrite, Unit, attributes


def with_folded_norms(model: onnx.ModelProto) -> onnx.ModelProto:
    graph, folded = Rewrite(model), set()
    for node in graph.original:
        if node.op_type == "Gemm" and attributes(node).get("transB") and (norm := graph.unit(node).norm):
            gain, shift = graph.affine(Unit(node, norm, None))
            weights = graph.op("Mul", node.input[1], graph.op("Reshape", gain, [-1, 1]))
            graph.op("Gemm", node.input[0], weights, shift, output=norm.output[0], **attributes(node))
            folded.add(norm.output[0])
        elif node.output[0] not in folded:
            graph.keep(node)
    return graph.finish()
