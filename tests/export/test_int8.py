"""The arithmetic of int8 and float16, on a graph that is small enough to judge value by value."""

import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper

from handhold.export.float16 import to_float16
from handhold.export.int8 import STEM, overflow_check, to_int8

CHANNELS = 16
SIZES = np.geomspace(0.3, 3, CHANNELS).reshape(-1, 1, 1, 1)  # channels of unequal range, as real ones are
IMAGES = np.random.default_rng(1).random((8, 1, CHANNELS, 8, 8), np.float32)


def residual_network():
    """After the stem: a depthwise convolution, a dense one with a ReLU, and the sum of that and their input."""
    rng, nodes, tensors = np.random.default_rng(0), [], []

    def convolve(source, kernel, **settings):
        name = f"map{len(nodes)}"
        for suffix, value in [("kernel", kernel), ("bias", 0.1 * rng.normal(size=CHANNELS))]:
            tensors.append(numpy_helper.from_array(value.astype(np.float32), name + suffix))
        nodes.append(
            helper.make_node("Conv", [source, name + "kernel", name + "bias"], [name], pads=[0] * 4, **settings)
        )
        return name

    stem = "x"
    for _ in range(STEM):
        stem = convolve(stem, np.eye(CHANNELS)[..., None, None])
    depthwise = convolve(stem, SIZES, group=CHANNELS)
    dense = convolve(depthwise, rng.normal(size=(CHANNELS, CHANNELS, 1, 1)) / 4)
    nodes += [helper.make_node("Relu", [dense], ["active"]), helper.make_node("Add", ["active", stem], ["y"])]
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, IMAGES.shape[1:]) for name in "xy")
    graph = helper.make_graph(nodes, "residual", [x], [y], tensors)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=8)


def relative_error(model):
    def run(model):
        session = onnxruntime.InferenceSession(model.SerializeToString())
        return np.array([session.run(None, {"x": image})[0] for image in IMAGES])

    expected = run(residual_network())
    return np.abs(run(model) - expected).mean() / np.abs(expected).mean()


def test_int8_is_wrong_only_by_its_rounding(tmp_path):
    check = onnxruntime.InferenceSession(overflow_check().SerializeToString())
    if check.run(None, {"bytes": np.full((16, 64), 255, np.uint8)})[0].max() != 64 * 255 * 127:
        pytest.skip("this CPU's 8-bit sums overflow")
    model = to_int8(residual_network(), [{"x": image} for image in IMAGES], tmp_path)
    assert [node.op_type for node in model.graph.node if "QLinear" in node.op_type] == [
        *["QLinearConv"] * 2,
        "QLinearAdd",
    ]
    assert 0 < relative_error(model) < 0.01


def test_float16_is_wrong_only_by_its_rounding():
    assert 0 < relative_error(to_float16(residual_network())) < 0.002
