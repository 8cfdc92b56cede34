"""What the pipeline needs of a runtime."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from handhold.errors import ModelError

Arrays = dict[str, NDArray[Any]]
Request = tuple[str, Arrays]  # a graph's name, and its inputs for one sample


class UnavailableError(ModelError):
    """A runtime is not installed, or cannot use the device. Another runtime may do."""


class Backend(Protocol):
    name: str  # "onnx" or "torch"
    device: str  # "cpu" or "cuda": the one really in use
    precision: str  # of the convolutions: "float32", "float16" or "int8"

    @property
    def lane(self) -> "Backend | None":
        """The same on half of the cores, for two threads to use at once. None if requests are better batched."""

    def run(self, requests: Sequence[Request]) -> list[Arrays]:
        """Each request's outputs. No array has a batch axis."""


def in_batches(run: Callable[[str, Arrays], Arrays], requests: Sequence[Request]) -> list[Arrays]:
    """Answer `requests` with one call of `run` for each graph, on arrays whose first axis is the batch."""
    answers: list[Arrays] = [{} for _ in requests]
    for graph in dict.fromkeys(name for name, _ in requests):
        rows = [row for row, (name, _) in enumerate(requests) if name == graph]
        outputs = run(graph, {key: np.stack([requests[row][1][key] for row in rows]) for key in requests[rows[0]][1]})
        for place, row in enumerate(rows):
            answers[row] = {key: array[place] for key, array in outputs.items()}
    return answers
