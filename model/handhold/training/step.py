"""One optimisation step. On a GPU it is recorded once as a CUDA graph, since its kernels are many and small."""

import torch
from torch import Tensor

from handhold.training.batches import Batch
from handhold.training.objective import FIGURES, Objective
from handhold.training.optimizer import Optimizer

WARM_UP_STEPS = 3


class Step:
    def __init__(self, objective: Objective, optimizer: Optimizer) -> None:
        self.objective, self.optimizer = objective, optimizer
        self.names: list[str] = []
        self._taken = 0
        self._recording: tuple[torch.cuda.CUDAGraph, Batch, Tensor] | None = None

    def _run(self, batch: Batch) -> Tensor:
        self.objective.zero_grad()
        terms = self.objective(batch)
        torch.stack([value for name, value in terms.items() if not name.endswith(FIGURES)]).sum().backward()  # type: ignore[no-untyped-call]
        self.optimizer.step()
        self.names = list(terms)
        return torch.stack(list(terms.values())).detach()

    def __call__(self, batch: Batch) -> Tensor:
        """Learn from `batch`, and return the terms that `names` lists."""
        self._taken += 1
        if not batch.hand.image.is_cuda or self._taken <= WARM_UP_STEPS:
            return self._run(batch)
        if self._recording is None:
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                self._recording = (graph, batch, self._run(batch))
        graph, inputs, terms = self._recording
        for fixed, new in zip(inputs, batch, strict=True):
            for buffer, value in zip(fixed, new, strict=True):
                buffer.copy_(value)
        graph.replay()
        return terms.clone()
