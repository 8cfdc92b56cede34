"""Procedural textures, each (SIZE, SIZE, 3) uint8 RGB: clutter, cloth, and variants of an object's print."""

import cv2
import numpy as np
from numpy.random import Generator

from handhold.arrays import Floats, Pixels

SIZE = 512


def noise(rng: Generator, across: int, down: int | None = None, channels: int = 1) -> Floats:
    """Smooth noise (SIZE, SIZE, channels) of about unit deviation, with this many bumps."""
    coarse = rng.standard_normal((down or across, across, channels), dtype=np.float32)
    return np.asarray(cv2.resize(coarse, (SIZE, SIZE), interpolation=cv2.INTER_CUBIC), np.float32).reshape(
        SIZE, SIZE, -1
    )


def to_pixels(image: Floats) -> Pixels:
    return image.clip(0, 255).astype(np.uint8)


def _colour(rng: Generator) -> list[float]:
    """Mostly greys and dull colours, as in rooms; sometimes vivid."""
    grey = 255 * rng.beta(0.7, 0.8)
    return [float(c) for c in grey + (rng.uniform(0, 255, 3) - grey) * rng.choice([0.05, 0.15, 0.4, 1])]


def _cut(rng: Generator, source: Pixels, low: float, high: float, tilt: float) -> Pixels:
    """A turned piece from near the middle row of `source`, with `low` to `high` source pixels to each of ours."""
    step, angle = np.exp(rng.uniform(np.log(low), np.log(high))), rng.normal(0, tilt)
    linear = (
        step * np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]]) * [rng.choice([-1, 1]), 1]
    )
    centre = np.array([rng.uniform(0, 1), rng.uniform(0.35, 0.7)]) * source.shape[1::-1]
    matrix = np.c_[linear, centre - linear.sum(1) * SIZE / 2]
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    return np.asarray(
        cv2.warpAffine(source, matrix, (SIZE, SIZE), flags=flags, borderMode=cv2.BORDER_REFLECT), np.uint8
    )


def _box(rng: Generator, low: float, high: float, angle: float) -> Pixels:
    size = np.exp(rng.uniform(np.log(low), np.log(high), 2))
    corners = cv2.boxPoints((rng.uniform(0, SIZE, 2).tolist(), size.tolist(), angle))
    return np.asarray(cv2.fillConvexPoly(np.zeros((SIZE, SIZE), np.uint8), corners.astype(np.int32), (1,)), np.uint8)


def _write(rng: Generator, image: Pixels) -> None:
    x, y = rng.integers(0, SIZE, 2).tolist()
    scale, colour = rng.uniform(0.3, 1.6), _colour(rng)
    for line in range(rng.integers(1, 5)):
        text = "".join(map(chr, rng.integers(48, 122, rng.integers(3, 14))))
        cv2.putText(
            image, text, (x - 60, y + int(32 * scale * line)), 0, scale, colour, int(1 + 2 * scale), cv2.LINE_AA
        )


def _mottled(rng: Generator) -> Pixels:
    """Stands in for a photograph: sharp-edged blotches of a few colours, with detail at every scale."""
    image = np.full((SIZE, SIZE, 3), _colour(rng), np.float32)
    for bumps in rng.choice([2, 3, 5, 9, 20], (4, 2)).tolist():
        np.copyto(image, np.array(_colour(rng), np.float32), where=noise(rng, *bumps) > rng.uniform(0, 1.5))
    return to_pixels(image * np.exp(sum(rng.uniform(0, 0.2) * noise(rng, bumps) for bumps in (5, 16, 50, 150))))


def clutter(rng: Generator, panoramas: list[Pixels]) -> Pixels:
    """A view into a panorama, if there are any, more or less covered with panels, poles, cables and writing."""

    def view() -> Pixels:
        if not panoramas:
            return _mottled(rng)
        return _cut(rng, panoramas[rng.integers(len(panoramas))], 0.3, 1.3, 0.25)

    image = view() if rng.random() < 0.88 else np.full((SIZE, SIZE, 3), _colour(rng), np.uint8)
    upright = rng.normal(0, 12)
    for _ in range(rng.choice([0, 2, 8, 16, 30, 50])):
        kind, angle = rng.random(), upright + rng.normal(0, rng.choice([2, 40]))
        if kind < 0.15:
            cv2.copyTo(view(), _box(rng, 60, 500, angle), image)
        elif kind < 0.55:
            cv2.copyTo(
                cv2.addWeighted(image, 0.1, image, 0, 0) + np.uint8(0.88 * np.array(_colour(rng))),
                _box(rng, 5, 420, angle),
                image,
            )
        elif kind < 0.85:
            t = np.linspace(0, 1, 16)[:, None]
            start, end = rng.uniform(-100, SIZE + 100, (2, 2))
            curve = start + t * (end - start) + t * (1 - t) * rng.normal(0, rng.choice([1, 250]), 2)
            cv2.polylines(
                image, [curve.astype(np.int32)], False, _colour(rng), int(rng.choice([1, 2, 3, 5, 12])), cv2.LINE_AA
            )
        elif kind < 0.93:
            ellipse = (rng.uniform(0, SIZE, 2).tolist(), rng.uniform(6, 90, 2).tolist(), angle)
            cv2.ellipse(image, ellipse, _colour(rng), -1, cv2.LINE_AA)
        else:
            _write(rng, image)
    return to_pixels(image.astype(np.float32) * np.exp(0.18 * noise(rng, 4) + 0.03 * noise(rng, 90)))


def cloth(rng: Generator) -> Pixels:
    """Plain, striped or checked fabric with folds."""
    image = np.full((SIZE, SIZE, 3), _colour(rng), np.float32)
    for axis in rng.permutation(2)[: rng.choice([0, 0, 0, 1, 2, 2])]:
        period = rng.uniform(8, 60)
        for _ in range(2):
            stripes = np.expand_dims(
                (np.arange(SIZE) / period + rng.random()) % 1 < rng.uniform(0.1, 0.5), (int(axis), 2)
            )
            image += 0.6 * stripes * (np.array(_colour(rng), np.float32) - image)
    folds = rng.uniform(0.03, 0.2) * noise(rng, 6, int(rng.integers(8, 50)))
    return to_pixels(image * np.exp(folds + rng.uniform(0, 0.08) * noise(rng, 250)))


def cleaned(rng: Generator, texture: Pixels) -> Pixels:
    """A thing of one colour, without the shadows, reflections and unseen hollows that its scan recorded."""
    texels = texture[::8, ::8].reshape(-1, 3)
    vividness = np.ptp(texels, axis=1)
    colour = np.median(texels[vividness >= np.percentile(vividness, 85)], 0) * rng.uniform(0.8, 1.3)
    return to_pixels(texture + rng.uniform(0.6, 1) * (colour - texture))


def reprint(rng: Generator, texture: Pixels) -> Pixels:
    """The same product in other packaging: its main colours stay, and parts of its print move or change."""
    image = texture.copy()
    for _ in range(rng.integers(2, 10)):
        cv2.copyTo(_cut(rng, texture, 0.6, 1.4, 1.0), _box(rng, 30, 170, 0), image)
    for _ in range(rng.integers(0, 4)):
        image[_box(rng, 10, 60, 0) > 0] = _colour(rng)
    return image
