"""What the pipeline needs of a runtime."""

from typing import Any, Protocol

from numpy.typing import NDArray

Arrays = dict[str, NDArray[Any]]


class Backend(Protocol):
    name: str  # "onnx" or "torch"
    device: str  # "cpu" or "cuda": the one really in use
    precision: str  # of the convolutions: "float32", "float16" or "int8"

    def run(self, graph: str, inputs: Arrays) -> Arrays:
        """Run one of the bundle's graphs. Every array has the batch as its first axis."""
