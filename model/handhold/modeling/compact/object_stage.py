"""The object's encoder, its mask head, and its rough pose.

Regression averages rival poses into a wrong one. So the rotation is first chosen among fixed candidates, and only
then corrected, by comparing where that candidate puts each surface patch with where the mask head sees it.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import one_hot

from handhold.modeling.compact.config import OBJECT_SIZE, PATCHES
from handhold.modeling.layers.decoder import Decoder, dense
from handhold.modeling.layers.mobile import ConvNorm, MobileEncoder
from handhold.modeling.layers.rotations import evenly_spread, from_small_turn

CANDIDATES = 1152


class RoughObject(NamedTuple):
    """Metres, in the frame of the crop's camera."""

    names: Tensor  # (B, objects + 1) logits; the last is "none"
    number: Tensor  # (B,) the object that was posed
    rotation: Tensor  # (B, 3, 3)
    translation: Tensor  # (B, 3)
    depth_error: Tensor  # (B,) log of the expected absolute error of the log depth
    mask: Tensor  # (B, PATCHES + 1, 20, 20) logits; the last is "not this object"
    candidates: Tensor  # (B, CANDIDATES) logits
    features: Tensor  # (B, C, 20, 20)
    summary: Tensor  # (B, S)


class ObjectStage(nn.Module):
    WIDTH, SUMMARY = 64, 384
    patch_centres: Tensor
    rotations: Tensor
    cells: Tensor

    def __init__(self, objects: int) -> None:
        super().__init__()
        size, side = self.SUMMARY, OBJECT_SIZE // 8
        self.encoder = MobileEncoder(32, 96)
        self.pooled = dense(MobileEncoder.POOLED, size)
        self.names = nn.Linear(size, objects + 1)
        self.identity = nn.Linear(objects, 3 * size, bias=False)
        self.decoder = Decoder(self.WIDTH, size)
        self.mask = nn.Sequential(ConvNorm(self.WIDTH, 128), nn.Conv2d(128, PATCHES + 1, 1))
        self.layout = ConvNorm(MobileEncoder.WIDTHS[-1], 24)
        self.summary = nn.Sequential(dense(size + 24 * (side // 4) ** 2 + 4 * PATCHES + 1, size), dense(size, size))
        self.candidates = nn.Linear(size, CANDIDATES)
        self.compare = nn.Sequential(nn.Linear(19, 96), nn.SiLU(), nn.Linear(96, 96), nn.SiLU())
        self.guess = nn.Linear(9, size)
        self.correct = nn.Sequential(dense(2 * size + 96, size), dense(size, size), nn.Linear(size, 7))
        self.register_buffer("patch_centres", torch.ones(objects, PATCHES, 3))
        self.register_buffer("rotations", evenly_spread(CANDIDATES), persistent=False)
        line = (torch.arange(side) + 0.5) * 2 / side - 1
        y, x = torch.cartesian_prod(line, line).T
        self.register_buffer("cells", torch.stack([torch.ones_like(x), x, y, x * x + y * y], 1), persistent=False)

    def _sightings(self, mask: Tensor) -> Tensor:
        """Each patch's weight, mean place (2) and spread in the crop, as (B, PATCHES, 4)."""
        with torch.autocast(mask.device.type, enabled=False):
            sums = mask.softmax(1)[:, :-1].flatten(2).square() @ self.cells
            moments = sums[..., 1:] / (sums[..., :1] + 0.01)
            spread = moments[..., 2:] - moments[..., :2].square().sum(2, keepdim=True)
            return torch.cat([sums[..., :1] / (sums[..., :1] + 0.5), moments[..., :2], 4 * spread], 2)

    def _corrected(self, guess: Tensor, centres: Tensor, sightings: Tensor, summary: Tensor) -> tuple[Tensor, Tensor]:
        """A better rotation than `guess`, and raw outputs (B, 4) for the centre's x, y, depth and depth error."""
        weight = sightings[..., :1] / (sightings[..., :1].sum(1, keepdim=True) + 0.1)
        turned = (centres @ guess.mT).float()
        model, seen = (p - (weight * p).sum(1, keepdim=True) for p in (turned, sightings[..., 1:3]))
        pairs = torch.cat(
            [turned, sightings, model, seen, 2 * (model[..., None] * seen[:, :, None]).flatten(2), weight], 2
        )
        compared = (self.compare(2 * pairs) * weight).sum(1)
        outputs = self.correct(torch.cat([summary, summary * self.guess(guess.flatten(1)), 3 * compared], 1)).float()
        with torch.autocast(guess.device.type, enabled=False):
            return from_small_turn(0.3 * outputs[:, :3]) @ guess, outputs[:, 3:]

    def forward(self, crop: Tensor, tan: Tensor, prior: Tensor, guess: Tensor | None = None) -> RoughObject:
        """`prior` (B, objects) is added to the name logits. Training gives `guess`, a rotation near the true one."""
        features, pooled = self.encoder(crop)
        pooled = self.pooled(pooled)
        names = self.names(pooled).float()
        number = (names[:, :-1] + prior).argmax(1)
        gain, shift, late_gain = self.identity(one_hot(number, prior.shape[1]).float()).chunk(3, 1)
        context = pooled * (1 + gain) + shift
        decoded = self.decoder(features, context)
        mask = self.mask(decoded).float()
        sightings = self._sightings(mask.detach())
        seen = torch.cat([sightings[..., :1], sightings[..., :1] * sightings[..., 1:] * 3], 2).flatten(1)
        summary = self.summary(torch.cat([context, self.layout(features[-1]).flatten(1), seen, 5 * tan[:, None]], 1))
        summary = summary * (1 + late_gain)
        candidates = self.candidates(summary).float()
        centres = self.patch_centres.index_select(0, number)
        radius = centres.square().sum(2).amax(1).sqrt()
        centres = centres / radius[:, None, None]
        if guess is None:
            guess, _ = self._corrected(
                self.rotations.index_select(0, candidates.argmax(1)), centres, sightings, summary
            )
        rotation, outputs = self._corrected(guess, centres, sightings, summary)
        direction = torch.cat([0.2 * outputs[:, :2] * tan[:, None], torch.ones_like(tan[:, None])], 1)
        translation = direction * (radius / tan * (0.2 * outputs[:, 2] + 0.2).exp())[:, None]
        return RoughObject(names, number, rotation, translation, outputs[:, 3] - 3, mask, candidates, decoded, summary)
