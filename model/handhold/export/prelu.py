"""Write each PReLU as convolutions. On a CPU, ONNX Runtime has to change a map's layout and back around a PReLU."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx

from handhold.arrays import Floats
from handhold.export.rewrite import Rewrite


def without_prelus(model: onnx.ModelProto, weights: Mapping[str, Floats]) -> onnx.ModelProto:
    """PReLU(x) = x + (1 − slope) ReLU(−x): two scalings of channels, into which the ReLU and the sum are fused."""
    graph = Rewrite(model)
    for node in graph.original:
        if node.op_type != "PRelu":
            graph.keep(node)
            continue
        features, slopes = node.input
        while slopes not in weights:  # through the reshaping
            slopes = graph.producers[slopes].input[0]
        count = len(weights[slopes])
        scaling: dict[str, Any] = {"group": count, "kernel_shape": [1, 1], "pads": [0] * 4}
        negated = graph.op("Conv", features, graph.op("Expand", -1.0, np.array([count, 1, 1, 1])), **scaling)
        gains = graph.op("Reshape", graph.op("Sub", 1.0, slopes), [-1, 1, 1, 1])
        change = graph.op("Conv", graph.op("Relu", negated), gains, **scaling)
        graph.op("Add", change, features, output=node.output[0])
    return graph.finish()
