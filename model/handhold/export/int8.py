"""Eight-bit arithmetic for the trunk, on a CPU. Heads and geometry stay in float32.

Each channel of each map has a scale of its own, which ONNX Runtime's `quantize_static` does not offer. Given the same
layers of the `hand` graph and 28 crops, that moves the joints of 28 others by a median of 8.5 mm, and this by 1.9 mm,
at the same speed. It also writes 8.6 MB, with weights of its own, where this writes 0.2 MB.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

from handhold.arrays import Floats
from handhold.backends import Arrays
from handhold.export.editor import GraphEditor, Layer, Step, attributes, find_trunk, replace_steps

_CHANNELS = [-1, 1, 1]  # the shape that spreads a vector over a map's channels, or over a kernel's inputs
STEM = 3  # first steps that stay in float32: rounding hurts them most, and they are too narrow to gain from it
QUIETEST = 1 / 8  # of the typical channel's range: one that was silent in the examples may speak on other images
HEADROOM = 1.25  # over the largest value in the examples; clipping a value costs more than a coarser step


@dataclass(frozen=True)
class Coding:
    """Byte `q` of channel `c` stands for `(q - zero) * step * profile[c]`."""

    profile: Floats  # (C,) float16
    step: float
    zero: int
    usual: NDArray[np.uint8]  # (C,) the byte nearest each channel's mean


def _measure_ranges(model: onnx.ModelProto, names: Sequence[str], examples: Iterable[Arrays], folder: Path) -> Arrays:
    """Each channel's low end, high end and mean (3, C), for the maps in `names`. `folder` holds the weights."""
    probe = onnx.ModelProto()
    probe.CopyFrom(model)
    del probe.graph.output[:]
    probe.graph.output.extend(onnx.helper.make_empty_tensor_value_info(name) for name in names)
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(folder))
    session = onnxruntime.InferenceSession(probe.SerializeToString(), options, providers=["CPUExecutionProvider"])
    axes = (0, 2, 3)
    seen = [[(m.min(axes), m.max(axes), m.mean(axes)) for m in session.run(None, inputs)] for inputs in examples]
    return {
        name: np.array([np.min(column, 0)[0].clip(max=0), np.max(column, 0)[1].clip(min=0), np.mean(column, 0)[2]])
        for name, column in zip(names, zip(*seen, strict=True), strict=True)
    }


def _choose_codings(steps: Iterable[Step], ranges: Arrays) -> dict[str, Coding]:
    """Each channel gets a scale of its own, which the neighbouring weights absorb.

    Maps that are added have no weights between them, so they share one profile. A picked map keeps its coding.
    """
    groups, sources = {name: [name] for name in ranges}, {}
    ranges = {name: ends * [[HEADROOM], [HEADROOM], [1]] for name, ends in ranges.items()}
    for step in steps:
        if step.nodes[-1].op_type == "Clip":
            ranges[step.output] = ranges[step.output].clip(max=6)
        if step.layer is None:
            joined = list(dict.fromkeys(member for name in (*step.maps, step.output) for member in groups[name]))
            groups |= dict.fromkeys(joined, joined)
            if len(step.maps) == 1:
                sources[step.output] = step.maps[0]
    codings = {}
    for name, ends in ranges.items():
        sizes = np.mean([np.abs(ranges[member]).max(0) for member in groups[name]], axis=0)
        sizes = np.maximum(sizes, QUIETEST * sizes.mean() + 1e-12)
        profile = (sizes / sizes.max()).astype(np.float16)
        low, high = float((ends[0] / profile).min()), float((ends[1] / profile).max())
        step_size = max(high - low, 1e-12) / 255
        zero = round(-low / step_size)
        codings[name] = Coding(
            profile, step_size, zero, (ends[2] / profile / step_size + zero).round().astype(np.uint8)
        )
    return codings | {name: codings[source] for name, source in sources.items()}


class _Quantizer:
    """Adds the 8-bit form of each step, and the conversions between bytes and floats that its neighbours need."""

    def __init__(self, graph: GraphEditor, codings: dict[str, Coding]) -> None:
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

    def _convolve(self, layer: Layer) -> str:
        op, settings, (source, kernel, *_) = self._op, attributes(layer.conv), layer.conv.input
        (gain, shift), scales, zero = self._graph.affine(layer), self._scales(source), self._zero(source)
        if depthwise := settings.get("group", 1) > 1:
            gain = op("Mul", gain, scales)
        else:
            kernel = op("Mul", kernel, op("Reshape", scales, _CHANNELS))
        high, low = (op(end, kernel, [1, 2, 3], keepdims=0) for end in ("ReduceMax", "ReduceMin"))
        count = op("Mul", op("Max", high, op("Neg", low)), op("Div", op("Abs", gain), 127.0))  # of the accumulator
        count = op("Max", count, op("Mul", op("Abs", shift), 1e-9), 1e-30)  # a dead filter's bias must fit in 32 bits
        steps, no_zeros = op("Div", count, gain), np.zeros(len(self._codings[layer.output].profile), np.int8)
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
        factors, zeros = op("Div", count, self._scales(layer.output)), (np.int8(0), 1.0, self._zero(layer.output))
        return op("QLinearConv", self._coded(source), 1.0, zero, weights, factors, *zeros, bias, **settings)

    def convert(self, step: Step) -> None:
        """Bytes saturate at the ends of their range, which does the work of a ReLU or ReLU6."""
        op, first, name = self._op, step.nodes[0], step.output
        if step.layer:
            result = self._convolve(step.layer)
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
    graph = GraphEditor(model)
    steps = dict(list(find_trunk(graph).items())[STEM : -head or None])
    names = list(dict.fromkeys(name for step in steps.values() for name in (*step.maps, step.output)))
    quantizer = _Quantizer(graph, _choose_codings(steps.values(), _measure_ranges(model, names, examples, folder)))
    return replace_steps(graph, steps, quantizer.convert)


def overflow_check() -> onnx.ModelProto:
    """A graph that multiplies `bytes` (16, 64) by the largest weights, to show whether a CPU's sums overflow."""
    weights = numpy_helper.from_array(np.full((64, 16), 127, np.int8), "weights")
    given = helper.make_tensor_value_info("bytes", TensorProto.UINT8, [16, 64])
    sums = helper.make_tensor_value_info("sums", TensorProto.INT32, [16, 16])
    product = helper.make_node("MatMulInteger", ["bytes", "weights"], ["sums"])
    graph = helper.make_graph([product], "check", [given], [sums], [weights])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=8)
