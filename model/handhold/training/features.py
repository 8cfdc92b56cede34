"""Samples that are costly to make, such as a frozen network's features, kept on disk."""

from collections.abc import Callable
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval
from tqdm import tqdm

from handhold.modeling import checkpoint
from handhold.modeling.checkpoint import Progress
from handhold.modeling.large.backbone import Backbone
from handhold.modeling.layers.mobile import ConvNorm, MobileEncoder
from handhold.training.optimizer import batch_size, has_bfloat16

CHUNK = 256  # samples that share a file
CPU = torch.device("cpu")
Samples = dict[str, Tensor]  # the first axis counts the samples
Tokenizer = Callable[[Tensor], Tensor]  # a frozen `Backbone`
_Module = TypeVar("_Module", bound=nn.Module)


def with_folded_norms(module: _Module) -> _Module:
    """A copy for inference alone."""
    copy = deepcopy(module).eval()
    for unit in [part for part in copy.modules() if isinstance(part, ConvNorm)]:
        unit.conv = fuse_conv_bn_eval(unit.conv, unit.norm)
        unit.add_module("norm", nn.Identity())
    return copy.requires_grad_(False)


def _mixed_type(device: torch.device) -> torch.dtype:
    return torch.bfloat16 if has_bfloat16(device) else torch.float32


def frozen_backbone(backbone: Backbone, device: torch.device) -> Tokenizer:
    """In half precision on a GPU, as it was trained, and in bfloat16 on a CPU where that is quick."""
    backbone.to(device, torch.half if device.type == "cuda" else _mixed_type(device))

    def tokens(images: Tensor) -> Tensor:
        with torch.autocast(device.type, enabled=False):  # which would convert its weights on every call
            return backbone.forward(images).to(_mixed_type(device))

    return tokens


def frozen(encoder: MobileEncoder) -> MobileEncoder:
    """A copy with folded norms, in bfloat16 where that is quick."""
    copy = with_folded_norms(encoder)
    return copy.to(dtype=_mixed_type(copy.mean.device), memory_format=torch.channels_last)  # type: ignore[call-overload,no-any-return]


def _in_float32(conv: nn.Conv2d, features: Tensor) -> Tensor:
    with torch.autocast("cpu", enabled=False):
        return nn.Conv2d.forward(conv, features.float()).to(features.dtype)


def depthwise_in_float32(*modules: nn.Module) -> None:
    """In bfloat16 a CPU takes 10 to 80 times as long for the gradients of a strided or a learnt 5×5 depthwise layer."""
    for conv in [part for part in nn.ModuleList(modules).modules() if isinstance(part, nn.Conv2d)]:
        slow = conv.stride[0] > 1 or (conv.weight.requires_grad and conv.kernel_size[0] > 3)
        if slow and conv.groups > 1 and not conv.weight.is_cuda:
            conv.forward = partial(_in_float32, conv)  # type: ignore[method-assign]


class FeatureCache:
    """Holds at least `count` samples of `make`. Only the files that `folder` lacks are made; all are memory-mapped."""

    def __init__(
        self, folder: Path, make: Callable[[np.random.Generator, int], Samples], count: int, device: torch.device = CPU
    ) -> None:
        at_once = batch_size(device, 8, CHUNK)
        folder.mkdir(parents=True, exist_ok=True)
        paths = [folder / f"{start:07}.safetensors" for start in range(0, count, CHUNK)]
        for path in tqdm([path for path in paths if not path.exists()], "features", mininterval=10):
            rng = np.random.default_rng([1, int(path.stem)])
            batches = [make(rng, at_once) for _ in range(0, min(count, CHUNK), at_once)]
            checkpoint.save(path, {name: torch.cat([b[name] for b in batches]) for name in batches[0]}, Progress())
        self._chunks = [load_file(path) for path in paths]

    def draw(self, rng: np.random.Generator, count: int) -> Samples:
        """Random samples, in single precision."""
        rows = []
        for number in rng.integers(len(self._chunks), size=count):
            chunk = self._chunks[number]
            row = int(rng.integers(len(next(iter(chunk.values())))))
            rows.append({name: values[row] for name, values in chunk.items()})
        return {name: torch.stack([row[name].float() for row in rows]) for name in rows[0]}
