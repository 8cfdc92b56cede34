"""Make scenes as varied as users' pictures. Renders and photographs get the same changes, so none tells them apart."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, grid_sample, interpolate, normalize

from handhold.modeling.layers.rotations import about_axis
from handhold.synthetic.scenes import parts
from handhold.synthetic.scenes.chance import chance, log_uniform, uniform
from handhold.synthetic.scenes.raster import cell_places
from handhold.synthetic.scenes.render import Scenes
from handhold.training.augmentation import covered, hand_circle

# Shares of the scenes
WELL_EXPOSED, NEW_SKIN, NEW_BACKGROUND, SECOND_HAND, CUT_OFF, COVERED = 0.45, 0.15, 0.35, 0.12, 0.16, 0.3
GLOVED, IN_FRONT = 0.15, 0.35  # of those with new skin; of the second hands
# For each side in pixels, the share of the scenes that are shrunk to it and saved as JPEG
RESOLUTIONS = {320: 0.25, 224: 0.12, 160: 0.08, 112: 0.05, 64: 0.025}
Change = Callable[[Tensor, Scenes], Tensor]  # of images (B, 3, S, S) from 0 to 255, which show those scenes


def _some(share: float, count: int, device: torch.device) -> Tensor:
    """That share of `count` row numbers, on average."""
    return torch.rand(count, device=device).argsort()[: int(share * count + torch.rand(()).item())]


def _circles(scenes: Scenes) -> tuple[Tensor, Tensor]:
    """Of the hands, from −1 to 1 across the image: centres (B, 1, 1, 2) and radii (B, 1, 1, 1)."""
    centre, radius, _ = hand_circle(scenes.joints)
    return (centre / scenes.tan[:, None])[:, None, None], (radius / scenes.tan)[:, None, None, None]


def _soft(mask: Tensor) -> Tensor:
    """An opacity (B, 1, S, S) that reaches a little past `mask`, as a photograph's masks are not exact."""
    return (avg_pool2d(mask.float(), 5, 1, 2) * uniform(1, 3, (len(mask), 1, 1, 1), mask.device)).clamp(max=1)


def _turned(places: Tensor, count: int) -> Tensor:
    """Places (B or 1, S, S, 2), each image's turned anyhow about the origin."""
    turn = about_axis(2, uniform(-torch.pi, torch.pi, (count,), places.device))[:, None, None, :2, :2]
    return places[..., :1] * turn[..., 0] + places[..., 1:] * turn[..., 1]


def _well_exposed(images: Tensor, scenes: Scenes) -> Tensor:
    """As a camera that meters the hand would take it. Many renders are far darker or brighter."""
    hand = scenes.labels[:, :1] == parts.HAND
    level = ((images * hand).mean((1, 2, 3), keepdim=True) + 0.1) / (hand.float().mean((1, 2, 3), keepdim=True) + 0.001)
    return images * (uniform(110, 180, (len(images), 1, 1, 1), images.device) / level).clamp(0.7, 2.5)


def _with_new_skin(images: Tensor, scenes: Scenes) -> Tensor:
    count, device, part = len(images), images.device, scenes.labels[:, :1]
    darkness = uniform(-0.15, 0.75, (count, 1, 1, 1), device) * torch.linspace(1, 1.25, 3, device=device)[:, None, None]
    glove = images.mean(1, keepdim=True) * uniform(0.1, 1.3, (count, 3, 1, 1), device) ** uniform(
        0.2, 1, (count, 1, 1, 1), device
    )
    gloved = chance(GLOVED, (count, 1, 1, 1), device)
    skin = (part == parts.HAND) | ((part == parts.ARM) & ~gloved)
    return torch.lerp(images, torch.where(gloved, glove, images * (-darkness).exp()), _soft(skin))


def _with_new_background(backgrounds: Callable[[int], Scenes], images: Tensor, scenes: Scenes) -> Tensor:
    count, device = len(images), images.device
    grid = _turned(cell_places(images.shape[-1], device)[None], count) * log_uniform(
        0.65, 1.1, (count, 1, 1, 1), device
    )
    other = grid_sample(backgrounds(count).image.float(), grid, padding_mode="reflection", align_corners=False)
    return torch.lerp(other, images, _soft(scenes.labels[:, :1] > parts.NOTHING))


def _laid_beside(donors: Scenes, mask: Tensor, scenes: Scenes, near: float, far: float) -> tuple[Tensor, Tensor]:
    """The images of `donors` and the opacities of their `mask`, with each hand `near` to `far` radii from ours."""
    count, device = len(mask), mask.device
    (centre, radius), (their_centre, their_radius) = _circles(scenes), _circles(donors)
    offset = normalize(torch.randn_like(centre), dim=3) * uniform(near, far, (count, 1, 1, 1), device)
    places = (cell_places(mask.shape[-1], device) - centre) / radius - offset
    grid = their_centre + their_radius * _turned(places, count) * log_uniform(0.8, 1.25, (count, 1, 1, 1), device)
    laid = grid_sample(torch.cat([donors.image.float(), mask.float()], 1), grid, align_corners=False)
    return laid[:, :3], laid[:, 3:]


def _with_second_hand(hands: Callable[[int], Scenes], images: Tensor, scenes: Scenes) -> Tensor:
    donors = hands(len(images))
    part = donors.labels[:, :1]
    other, opacity = _laid_beside(donors, (part == parts.HAND) | (part == parts.ARM), scenes, 1.1, 2.0)
    in_front = chance(IN_FRONT, (len(images), 1, 1, 1), images.device)
    return torch.lerp(images, other, opacity * (in_front | (scenes.labels[:, :1] == parts.NOTHING)))


def _behind_a_thing(grasps: Callable[[int], Scenes], images: Tensor, scenes: Scenes) -> Tensor:
    donors = grasps(len(images))
    return torch.lerp(images, *_laid_beside(donors, donors.labels[:, :1] == parts.FIRST_THING, scenes, 0.2, 1.1))


def _cut_off(images: Tensor, scenes: Scenes) -> Tensor:
    """Black beyond the edge of an imagined picture, or beyond its corner."""
    (centre, radius), count, device = _circles(scenes), len(images), images.device
    places = _turned((cell_places(images.shape[-1], device) - centre) / radius, count)
    edges = torch.cat([uniform(0, far, (count, 1, 1, 1), device) for far in (1.2, 4)], 3)
    edges[..., 1] += 0.6
    return images * (places < edges).all(3)[:, None]


def _quantized(planes: Tensor, step: Tensor) -> Tensor:
    """Round the cosine transform of each 8×8 block, in steps that grow with its frequency."""
    index = torch.arange(8.0, device=planes.device)
    basis = normalize((index[:, None] * (index + 0.5) * torch.pi / 8).cos(), dim=1)
    blocks = torch.unflatten(torch.unflatten(planes, 3, (-1, 8)), 2, (-1, 8))
    steps = (step * (1 + 0.5 * (index[:, None] + index)))[:, :, None, :, None]
    spectrum = torch.einsum("ui,bcyixj,vj->bcyuxv", basis, blocks, basis)
    return torch.einsum("ui,bcyuxv,vj->bcyixj", basis, (spectrum / steps).round() * steps, basis).reshape(planes.shape)


def _compressed(side: int, images: Tensor) -> Tensor:
    """As a JPEG file of `side` pixels would show them. The side is a multiple of 16."""
    small = interpolate(images, side, mode="area")
    step, grey = log_uniform(1.5, 10, (len(images), 1, 1, 1), images.device), small.mean(1, keepdim=True)
    colour = interpolate(_quantized(avg_pool2d(small - grey, 2), 1.3 * step), side, mode="bilinear")
    return interpolate(_quantized(grey, step) + colour, images.shape[-1], mode="bilinear")


def varied(
    scenes: Scenes, backgrounds: Callable[[int], Scenes], grasps: Callable[[int], Scenes], hidden: Tensor | None
) -> Scenes:
    """The functions draw so many scenes: of what is no hand, and rendered ones of a hand that holds something.

    The hands in the rows `hidden` get a thing laid over them. With None, nothing is laid over any hand.
    """
    images, count, device = scenes.image.clone(), len(scenes.tan), scenes.tan.device
    changes: list[tuple[Tensor, Change]] = [
        (_some(WELL_EXPOSED, count, device), _well_exposed),
        (_some(NEW_SKIN, count, device), _with_new_skin),
        (_some(NEW_BACKGROUND, count, device), partial(_with_new_background, backgrounds)),
        (_some(SECOND_HAND, count, device), partial(_with_second_hand, grasps)),
    ]
    if hidden is not None:
        changes.append((hidden, partial(_behind_a_thing, grasps)))
        changes.append((_some(COVERED, count, device), lambda chosen, _: covered(chosen)))
    changes.append((_some(CUT_OFF, count, device), _cut_off))
    order = torch.rand(count, device=device).argsort()
    ends = (count * torch.tensor([*RESOLUTIONS.values()]).cumsum(0) + torch.rand(())).long().tolist()
    for side, start, end in zip(RESOLUTIONS, [0, *ends], ends, strict=False):
        changes.append((order[start:end], partial(lambda side, chosen, _: _compressed(side, chosen), side)))
    for rows, change in changes:
        if len(rows):
            images[rows] = change(images[rows].float(), scenes[rows]).round_().clamp_(0, 255).byte()
    return replace(scenes, image=images)
