"""Prepare the compact network for training: pretrained encoders, frozen early layers, and learning rates."""

import re
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from handhold.modeling.compact.network import CompactNetwork
from handhold.modeling.layers.mobile import ConvNorm, MobileEncoder
from handhold.training.batches import Batch
from handhold.training.objective import Objective
from handhold.training.optimizer import Optimizer

# The hand's encoder has seen real skin, which the scenes could only make it forget.
ENCODER_RATES = {"hand": 0.3, "locator": 0.5, "object": 0.6}
_TABLES = re.compile(r"(lixels\.outputs\.\d|identity|position|candidates|mask\.1|cells\.2)(\.weight)?$")


@torch.no_grad()
def rebase(encoder: MobileEncoder, images: Tensor) -> None:
    """Keep the encoder's function, but give its filters unit length and its norms the statistics of `images`.

    Published weights with folded norms are scaled arbitrarily, and could not share a learning rate.
    """
    statistics: dict[nn.Module, tuple[Tensor, Tensor]] = {}
    units = [m for part in (encoder.stages[1:], encoder.top) for m in part.modules() if isinstance(m, ConvNorm)]
    hooks = [
        unit.conv.register_forward_hook(
            lambda conv, _, output: statistics.update({conv: torch.var_mean(output, (0, 2, 3))})
        )
        for unit in units
    ]
    encoder.eval()(images)
    for unit, hook in zip(units, hooks, strict=True):
        hook.remove()
        (variance, mean), norm = statistics[unit.conv], unit.norm
        assert norm.running_mean is not None and norm.running_var is not None
        size = unit.conv.weight.flatten(1).norm(dim=1).clamp(min=1e-6)
        gain = norm.weight / (norm.running_var + norm.eps).sqrt()
        norm.bias.data += gain * (mean - norm.running_mean)
        unit.conv.weight.data /= size[:, None, None, None]
        norm.running_mean[:], norm.running_var[:] = mean / size, variance / size**2
        norm.weight[:] = gain * size * (norm.running_var + norm.eps).sqrt()


def load_pretrained(network: CompactNetwork, material: Path, batch: Batch) -> None:
    for encoder, source, images in [
        (network.locator.encoder, "imagenet", batch.locator.image),
        (network.hand.encoder, "hand", batch.hand.image),
        (network.object.encoder, "imagenet", batch.object.image),
    ]:
        encoder.load_state_dict(load_file(material / f"{source}_encoder.safetensors"))
        rebase(encoder, images)


def set_training(objective: Objective) -> None:
    """Train all but each encoder's first stage: it holds most of the work, and what it knows of real pixels."""
    objective.train()
    for module in objective.modules():
        if isinstance(module, MobileEncoder):
            module.stages[0].eval().requires_grad_(False)


def make_optimizer(name: str, stage: nn.Module, rate: Tensor) -> Optimizer:
    named = {key: parameter for key, parameter in stage.named_parameters() if parameter.requires_grad}
    shares = {parameter: ENCODER_RATES[name] if key.startswith("encoder.") else 1 for key, parameter in named.items()}
    return Optimizer(shares, {parameter for key, parameter in named.items() if _TABLES.search(key)}, rate)
