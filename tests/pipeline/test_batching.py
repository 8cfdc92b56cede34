"""Every request gets its own answer, however the tasks and graphs interleave."""

from types import SimpleNamespace

import numpy as np

from handhold.backends import JoinedBackend
from handhold.pipeline.batching import ask, run_together, together


def backend(graphs, batch_sizes):
    def run(requests):
        if requests:
            batch_sizes.append(len(requests))
        return [{"x": graphs[graph](inputs["x"])} for graph, inputs in requests]

    return SimpleNamespace(name="numpy", device="cpu", precision="float32", run=run)


def chain(x, *graphs):
    for graph in graphs:
        x = (yield from ask(graph, {"x": np.array(x)}))["x"]
    return int(x)


def test_tasks_of_different_lengths_share_batches_and_keep_their_answers():
    sizes = []
    joined = JoinedBackend(backend({"square": np.square}, sizes), ["square"], backend({"negate": np.negative}, sizes))
    nested = together(chain(5, "negate"), chain(6, "square", "negate"))
    tasks = [chain(2, "square", "square"), chain(3), chain(4, "negate", "square", "negate"), nested]
    assert run_together(joined, tasks) == [16, 3, -16, [-5, -36]]
    assert sizes == [2, 2, 2, 1, 1]
