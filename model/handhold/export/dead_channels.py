"""Leave out expanded channels that nothing reads. The hand encoder's last three blocks have hundreds each."""

from collections.abc import Mapping

import numpy as np
import onnx
from onnx import NodeProto

from handhold.arrays import Floats
from handhold.export.rewrite import Rewrite, Unit, attributes

VECTOR = 16  # a CPU works on this many channels at once
WORTHWHILE = 0.8  # a block that would keep more of its channels than this is left whole


def _block(graph: Rewrite, node: NodeProto) -> list[Unit]:
    """The expansion that starts at `node`, its depthwise convolution and its projection; or nothing."""
    units: list[Unit] = []
    conv = node if node.op_type == "Conv" else None
    for depthwise in (False, True, False):
        if conv is None or (attributes(conv)["group"] > 1) != depthwise:
            return []
        units.append(graph.unit(conv))
        conv = graph.only_reader(units[-1].nodes[-1], "Conv")
    return units


def without_dead_channels(model: onnx.ModelProto, weights: Mapping[str, Floats]) -> onnx.ModelProto:
    """A channel is dead if all its `weights` in the projection are zero, so no result changes."""
    graph = Rewrite(model)

    def narrow(node: NodeProto, inputs: range, channels: str, axis: int) -> None:
        for place in inputs:
            node.input[place] = graph.op("Gather", node.input[place], channels, axis=axis)

    for node in graph.original:
        if units := _block(graph, node):
            projection = units[-1].conv
            dead = np.abs(weights[projection.input[1]]).sum((0, 2, 3)) == 0
            count = VECTOR * -(-max(1, int(np.sum(~dead))) // VECTOR)
            if count <= WORTHWHILE * len(dead):
                channels = graph.constant(np.argsort(dead, kind="stable")[:count].astype(np.int32))
                for step in filter(None, [step for unit in units[:2] for step in (unit.conv, unit.norm)]):
                    narrow(step, range(1, len(step.input)), channels, 0)
                narrow(projection, range(1, 2), channels, 1)
                next(setting for setting in units[1].conv.attribute if setting.name == "group").i = count
        graph.keep(node)
    return graph.finish()
