"""Compose training pictures: hands cut out of renders and photographs, pasted over other photographs.

A few thousand photographs show few hands that are small, touching, gloved or in front of a face. Collages show many.
Pieces without a hand are pasted too, so that a pasted edge is no evidence.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
from numpy.random import Generator

from handhold.arrays import Floats
from handhold.errors import InputError
from handhold.pipeline.crops import Circle
from handhold.training.augmentation import degraded, log_uniform, recoloured
from handhold.training.everyday.labels import (
    ARM,
    BACKGROUND,
    DOUBTFUL,
    FIRST_HAND,
    RENDERS,
    LabelledPicture,
    similarity,
)

CLOSE_UP = 0.17  # a hand's radius over its picture's longer side, above which the picture shows little else
MOST_DOUBTFUL = 0.04  # of a picture without a labelled hand; with more, it is a close-up that teaches nothing
CUT_OUT_REACH = (1.6, 3.2)  # radii from a hand's centre at which its arm and its object fade out
LEAST_SHOWN = 0.12  # of its squared radius; a hand that shows less is doubtful


def source_weights(paths: Sequence[Path]) -> Floats:
    """A large source repeats one person and one room, so sources weigh by the root of their size."""
    sizes = Counter(path.parent for path in paths)
    return np.array([sizes[path.parent] ** -0.5 for path in paths])


class Pool:
    """Draws pictures by `source_weights`."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self.paths, self._steps = paths, np.cumsum(source_weights(paths))

    def __len__(self) -> int:
        return len(self.paths)

    def draw(self, rng: Generator) -> LabelledPicture:
        return LabelledPicture.load(self.paths[int(np.searchsorted(self._steps, rng.uniform(0, self._steps[-1])))])


def _kind(path: Path) -> str:
    picture = LabelledPicture.load(path)
    if path.parent.name == RENDERS:
        return "renders"
    if not picture.hands:
        doubtful = np.count_nonzero(picture.parts) / picture.parts.size
        return "hand-free" if doubtful == 0 else "people" if doubtful < MOST_DOUBTFUL else "unclear"
    close = len(picture.hands) == 1 and picture.hands[0].circle.radius > CLOSE_UP * picture.size.max()
    return "close-ups" if close else "people"


def _paste(rng: Generator, canvas: LabelledPicture, piece: LabelledPicture, kept: Floats) -> LabelledPicture:
    """Lay the share `kept` (H, W) of `piece`, which has the canvas's size and at most one hand, over it."""
    opacity = cv2.GaussianBlur(kept, (0, 0), log_uniform(rng, 0.4, 1.2))
    pixels = cv2.blendLinear(piece.pixels, canvas.pixels, opacity, 1 - opacity)
    numbered = np.where(piece.parts >= FIRST_HAND, np.uint8(FIRST_HAND + len(canvas.hands)), piece.parts)
    parts = np.where(kept > 0.5, numbered, canvas.parts)
    return LabelledPicture(np.asarray(pixels, np.uint8), parts, [*canvas.hands, *piece.hands])


def _fade(size: int, centre: Floats, reach: float) -> Floats:
    """1 near `centre`, falling to 0 at `reach` from it."""
    across, down = ((np.arange(size, dtype=np.float32) - np.float32(middle)) ** 2 for middle in centre)
    return np.asarray((3 - (across + down[:, None]) * np.float32(3 / reach**2)).clip(0, 1))


class Collages:
    def __init__(self, paths: Sequence[Path]) -> None:
        kinds = [_kind(path) for path in paths]
        self.pools = {kind: Pool([p for p, k in zip(paths, kinds, strict=True) if k == kind]) for kind in set(kinds)}
        if not {"renders", "hand-free"} <= set(self.pools):
            raise InputError(
                "no_images", "Training needs renders, and photographs without hands that are not held out."
            )

    def draw(self, rng: Generator, shares: dict[str, float]) -> LabelledPicture:
        """A picture of one of the kinds in `shares`, as far as there are any."""
        kinds = [kind for kind in shares if kind in self.pools]
        chances = np.array([shares[kind] for kind in kinds])
        return self.pools[kinds[rng.choice(len(kinds), p=chances / chances.sum())]].draw(rng)

    def scene(self, rng: Generator, size: int) -> LabelledPicture:
        """A square picture with any number of hands, from a tenth of its side to all of it."""
        shares = {"hand-free": 0.4, "people": 0.26, "close-ups": 0.14, "renders": 0.2}
        canvas = self._framed(rng, self.draw(rng, shares), size)
        for _ in range(rng.choice([0, 0, 1, 2])):
            canvas = self._with_decoy(rng, canvas)
        for _ in range(rng.choice([0, 0, 1] if canvas.hands else [0, 1, 1, 2, 2, 3])):
            canvas = self._with_hand(rng, canvas)
        return self._finished(rng, canvas)

    def _framed(self, rng: Generator, picture: LabelledPicture, size: int) -> LabelledPicture:
        """All of the picture, or a part of it; mostly a part that shows a hand."""
        whole = size / float(picture.size.max())
        focus: Floats = picture.size * rng.uniform(0.35, 0.65, 2)
        scale, target = whole * log_uniform(rng, 0.9, 2.8), np.full(2, size / 2)
        if picture.hands and rng.random() < 0.8:
            circle = picture.hands[rng.integers(len(picture.hands))].circle
            scale = max(0.9 * whole, min(2.5, size * log_uniform(rng, 0.055, 0.55) / circle.radius))
            focus, target = circle.centre, size * rng.uniform(0.2, 0.8, 2)
        elif scale * picture.size.min() > size:
            focus = picture.size / 2 + rng.uniform(-0.5, 0.5, 2) * (picture.size - size / scale)
        angle = rng.uniform(-np.pi, np.pi) if rng.random() < 0.25 else rng.normal(0, 0.15) * rng.integers(2)
        return picture.warped(similarity(focus, target, scale, angle, rng.random() < 0.5), size, size)

    def _with_decoy(self, rng: Generator, canvas: LabelledPicture) -> LabelledPicture:
        """Paste a blot of a photograph without hands, such as a face."""
        size, source = len(canvas.parts), self.pools["hand-free"].draw(rng)
        centre, reach = rng.uniform(0, size, 2), size * log_uniform(rng, 0.06, 0.3)
        scale, focus = reach / source.size.min() / rng.uniform(0.15, 0.35), source.size * rng.uniform(0.35, 0.65, 2)
        piece = source.warped(similarity(focus, centre, float(scale), rng.normal(0, 0.8)), size, size)
        blot = cv2.resize(rng.random((9, 9), np.float32), (size, size), interpolation=cv2.INTER_CUBIC)
        return _paste(rng, canvas, piece, (6 * (_fade(size, centre, reach) - blot)).clip(0, 1) * (blot > 0))

    def _with_hand(self, rng: Generator, canvas: LabelledPicture) -> LabelledPicture:
        """Paste a hand with its arm and its object. Many touch the hand before them, as a person's two do."""
        size = len(canvas.parts)
        circle = Circle(size * rng.uniform(0.05, 0.95, 2), size * log_uniform(rng, 0.055, 0.33))
        if canvas.hands and rng.random() < 0.45:
            last, angle = canvas.hands[-1].circle, rng.uniform(0, 2 * np.pi)
            offset = rng.uniform(0.8, 1.8) * last.radius * np.array([np.cos(angle), np.sin(angle)])
            circle = Circle(last.centre + offset, last.radius * log_uniform(rng, 0.8, 1.25))
        return self.pasted(rng, canvas, circle)

    def pasted(self, rng: Generator, canvas: LabelledPicture, circle: Circle) -> LabelledPicture:
        """The square `canvas` with one more hand in `circle`; unchanged if the drawn picture has no single hand."""
        size, source = len(canvas.parts), self.draw(rng, {"renders": 0.6, "close-ups": 0.4})
        if len(source.hands) != 1:
            return canvas
        own, angle, mirrored = source.hands[0].circle, rng.uniform(-np.pi, np.pi), rng.random() < 0.5
        piece = source.warped(
            similarity(own.centre, circle.centre, circle.radius / own.radius, angle, mirrored), size, size
        )
        pixels = recoloured(rng, piece.pixels, 0.7)
        if rng.random() < 0.06:  # a glove
            glove = cv2.transform(pixels, np.outer(rng.uniform(0.15, 1.3, 3) ** rng.random(), np.full(3, 1 / 3)))
            pixels = np.where(piece.parts[..., None] >= FIRST_HAND, glove * log_uniform(rng, 0.2, 1), pixels)
        kept = (piece.parts >= ARM) * _fade(size, circle.centre, circle.radius * rng.uniform(*CUT_OUT_REACH))
        return _paste(rng, canvas, piece.showing(pixels.astype(np.uint8)), kept)

    def _finished(self, rng: Generator, canvas: LabelledPicture) -> LabelledPicture:
        """As a camera would see it, and with hands that hardly show made doubtful."""
        areas = np.bincount(canvas.parts.ravel(), minlength=FIRST_HAND + len(canvas.hands))[FIRST_HAND:]
        shown = [n for n, hand in enumerate(canvas.hands) if areas[n] > LEAST_SHOWN * hand.circle.radius**2]
        meanings = np.full(256, DOUBTFUL, np.uint8)
        meanings[BACKGROUND:FIRST_HAND] = range(FIRST_HAND)
        meanings[FIRST_HAND + np.array(shown, int)] = FIRST_HAND + np.arange(len(shown))
        pixels = degraded(rng, recoloured(rng, canvas.pixels))
        return replace(canvas, pixels=pixels, parts=meanings[canvas.parts], hands=[canvas.hands[n] for n in shown])
