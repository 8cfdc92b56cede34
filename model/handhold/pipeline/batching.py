"""Run many estimates side by side. Each is a generator that asks for one graph at a time, on one sample."""

from collections import defaultdict
from collections.abc import Generator, Sequence
from typing import TypeVar

import numpy as np

from handhold.backends.protocol import Arrays, Backend

T = TypeVar("T")
Steps = Generator[tuple[str, Arrays], Arrays, T]  # yields a graph's name and inputs, and is sent its outputs


def run_together(backend: Backend, tasks: Sequence[Steps[T]]) -> list[T]:
    """Finish every task, with the requests for each graph stacked into batches."""
    results: dict[int, T] = {}
    waiting: dict[str, dict[int, Arrays]] = defaultdict(dict)

    def advance(task: int, outputs: Arrays | None) -> None:
        try:
            graph, inputs = next(tasks[task]) if outputs is None else tasks[task].send(outputs)
            waiting[graph][task] = inputs
        except StopIteration as finished:
            results[task] = finished.value

    for task in range(len(tasks)):
        advance(task, None)
    while waiting:
        graph = next(iter(waiting))
        requests = waiting.pop(graph)
        stacked = {
            name: np.stack([inputs[name] for inputs in requests.values()]) for name in next(iter(requests.values()))
        }
        outputs = backend.run(
            graph, {n: a.astype(np.float32) if a.dtype == np.float64 else a for n, a in stacked.items()}
        )
        for row, task in enumerate(requests):
            advance(task, {name: array[row] for name, array in outputs.items()})
    return [results[task] for task in range(len(tasks))]
