"""Run many estimates side by side. Each is a generator that says which graphs it needs next, on one sample."""

from collections.abc import Generator, Sequence
from typing import Any, TypeVar

import numpy as np

from handhold.backends import Arrays, Backend, Request

T = TypeVar("T")
Steps = Generator[list[Request], list[Arrays], T]


def ask(graph: str, inputs: Arrays) -> Steps[Arrays]:
    single = {name: array.astype(np.float32) if array.dtype == np.float64 else array for name, array in inputs.items()}
    return (yield [(graph, single)])[0]


def together(*tasks: Steps[Any]) -> Steps[list[Any]]:
    """The results of all `tasks`, whose requests go out in common rounds."""
    results: list[Any] = [None] * len(tasks)
    answers: dict[int, Any] = dict.fromkeys(range(len(tasks)))
    while True:
        asked = {}
        for number, answer in answers.items():
            try:
                asked[number] = tasks[number].send(answer)
            except StopIteration as finished:
                results[number] = finished.value
        if not asked:
            return results
        outputs = iter((yield [request for requests in asked.values() for request in requests]))
        answers = {number: [next(outputs) for _ in requests] for number, requests in asked.items()}


def run_together(backend: Backend, tasks: Sequence[Steps[T]]) -> list[T]:
    steps = together(*tasks)
    try:
        requests = next(steps)
        while True:
            requests = steps.send(backend.run(requests))
    except StopIteration as finished:
        return list(finished.value)
