"""Which frames each step of a run learns from."""

from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache

import numpy as np

from handhold.arrays import Ints
from handhold.bundle.templates import Template
from handhold.datasets import open_dataset
from handhold.datasets.mano_model import ManoModel
from handhold.errors import DataError
from handhold.synthetic.scenes.library import Library
from handhold.training.epochs.grasp_frames import GraspFrame, render_grasps
from handhold.training.epochs.plan import EpochPlan


@lru_cache(maxsize=2)
def _order(seed: int, epoch: int, size: int) -> Ints:
    return np.random.default_rng([seed, epoch]).permutation(size)


class Source:
    """An epoch is every frame of the data sets and the plan's number of scenes, shuffled together."""

    def __init__(
        self, plan: EpochPlan, mano: ManoModel | None, templates: dict[str, Template], library: Library | None
    ) -> None:
        self._seed, self._templates = plan.seed, templates
        self._readers = [read for root in plan.data for read in open_dataset(root, "train", mano, templates).readers]
        self.size = len(self._readers) + plan.scenes_per_epoch
        if not self.size:
            raise DataError("There is nothing to train on. Give --data, or more than 0 --scenes.")
        self._kept: list[GraspFrame] = []
        if plan.overfit:
            self._kept, scenes = self.draw(0, min(plan.overfit, self.size))
            if library:
                self._kept += render_grasps(library, scenes, templates)
            self.size = len(self._kept)

    def draw(self, start: int, count: int) -> tuple[list[GraspFrame], int]:
        """The frames among the run's samples from number `start` on, and how many of those samples are scenes."""
        places = (divmod(sample, self.size) for sample in range(start, start + count))
        indices = [_order(self._seed, epoch, self.size)[place] for epoch, place in places]
        if self._kept:
            return [self._kept[index] for index in indices], 0
        with ThreadPoolExecutor(8) as pool:
            frames = list(pool.map(lambda i: self._readers[i](), [i for i in indices if i < len(self._readers)]))
        return [GraspFrame.of(frame, self._templates) for frame in frames], count - len(frames)
