"""What the loop needs of a configuration."""

from pathlib import Path
from typing import Protocol

from torch import Tensor

from handhold.training.epochs.grasp_frames import GraspFrame


class Learner(Protocol):
    def learn(self, frames: list[GraspFrame], scenes: int, rate: float) -> dict[str, Tensor]:
        """Take one step on `frames` and that many fresh scenes, and return the losses and figures."""

    def weights(self) -> dict[str, Tensor]:
        """What a bundle would hold."""

    def state(self) -> dict[str, Tensor]:
        """Everything that resuming needs."""

    def restore(self, state: dict[str, Tensor]) -> None: ...

    def preview(self, path: Path) -> None:
        """Save a picture of what the network makes of the last batch."""
