"""Eight-bit arithmetic for the trunk, on a CPU. Heads and geometry stay in float32."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from handhold.backends import Arrays
from handhold.export.ranges import Coding, choose_codings, measure
from handhold.export.rewrite import Rewrite, Unit, attributes
from handhold.export.trunk import Step, find_trunk, replace_steps

_CHANNELS = [-1, 1, 1]  # the shape that spreads a vector over a map's channels, or over a kernel's inputs
STEM = 3  # first steps that stay in float32: rounding hurts them most, and they are too narrow to gain from it


class _Lowering:
    def __init__(self, graph: Rewrite, codings: dict[str, Coding]) -> None:
        self._graph, self._codings, self._op = graph, codings, graph.op
        self._bytes: dict[str, str] = {}

    def _scales(self, name: str) -> str:
        coding = self._codings[name]
        return self._op("Mul", self._op("Cast", coding.profile, to=TensorProto.FLOAT), coding.step)

    def _zero(self, name: str) -> np.uint8:
        return np.uint8(self._codings[name].zero)

    def _coded(self, name: str) -> str:
        if name not in self._bytes:
            scaled = self._op("Mul", name, self._op("Reshape", self._op("Reciprocal", self._scales(name)), _CHANNELS))
            self._bytes[name] = self._op("QuantizeLinear", scaled, 1.0, self._zero(name))
        return self._bytes[name]

    def _convolve(self, unit: Unit) -> str:
        op, settings, (source, kernel, *_) = self._op, attributes(unit.conv), unit.conv.input
        (gain, shift), scales, zero = self._graph.affine(unit), self._scales(source), self._zero(source)
        if depthwise := settings.get("group", 1) > 1:
            gain = op("Mul", gain, scales)
        else:
            kernel = op("Mul", kernel, op("Reshape", scales, _CHANNELS))
        high, low = (op(end, kernel, [1, 2, 3], keepdims=0) for end in ("ReduceMax", "ReduceMin"))
        count = op("Mul", op("Max", high, op("Neg", low)), op("Div", op("Abs", gain), 127.0))  # of the accumulator
        count = op("Max", count, op("Mul", op("Abs", shift), 1e-9), 1e-30)  # a dead filter's bias must fit in 32 bits
        steps, no_zeros = op("Div", count, gain), np.zeros(len(self._codings[unit.output].profile), np.int8)
        weights = op("QuantizeLinear", kernel, steps, no_zeros, axis=0)
        # The bias takes back what rounding the weights adds on average.
        usual = op("Sub", op("Cast", self._codings[source].usual, to=TensorProto.FLOAT), float(zero))
        product, axes = ("Mul", [1, 2, 3]) if depthwise else ("MatMul", [2, 3])
        exact, rounded = (
            op(product, op("ReduceSum", taps, axes, keepdims=0), usual)
            for taps in (kernel, op("Cast", weights, to=TensorProto.FLOAT))
        )
        bias = op("Add", op("Div", shift, count), op("Sub", op("Div", exact, steps), rounded))
        bias = op("Cast", op("Round", bias), to=TensorProto.INT32)
        factors, zeros = op("Div", count, self._scales(unit.output)), (np.int8(0), 1.0, self._zero(unit.output))
        return op("QLinearConv", self._coded(source), 1.0, zero, weights, factors, *zeros, bias, **settings)

    def lower(self, step: Step) -> None:
        """Bytes saturate at the ends of their range, which does the work of a ReLU or ReLU6."""
        op, first, name = self._op, step.nodes[0], step.output
        if step.unit:
            result = self._convolve(step.unit)
        elif first.op_type == "Add":
            a, b, total = ((self._codings[n].step, self._zero(n)) for n in (*step.maps, name))
            left, right = map(self._coded, step.maps)
            result = op("QLinearAdd", left, *a, right, *b, *total, domain="com.microsoft")
        else:
            result = op(first.op_type, self._coded(first.input[0]), *first.input[1:], **attributes(first))
        self._bytes[name] = result
        counts = op("DequantizeLinear", result, 1.0, self._zero(name))
        op("Mul", counts, op("Reshape", self._scales(name), _CHANNELS), output=name)


def to_int8(model: onnx.ModelProto, examples: Iterable[Arrays], folder: Path, head: int = 0) -> onnx.ModelProto:
    """`examples` are typical inputs, and `folder` holds the model's weights. The last `head` steps stay in float32."""
    graph = Rewrite(model)
    steps = dict(list(find_trunk(graph).items())[STEM : -head or None])
    names = list(dict.fromkeys(name for step in steps.values() for name in (*step.maps, step.output)))
    lowering = _Lowering(graph, choose_codings(steps.values(), measure(model, names, examples, folder)))
    return replace_steps(graph, steps, lowering.lower)


def overflow_check() -> onnx.ModelProto:
    """A graph that multiplies `bytes` (16, 64) by the largest weights, to show whether a CPU's sums overflow."""
    weights = numpy_helper.from_array(np.full((64, 16), 127, np.int8), "weights")
    given = helper.make_tensor_value_info("bytes", TensorProto.UINT8, [16, 64])
    sums = helper.make_tensor_value_info("sums", TensorProto.INT32, [16, 16])
    product = helper.make_node("MatMulInteger", ["bytes", "weights"], ["sums"])
    graph = helper.make_graph([product], "check", [given], [sums], [weights])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=8)
