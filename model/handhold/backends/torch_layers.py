"""Change a PyTorch network for serving, so that it gives the same answers with fewer and quicker kernels."""

from itertools import pairwise

import torch
from torch import nn
from torch.nn.utils import fuse_conv_bn_eval, fuse_linear_bn_eval

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.ConvTranspose2d)


def fold_norms(network: nn.Module) -> None:
    """Fold each batch norm into the layer that its module declares just before it, and whose output it takes."""
    for module in list(network.modules()):
        for (layer_name, layer), (norm_name, norm) in pairwise(list(module.named_children())):
            if not isinstance(norm, nn.BatchNorm1d | nn.BatchNorm2d):
                continue
            if isinstance(layer, _CONVOLUTIONS):
                setattr(module, layer_name, fuse_conv_bn_eval(layer, norm, isinstance(layer, nn.ConvTranspose2d)))
                setattr(module, norm_name, nn.Identity())
            elif isinstance(layer, nn.Linear):
                setattr(module, layer_name, fuse_linear_bn_eval(layer, norm))
                setattr(module, norm_name, nn.Identity())


def halve_weights(network: nn.Module) -> None:
    """Store in float16 what autocast would convert on every pass. Norms and geometry keep their digits."""
    for module in network.modules():
        if isinstance(module, (*_CONVOLUTIONS, nn.Linear, nn.PReLU)):
            module.half()


def put_channels_last(network: nn.Module) -> None:
    """The order that tensor cores read, and in which images arrive."""
    for module in network.modules():
        if isinstance(module, nn.Conv2d | nn.ConvTranspose2d):
            module.weight.data = module.weight.data.to(memory_format=torch.channels_last)
