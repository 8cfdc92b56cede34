"""One optimisation step. On a GPU it is recorded once as a CUDA graph, since its kernels are many and small."""

import torch
from torch import Tensor

from handhold.training.batches import Batch
from handhold.training.objective import FIGURES, Objective
from handhold.training.start import make_optimizer

WARM_UP_STEPS = 3


class Step:
    """Each stage has its own optimizer and its own stream, so that the stages' small kernels overlap."""

    def __init__(self, objective: Objective) -> None:
        self.objective = objective
        self.rate = torch.zeros((), device=objective.faces.device)
        self.names: list[str] = []
        self._runtime = torch.get_device_module(self.rate.device)
        self._optimizers = {name: make_optimizer(name, stage, self.rate) for name, stage in objective.stages().items()}
        self._streams = {name: self._runtime.Stream() for name in self._optimizers}
        self._taken = 0
        self._recording: tuple[torch.cuda.CUDAGraph, Batch, Tensor] | None = None

    def state(self) -> dict[str, Tensor]:
        """The live tensors of the weights and the optimizers."""
        state = dict(self.objective.state_dict())
        for name, optimizer in self._optimizers.items():
            state |= {f"optimizer.{name}.{key}": value for key, value in optimizer.state().items()}
        return state

    def _run(self, batch: Batch) -> Tensor:
        objective, streams, on, terms = self.objective, self._streams, self._runtime.stream, {}
        objective.zero_grad()
        main = self._runtime.current_stream()
        for stream in streams.values():
            stream.wait_stream(main)
        with on(streams["locator"]):
            terms["locator"] = objective.locator(batch.locator)
        with on(streams["hand"]):
            terms["hand"], hand = objective.hand(batch.hand)
        with on(streams["object"]):
            terms["object"], held = objective.object(batch.object)
        for name in [name for name in streams if name not in terms]:
            streams[name].wait_stream(streams["hand"])
            streams[name].wait_stream(streams["object"])
            with on(streams[name]):
                terms[name] = objective.grasp(name, batch.hand, batch.object, hand, held, len(batch.hand.tan) // 4)
        for name, stream in streams.items():
            with on(stream):
                torch.autograd.backward([value for key, value in terms[name].items() if not key.endswith(FIGURES)])
                self._optimizers[name].step()
        for stream in streams.values():
            main.wait_stream(stream)
        merged = {key: value.detach() for stage in terms.values() for key, value in stage.items()}
        self.names = list(merged)
        return torch.stack(list(merged.values()))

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
