"""Train an added object's heads on the frozen encoder's features of collages, which are computed once and kept."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor
from torch.nn.functional import avg_pool2d, binary_cross_entropy_with_logits, cross_entropy, dropout2d

from handhold.arrays import Floats
from handhold.backends import Arrays
from handhold.modeling.compact.added_config import MASK_SIZE
from handhold.modeling.compact.added_heads import AddedHeads, TileFeatures, encode
from handhold.modeling.layers.mobile import MobileEncoder
from handhold.training.add_object.collages import CELLS, Collager
from handhold.training.features import FeatureCache, Samples, frozen
from handhold.training.loop import Schedule, fit
from handhold.training.losses import Terms

CROPS, TILES = 32, 24  # in a step: for the surface head, and for the search head
TILE_SHARE = 0.5  # tiles that are made for each crop
PATCH_BLUR = 0.7  # of the gap between patches; a cell's label is spread this far, which tells its place between them
HIDDEN_WEIGHT = 0.3  # of a cell whose part of the object is hidden
DROPOUT = 0.1  # of the encoder's channels; the heads would learn the kept features by heart
RATE = 1.5  # of the optimizer's own; such small heads bear more


@torch.no_grad()
def _samples(encoder: MobileEncoder, compose: Callable[[Generator], Arrays], rng: Generator, count: int) -> Samples:
    collages = [compose(rng) for _ in range(count)]
    batch = {name: torch.from_numpy(np.stack([collage[name] for collage in collages])) for name in collages[0]}
    features = encode(encoder, (batch["image"].permute(0, 3, 1, 2) / 255).to(encoder.mean))
    halves = {"fine": features.fine, "coarse": features.coarse, "circles": batch["circles"], "points": batch["points"]}
    bytes_ = {"colours": 127.5 * (features.colours.float() + 1), "masks": 255 * batch["masks"]}
    return {name: v.half() for name, v in halves.items()} | {name: v.round().byte() for name, v in bytes_.items()}


def _features(batch: Samples) -> TileFeatures:
    maps = batch["colours"] / 127.5 - 1, dropout2d(batch["fine"], DROPOUT), dropout2d(batch["coarse"], DROPOUT)
    return TileFeatures(*(values.contiguous(memory_format=torch.channels_last) for values in maps))


def _weighted_mean(values: Tensor, weights: Tensor) -> Tensor:
    return (values * weights).sum() / (weights.sum() + 1)


def _shown(batch: Samples) -> Tensor:
    """How much (B, 16, 16) of each cell shows the object."""
    return avg_pool2d(batch["masks"][:, 1] / 255, MASK_SIZE // CELLS)


def _vote_loss(votes: Tensor, batch: Samples) -> Tensor:
    shown = _shown(batch)
    small_first = shown * torch.exp(-batch["circles"][:, 2])  # or the many cells of large objects would decide alone
    misses = _weighted_mean((votes[:, 1:] - batch["circles"]).abs().sum(1), small_first)
    return 5 * binary_cross_entropy_with_logits(votes[:, 0], shown, 1 + 2 * small_first) + misses


def _terms(heads: AddedHeads, centres: Tensor, crops: Samples, tiles: Samples) -> Terms:
    maps, masks = heads.surface(_features(crops)), crops["masks"] / 255
    points, inside = crops["points"][:, :3], crops["points"][:, 3]
    with torch.autocast(centres.device.type, enabled=False):
        blur = PATCH_BLUR * torch.cdist(centres, centres).topk(2, largest=False).values[:, 1].mean()
        gaps = torch.cdist(points.permute(0, 2, 3, 1)[inside > 0], centres)
    surprise = cross_entropy(
        maps.patches.permute(0, 2, 3, 1)[inside > 0], (-((gaps / blur) ** 2)).softmax(1), reduction="none"
    )
    return {
        "patches": _weighted_mean(surprise, _shown(crops)[inside > 0].clamp(min=HIDDEN_WEIGHT)),
        "masks": 8 * binary_cross_entropy_with_logits(maps.masks, masks),
        "present": 0.3 * binary_cross_entropy_with_logits(maps.present, inside.amax((1, 2))),
        "votes": 0.5 * _vote_loss(maps.votes, crops),
        "search": _vote_loss(heads.search(_features(tiles)), tiles),
    }


def train_heads(
    encoder: MobileEncoder, collager: Collager, patch_centres: Floats, crops: int, schedule: Schedule, folder: Path
) -> tuple[AddedHeads, int]:
    """The heads on the CPU, and how many samples they saw. They train on `encoder`'s device, and resume in `folder`."""
    device, make = encoder.mean.device, partial(_samples, frozen(encoder))
    crop_cache = FeatureCache(folder / "crops", partial(make, collager.crop), crops)
    tile_cache = FeatureCache(folder / "tiles", partial(make, collager.tile), round(TILE_SHARE * crops))
    heads = AddedHeads().to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    centres = torch.tensor(patch_centres, dtype=torch.float32, device=device)

    def losses(rng: Generator) -> Terms:
        batches = crop_cache.draw(rng, CROPS), tile_cache.draw(rng, TILES)
        return _terms(heads, centres, *({name: v.to(device) for name, v in batch.items()} for batch in batches))

    rates = dict.fromkeys(heads.parameters(), RATE)
    progress = fit(heads, losses, CROPS + TILES, rates, schedule, folder / "heads.safetensors")
    return heads.to("cpu", memory_format=torch.contiguous_format), progress.samples
