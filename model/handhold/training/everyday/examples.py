"""What the hand's and the shape's networks learn from: fresh renders, and photographs."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from handhold.synthetic.scenes.grasps import Grasps
from handhold.synthetic.scenes.layout import GRASP, lay_out
from handhold.synthetic.scenes.library import Library
from handhold.synthetic.scenes.render import Scenes, render
from handhold.training.compact.batches import LEAST_VISIBLE, ScenePool, draw
from handhold.training.everyday.photo_scenes import SIZE, PhotoScenes
from handhold.training.everyday.variation import varied
from handhold.training.optimizer import batch_size

REUSE, POOLED_RENDERS = 5, 64  # crops that are taken of a render, on average; calls of the renderer that the pool holds


@dataclass(frozen=True)
class Photographs:
    hands: PhotoScenes
    hand_free: PhotoScenes


class Examples:
    """Renders of `grasps`, as `lay_out` makes them from `mix` and `widest`."""

    def __init__(
        self, library: Library, photographs: Photographs, mix: tuple[float, ...], grasps: Grasps, widest: float
    ) -> None:
        self.library, self.photographs, count = library, photographs, batch_size(library.device, 8)

        def make() -> Scenes:
            chosen = grasps[torch.randint(len(grasps), (count,), device=library.device)]
            return render(library, lay_out(library, count, mix, chosen, widest), SIZE)

        self._pool, self._drawn = ScenePool(make, POOLED_RENDERS), 0

    def renders(self, count: int) -> Scenes:
        """The whole pool, after rendering enough for `count` more crops."""
        self._drawn += count
        while self._pool.renders < math.ceil(self._drawn / REUSE / self._pool.chunk):
            self._pool.renew()
        return self._pool.scenes

    def _backgrounds(self, count: int) -> Scenes:
        hand_free = self.photographs.hand_free
        return hand_free.scenes[draw(hand_free.weights * hand_free.scenes.visible[:, 0] ** 2, count)]

    def varied(self, scenes: Scenes, hidden: Tensor | None) -> Scenes:
        pool = self._pool.scenes
        grasps = ((pool.kind == GRASP) & (pool.visible > LEAST_VISIBLE).all(1)).float()
        return varied(scenes, self._backgrounds, lambda n: pool[draw(grasps, n)], hidden)
