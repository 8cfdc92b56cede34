"""What a run by epochs is asked to do."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from handhold.modeling.paper.config import FULL_WIDTH

SCENES_ALONE = 50_000  # in an epoch, when there is no data set


@dataclass(frozen=True)
class EpochPlan:
    config: Literal["paper", "compact"]
    output: Path
    data: tuple[Path, ...] = ()
    mano: Path | None = None
    material: Path = Path("material")
    scenes: int | None = None  # fresh ones in each epoch; by default only when there is no `data`
    epochs: int = 25
    steps: int | None = None  # stops the run early, and leaves its schedule alone
    batch_size: int = 24  # of each process
    rate: float = 1.0  # times the configuration's own learning rate
    overfit: int = 0  # train on only this many frames, without augmentation
    width: int = FULL_WIDTH
    start_from: Path | None = None  # a bundle or a run
    variety: int = 2048
    seed: int = 0
    device: str = "cpu"
    save_seconds: float = 60.0

    @property
    def scenes_per_epoch(self) -> int:
        return (0 if self.data else SCENES_ALONE) if self.scenes is None else self.scenes

    def rate_at(self, share_done: float) -> float:
        """The paper's schedule: divided by 10 after 10 and after 20 of 25 epochs."""
        return self.rate / (1 if share_done < 10 / 25 else 10 if share_done < 20 / 25 else 100)
