"""Muon (Jordan et al. 2024) for weight matrices and Adam for the rest, with a step that a CUDA graph can hold."""

from collections import defaultdict

import torch
from torch import Tensor, nn


def has_bfloat16(device: torch.device) -> bool:
    """A CPU without these instructions is many times slower in bfloat16 than in float32."""
    return device.type == "cuda" or any(torch.cpu.get_capabilities().get(name) for name in ("avx512_bf16", "bf16"))


def scheduled(warmed: float, done: float) -> float:
    """The share of the full rate, when these shares of the warm-up and of the whole run have passed."""
    return min(1, warmed, 0.01 + (1 - done) / 0.7)


def _orthogonalized(matrices: Tensor) -> Tensor:
    """Matrices (N, rows ≤ columns) with their singular values brought near 1, by Newton–Schulz iteration."""
    x = matrices / (matrices.square().sum((1, 2), keepdim=True).sqrt() + 1e-12)
    x = x.bfloat16() if has_bfloat16(x.device) else x
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x.float()


class Optimizer:
    """`rates` gives each parameter its share of `rate`, a tensor: fill it to change it.

    `tables` are matrices whose rows stand alone, such as embeddings and output layers. Adam suits those better.
    """

    MATRIX_RATE, OTHER_RATE, MOMENTUM, DECAY = 0.012, 1.5e-3, 0.92, 0.01

    def __init__(self, rates: dict[nn.Parameter, float], tables: set[nn.Parameter], rate: Tensor) -> None:
        self.rate, device = rate, rate.device
        self._parameters = list(rates)
        self._matrices: dict[tuple[int, int, float], list[nn.Parameter]] = defaultdict(list)
        others: dict[float, list[nn.Parameter]] = defaultdict(list)
        for parameter, share in rates.items():
            rows, columns = len(parameter), parameter[0].numel()
            if min(rows, columns) >= 32 and parameter not in tables:
                self._matrices[rows, columns, share].append(parameter)
            else:
                others[share].append(parameter)
        self._momenta = [torch.zeros(len(group), *key[:2], device=device) for key, group in self._matrices.items()]
        self._shares = list(others)
        groups = [{"params": group, "lr": torch.zeros((), device=device)} for group in others.values()]
        self._adam = torch.optim.Adam(groups, betas=(0.9, 0.98), fused=True, capturable=device.type == "cuda")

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
        for adam_group, share in zip(self._adam.param_groups, self._shares, strict=True):
            adam_group["lr"].copy_(self.rate * (share * self.OTHER_RATE))
        self._adam.step()

    def state(self) -> dict[str, Tensor]:
        """The live state tensors by name. Adam's exist after the first step."""
        named = {f"muon.{index}": momentum for index, momentum in enumerate(self._momenta)}
        for index, values in enumerate(self._adam.state.values()):
            named |= {f"adam.{index}.{name}": value for name, value in values.items()}
        return named
