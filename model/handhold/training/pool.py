"""A store of rendered scenes that training draws from, and that is renewed a little at every step."""

import torch

from handhold.synthetic.scenes.layout import MIX, lay_out
from handhold.synthetic.scenes.library import Library
from handhold.synthetic.scenes.render import Scenes, render


class ScenePool:
    """Holds up to `chunks` renders of `chunk` scenes; a new render replaces the oldest."""

    def __init__(self, library: Library, chunk: int, chunks: int, mix: tuple[float, ...] = MIX) -> None:
        self.library, self.chunk, self.chunks, self._mix = library, chunk, chunks, mix
        first = render(library, lay_out(library, chunk, mix)).tensors()
        self._store = Scenes(*(torch.cat([t, t.new_zeros(chunk * (chunks - 1), *t.shape[1:])]) for t in first))
        self.renders = 1

    def renew(self) -> None:
        start = self.renders % self.chunks * self.chunk
        fresh = render(self.library, lay_out(self.library, self.chunk, self._mix))
        for kept, new in zip(self._store.tensors(), fresh.tensors(), strict=True):
            kept[start : start + self.chunk] = new
        self.renders += 1

    @property
    def scenes(self) -> Scenes:
        return self._store[: min(self.renders, self.chunks) * self.chunk]
