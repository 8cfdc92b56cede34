"""Find the part of a graph that works on feature maps. It holds nearly all the arithmetic, and needs few digits."""

from collections.abc import Callable
from dataclasses import dataclass

from onnx import ModelProto, NodeProto

from handhold.export.rewrite import Rewrite, Unit, attributes


@dataclass(frozen=True)
class Step:
    """A convolution's `unit`, a sum of two maps with its ReLU, or a node that only picks among one map's values."""

    nodes: list[NodeProto]
    maps: list[str]  # that it reads
    unit: Unit | None = None

    @property
    def output(self) -> str:
        return str(self.nodes[-1].output[0])


def _picks(node: NodeProto) -> bool:
    return node.op_type == "MaxPool" or (node.op_type == "Resize" and attributes(node)["mode"] == b"nearest")


def find_trunk(graph: Rewrite) -> dict[str, Step]:
    """The steps in order, each under the name of its first node's output."""
    steps: dict[str, Step] = {}
    maps: set[str] = set()
    for node in graph.original:
        if node.op_type == "Conv" and len(attributes(node)["pads"]) == 4:
            unit = graph.unit(node)
            step = Step(unit.nodes, node.input[:1], unit)
        elif node.op_type == "Add" and maps.issuperset(node.input):
            step = Step([node, *filter(None, [graph.only_reader(node, "Relu")])], node.input[:])
        elif _picks(node) and node.input[0] in maps:
            step = Step([node], node.input[:1])
        else:
            continue
        steps[node.output[0]] = step
        maps.add(step.output)
    return steps


def replace_steps(graph: Rewrite, steps: dict[str, Step], lower: Callable[[Step], None]) -> ModelProto:
    """Keep every other node. `lower` must add nodes that give its step's output."""
    inside = {node.output[0] for step in steps.values() for node in step.nodes}
    for node in graph.original:
        if step := steps.get(node.output[0]):
            lower(step)
        elif node.output[0] not in inside:
            graph.keep(node)
    return graph.finish()
