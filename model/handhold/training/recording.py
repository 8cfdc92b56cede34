"""A trainer whose step a GPU replays as one CUDA graph, since Python launches small kernels slower than they run."""

from collections.abc import Iterable, Mapping
from itertools import chain
from typing import Generic, TypeVar

import torch
from torch import Tensor, nn

from handhold.training.loop import Step, Trainer
from handhold.training.losses import Terms
from handhold.training.optimizer import Optimizer

EAGER_STEPS = 3  # before a CUDA graph is recorded: cuDNN must have chosen its kernels
_Batch = TypeVar("_Batch", bound=Iterable[Iterable[Tensor]])


class RecordedTrainer(Trainer, Generic[_Batch]):
    """Every batch has the same shapes. The step is recorded anew when other optimizers take part in it.

    A batch is drawn on a stream of its own, so that the GPU learns from the last one meanwhile.
    """

    def __init__(self, model: nn.Module, optimizers: Mapping[str, Optimizer], batch_size: int) -> None:
        super().__init__(model, optimizers, batch_size)
        self._device = next(model.parameters()).device
        self._runtime = torch.get_device_module(self._device)
        self._drawing, self._learning = self._runtime.Stream(), self._runtime.Stream()
        self._taking_part: list[str] = []
        self._eager_steps = 0
        self._recording: tuple[torch.cuda.CUDAGraph, _Batch, Terms] | None = None
        self._runtime.synchronize()  # neither stream waits for what was made before

    def draw(self, step: Step) -> _Batch:
        raise NotImplementedError

    def learn_from(self, batch: _Batch, optimizers: list[str]) -> Terms:
        """Compute the losses and their gradients, and step those `optimizers`. Nothing here may wait for the GPU."""
        raise NotImplementedError

    def _learnt(self, batch: _Batch) -> Terms:
        self.model.zero_grad()
        return {name: value.detach() for name, value in self.learn_from(batch, self._taking_part).items()}

    def learn(self, step: Step) -> Terms:
        runtime, rates = self._runtime, self.rates(step)
        with runtime.stream(self._drawing):
            batch = self.draw(step)
        for name, rate in rates.items():
            self.optimizers[name].rate.fill_(rate)
        runtime.synchronize()
        if list(rates) != self._taking_part:
            self._taking_part, self._eager_steps, self._recording = list(rates), 0, None
        if self._device.type != "cuda" or self._eager_steps < EAGER_STEPS:
            self._eager_steps += 1
            with runtime.stream(self._learning):
                terms = self._learnt(batch)
            runtime.synchronize()
            return terms
        if self._recording is None:
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=self._learning):
                self._recording = graph, batch, self._learnt(batch)
        graph, inputs, terms = self._recording
        for buffer, value in zip(chain(*inputs), chain(*batch), strict=True):
            buffer.copy_(value)
        runtime.synchronize()  # or the next batch could overwrite this one before it is copied
        graph.replay()
        return dict(zip(terms, torch.stack(list(terms.values())), strict=True))
