"""The optimizers, with steps that a CUDA graph can hold, and the precision that training runs in."""

from collections import defaultdict
from collections.abc import Collection
from typing import Protocol

import torch
from torch import Tensor, nn


def has_bfloat16(device: torch.device) -> bool:
    """A CPU without these instructions is many times slower in bfloat16 than in float32."""
    return device.type == "cuda" or any(torch.cpu.get_capabilities().get(name) for name in ("avx512_bf16", "bf16"))


def batch_size(device: torch.device, on_cpu: int, on_gpu: int = 256) -> int:
    """A CPU gains most from many small steps. A GPU is idle unless each is large."""
    return on_gpu if device.type == "cuda" else on_cpu


def mixed_precision(device: torch.device) -> torch.autocast:
    """bfloat16 where that is fast. It caches no casts, which a CUDA graph could not hold."""
    return torch.autocast(device.type, torch.bfloat16, has_bfloat16(device), cache_enabled=False)


class Optimizer(Protocol):
    rate: Tensor  # a factor on the learning rate: fill it to change it

    def step(self) -> None: ...

    def state(self) -> dict[str, Tensor]:
        """The live state tensors by name. All exist from the start, so that a checkpoint can be copied into them."""


class Adam:
    """`rates` gives each parameter its learning rate."""

    def __init__(self, rates: dict[nn.Parameter, float], betas: tuple[float, float] = (0.9, 0.999)) -> None:
        device = next(iter(rates)).device
        self.rate = torch.zeros((), device=device)
        self._groups: dict[float, list[nn.Parameter]] = defaultdict(list)
        for parameter, rate in rates.items():
            self._groups[rate].append(parameter)
        groups = [{"params": group, "lr": torch.zeros((), device=device)} for group in self._groups.values()]
        self._adam = torch.optim.Adam(groups, betas=betas, fused=True, capturable=device.type == "cuda")
        for parameter in (parameter for group in self._groups.values() for parameter in group):
            moments = {name: torch.zeros_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
            self._adam.state[parameter] = {"step": torch.zeros((), device=device), **moments}

    def step(self) -> None:
        for group, rate in zip(self._adam.param_groups, self._groups, strict=True):
            group["lr"].copy_(self.rate * rate)
        self._adam.step()

    def state(self) -> dict[str, Tensor]:
        states = enumerate(self._adam.state.values())
        return {f"adam.{index}.{name}": value for index, values in states for name, value in values.items()}


def _orthogonalized(matrices: Tensor) -> Tensor:
    """Matrices (N, rows ≤ columns) with their singular values brought near 1, by Newton–Schulz iteration."""
    x = matrices / (matrices.square().sum((1, 2), keepdim=True).sqrt() + 1e-12)
    x = x.bfloat16() if has_bfloat16(x.device) else x
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x.float()


class Muon:
    """Muon (Jordan et al. 2024) for weight matrices, and Adam for the rest. `shares` are of the learning rates.

    `tables` are matrices whose rows stand alone, such as embeddings and output layers. Adam suits those better.
    """

    MATRIX_RATE, OTHER_RATE, MOMENTUM, DECAY = 0.012, 1.5e-3, 0.92, 0.01
    LEAST_SIDE = 32  # rows and columns; a thinner matrix gains little from being orthogonalized

    def __init__(self, shares: dict[nn.Parameter, float], tables: Collection[nn.Parameter] = frozenset()) -> None:
        self._parameters, device = list(shares), next(iter(shares)).device
        self._matrices: dict[tuple[int, int, float], list[nn.Parameter]] = defaultdict(list)
        others = {}
        for parameter, share in shares.items():
            rows, columns = len(parameter), parameter[0].numel()
            if min(rows, columns) >= self.LEAST_SIDE and parameter not in tables:
                self._matrices[rows, columns, share].append(parameter)
            else:
                others[parameter] = share * self.OTHER_RATE
        self._momenta = [torch.zeros(len(group), *key[:2], device=device) for key, group in self._matrices.items()]
        self._adam = Adam(others, betas=(0.9, 0.98))
        self.rate = self._adam.rate

    @torch.no_grad()
    def step(self) -> None:
        for parameter in self._parameters:
            if parameter.grad is not None:
                parameter.grad.nan_to_num_(0, 0, 0)  # one degenerate scene must not end a run
        for ((rows, columns, share), group), momentum in zip(self._matrices.items(), self._momenta, strict=True):
            gradient = torch.stack([p.grad.flatten(1) for p in group if p.grad is not None])
            update = gradient.lerp(momentum.lerp_(gradient, 1 - self.MOMENTUM), self.MOMENTUM)
            update = (
                _orthogonalized(update) if rows <= columns else _orthogonalized(update.mT).mT * (rows / columns) ** 0.5
            )
            rate = self.rate * (share * self.MATRIX_RATE)
            for parameter, change in zip(group, update, strict=True):
                parameter.addcmul_(change.view_as(parameter).add(parameter, alpha=self.DECAY), rate, value=-1)
        self._adam.step()

    def state(self) -> dict[str, Tensor]:
        return {f"muon.{index}": momentum for index, momentum in enumerate(self._momenta)} | self._adam.state()
