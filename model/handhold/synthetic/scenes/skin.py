"""Skin: a two-sided sheet of creases, veins and blotches laid on the flat hand, and colours for each vertex."""

import cv2
import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from handhold.arrays import Floats, Pixels
from handhold.synthetic.scenes.chance import chance, log_uniform, uniform
from handhold.synthetic.scenes.rig import FINGERS, Rig
from handhold.synthetic.scenes.textures import SIZE, noise, to_pixels

SHEET_GREY = 200
TONES = [(244, 208, 190), (228, 180, 158), (214, 160, 135), (192, 138, 108), (155, 105, 78), (88, 58, 44)]
# The heart, head, life and fate lines, then two wrist creases: x, y in millimetres on the flat hand.
_PALM_LINES = [
    [(46, 58), (20, 64), (-2, 72), (-16, 84)],
    [(-38, 68), (-15, 62), (8, 52), (28, 40)],
    [(-38, 65), (-16, 52), (-4, 28), (-4, 2)],
    [(2, 5), (4, 25), (4, 45), (2, 65)],
    [(-30, 0), (-10, -3), (10, -2), (30, 1)],
    [(-30, -9), (-10, -11), (10, -11), (30, -8)],
]


def sheet_uv(points: Floats, back: bool) -> Floats:
    """Where rest positions (N, 2 or 3) lie on the sheet: the palm on its left half, the back on its right."""
    u = np.interp(points[:, 0], [-0.25, -0.095, 0.08], [0.01, 0.04, 0.49]) + 0.5 * back
    return np.stack([u, np.interp(points[:, 1], [-0.5, -0.05, 0.18], [0, 0.25, 1])], 1)


def skin_sheet(rng: Generator, pivots: Floats, axes: Floats) -> Pixels:
    """A texture around SHEET_GREY, for a rig whose finger bones have these pivots (15, 3) and axes (15, 3, 3)."""
    creases, veins, tendons, knuckles = np.zeros((4, SIZE, SIZE), np.uint8)

    def stroke(layer: Pixels, points: Floats, back: bool, width: int, wobble: float) -> None:
        line = sheet_uv(points[:, :2] + rng.normal(0, wobble, (len(points), 2)), back) * SIZE
        cv2.polylines(layer, [line.astype(np.int32)], False, (rng.uniform(110, 255),), width, cv2.LINE_AA)

    for line in _PALM_LINES:
        stroke(creases, np.array(line) / 1000, False, int(rng.integers(1, 4)), 0.002)
    for _ in range(25):
        stroke(creases, rng.uniform([-0.05, 0], [0.04, 0.08]) + rng.normal(0, 0.004, (2, 2)), rng.random() < 0.3, 1, 0)
    across = np.linspace(-0.012, 0.012, 4)[:, None]
    for bone, (pivot, axis) in enumerate(zip(pivots, axes, strict=True)):
        if bone == 0:
            continue
        base = bone % 3 == 0
        sideways = np.array([axis[1, 1], -axis[0, 1], 0])
        for _ in range(2):
            place = pivot + axis[:, 1] * (0.02 * base + rng.normal(0, 0.0013))
            stroke(creases, place + across * sideways, False, 2, 0.0004)
        for _ in range(0 if base else 4):
            stroke(creases, pivot + axis[:, 1] * rng.normal(0, 0.003) + 0.55 * across * sideways, True, 1, 0.0006)
        stroke(knuckles, pivot + 0.2 * across * sideways, True, 16, 0.001)
        if base:
            stroke(tendons, np.linspace(pivot * [0.3, 0.1, 0], pivot, 3), True, 5, 0.001)
    for back in [True] * 5 + [False] * 2:
        path = np.c_[rng.normal(0, 0.015) + rng.normal(0, 0.006, 9).cumsum(), np.linspace(-0.15, 0.075 * back, 9)]
        stroke(veins, path, back, 4, 0.002)
    shade = np.zeros((SIZE, SIZE, 3), np.float32)
    for layer, blur, tint in [
        (creases, rng.uniform(0.6, 1.4), rng.uniform(0.04, 0.35) * np.array([-0.75, -1, -1])),
        (veins, 2.0, rng.uniform(0, 0.16) * np.array([-1, -0.6, -0.4])),
        (tendons, 2.5, rng.uniform(0, 0.13) * np.ones(3)),
        (knuckles, 4.0, rng.uniform(0, 0.12) * np.array([-0.2, -1, -1]) + rng.normal(-0.02, 0.06)),
    ]:
        shade += cv2.GaussianBlur(layer, (0, 0), blur)[..., None] * np.float32(tint / 255)
    for bumps, strength in [(10, 0.05), (36, 0.035), (110, 0.025), (300, 0.04)]:
        shade += noise(rng, bumps) * np.float32(rng.uniform(0, strength) * np.array([rng.uniform(0.3, 1), 1, 1]))
    if rng.random() < 0.3:  # hair
        shade[:170] -= rng.uniform(0.05, 0.25) * noise(rng, 120, 400)[:170].clip(0.3)
    return to_pixels(SHEET_GREY * np.exp(shade))


def skin_tones(count: int, device: torch.device) -> Tensor:
    """Linear RGB (count, 1, 3)."""
    tones = torch.tensor(TONES, device=device) / 255
    place = uniform(0, 1, (count,), device) ** 1.3 * (len(tones) - 1.001)
    tone = torch.lerp(tones[place.long()], tones[place.long() + 1], place.frac()[:, None]) ** 2
    return (tone * (0.05 * torch.randn_like(tone)).exp())[:, None]


def skin_colours(rig: Rig, count: int) -> Tensor:
    """Linear RGB (count, V, 3): a tone, with a paler palm, redder fingers and nails. A few hands wear gloves."""
    device = rig.vertices.device

    def amount(high: float) -> Tensor:
        return uniform(0, high, (count, 1, 1), device)

    def now_and_then(probability: float, usual: Tensor) -> Tensor:
        return torch.where(
            chance(probability, (count, 1, 1), device), uniform(0, 0.9, (count, 1, 3), device) ** 2, usual
        )

    tone = skin_tones(count, device)
    along = rig.vertices[:, 1:2]
    palm = torch.sigmoid(-6 * (rig.normals * (rig.weights @ rig.axes[..., 2])).sum(1, keepdim=True) - 1)
    palm = palm * torch.sigmoid(along / 0.008)
    tips = rig.weights[:, FINGERS][:, 2::3].sum(1, keepdim=True)
    pale = torch.lerp(tone, tone.new_tensor([0.85, 0.5, 0.42]), amount(0.55))
    colour = torch.lerp(tone, pale, palm)
    colour = colour * (
        1 - (amount(0.25) * tips + amount(0.2) * (along / 0.15).clamp(0, 1)) * tone.new_tensor([0.2, 1, 0.9])
    )
    nail = now_and_then(0.07, torch.lerp(pale, tone.new_tensor([0.85, 0.6, 0.58]), amount(0.7)))
    colour = torch.lerp(colour, nail * log_uniform(0.8, 1.2, (count, 1, 1), device), rig.nails[:, None])
    colour = torch.where(along > -0.03, now_and_then(0.025, colour), colour)
    return colour / (SHEET_GREY / 255) ** 2
