"""Batches for a GPU, in either runtime: a few fixed sizes, in buffers that never move.

CUDA tunes itself again for each new shape, and a CUDA graph replays on the addresses that it recorded.
"""

import math
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from handhold.backends import Arrays, Request

BATCH_SIZES = (1, 4, 16)  # each one more lengthens the start
ALIGNMENT = 16  # bytes; a GPU reads this many at once


def padded_size(count: int) -> int:
    """The fixed batch size that runs `count` samples."""
    return next(size for size in BATCH_SIZES if size >= count)


class Field(NamedTuple):
    """One array of a sample, and the bytes of the sample's row that hold it."""

    columns: slice
    dtype: np.dtype[Any]
    shape: tuple[int, ...]


class SampleBuffer:
    """Room for the largest batch of samples like `example`. Each is one row of bytes, so one copy moves a batch.

    `allocate` gives the bytes, for a shape (rows, bytes in a row). Every row begins as `example`: a batch is padded
    with whatever its last rows held before, and that must be a sample that the graph can take.
    """

    def __init__(
        self, example: Arrays, allocate: Callable[[tuple[int, int]], NDArray[np.uint8]] = lambda s: np.empty(s, "u1")
    ) -> None:
        self.fields: dict[str, Field] = {}
        width = 0
        for name, array in example.items():
            self.fields[name] = Field(slice(width, width + array.nbytes), array.dtype, array.shape)
            width += ALIGNMENT * math.ceil(array.nbytes / ALIGNMENT)
        self.rows = allocate((BATCH_SIZES[-1], width))
        self.arrays = self._arrays_in(self.rows)  # batch first
        self.write([example] * len(self.rows))

    def write(self, samples: Sequence[Arrays]) -> None:
        for name, array in self.arrays.items():
            for row, sample in enumerate(samples):
                array[row] = sample[name]

    def read(self, count: int) -> list[Arrays]:
        """Copies of the first `count` samples."""
        arrays = self._arrays_in(self.rows[:count].copy())
        return [{name: array[row] for name, array in arrays.items()} for row in range(count)]

    def _arrays_in(self, rows: NDArray[np.uint8]) -> Arrays:
        return {
            name: rows[:, columns].view(dtype).reshape(len(rows), *shape)
            for name, (columns, dtype, shape) in self.fields.items()
        }


class BatchedGraph(Protocol):
    def start(self, samples: Sequence[Arrays]) -> Callable[[], list[Arrays]]:
        """Begin one batch of at most the largest size. The function returned waits for its outputs."""


class Rounds:
    """Runs requests in batches, from any thread. All graphs of a round start before it waits for any of them."""

    def __init__(self, graphs: Mapping[str, BatchedGraph]) -> None:
        self._graphs, self._buffers_in_use = graphs, threading.Lock()

    def run(self, requests: Sequence[Request]) -> list[Arrays]:
        rows_of: dict[str, list[int]] = {}
        for row, (graph, _) in enumerate(requests):
            rows_of.setdefault(graph, []).append(row)
        answers: dict[int, Arrays] = {}
        most = BATCH_SIZES[-1]
        with self._buffers_in_use:
            for first in range(0, max(map(len, rows_of.values()), default=0), most):
                batches = {graph: rows[first : first + most] for graph, rows in rows_of.items() if len(rows) > first}
                started = [self._graphs[graph].start([requests[r][1] for r in rows]) for graph, rows in batches.items()]
                for rows, wait in zip(batches.values(), started, strict=True):
                    answers.update(zip(rows, wait(), strict=True))
        return [answers[row] for row in range(len(requests))]
