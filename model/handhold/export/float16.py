"""Half precision for a GPU. Only the trunk changes: coordinates in metres and softmaxes need their digits.

On the `hand` graph and 28 crops, ONNX Runtime's `convert_float_to_float16`, limited to the convolutions, moves the
joints by a median of 0.41 mm, and this by 0.04 mm (both run on a CPU). It writes 10.6 MB, and this 0.1 MB.
"""

import onnx
from onnx import TensorProto

from handhold.export.editor import GraphEditor, Step, attributes, find_trunk, replace_steps


def _in_float16(graph: GraphEditor, step: Step, maps: list[str]) -> str:
    def half(name: str) -> str:
        return graph.op("Cast", name, to=TensorProto.FLOAT16)

    first, activation = step.nodes[0], step.nodes[-1]
    if step.layer:  # the norm is folded in single precision, since its variances may not fit in half
        gain, shift = graph.affine(step.layer)
        kernel = graph.op("Mul", first.input[1], graph.op("Reshape", gain, [-1, 1, 1, 1]))
        biases = [half(shift)] if step.layer.norm or len(first.input) > 2 else []
        result = graph.op("Conv", *maps, half(kernel), *biases, **attributes(first))
    else:
        result = graph.op(first.op_type, *maps, *first.input[len(maps) :], **attributes(first))
    if activation.op_type in ("Relu", "Clip"):
        result = graph.op(activation.op_type, result, *map(half, activation.input[1:]))
    return result


def to_float16(model: onnx.ModelProto) -> onnx.ModelProto:
    graph, halves = GraphEditor(model), dict[str, str]()

    def convert(step: Step) -> None:
        maps = [halves.get(name) or graph.op("Cast", name, to=TensorProto.FLOAT16) for name in step.maps]
        halves[step.output] = _in_float16(graph, step, maps)
        graph.op("Cast", halves[step.output], to=TensorProto.FLOAT, output=step.output)

    return replace_steps(graph, find_trunk(graph), convert)
