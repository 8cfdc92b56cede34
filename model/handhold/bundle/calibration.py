"""What turns the networks' evidence into chances and decisions. It belongs to the weights that it was fitted for."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path

from scipy.special import expit

Evidence = Mapping[str, float]


@dataclass(frozen=True)
class Logistic:
    """A logistic regression. Evidence that it has no weight for counts nothing."""

    weights: dict[str, float]
    bias: float
    threshold: float  # the least chance that is reported

    def chance(self, evidence: Evidence) -> float:
        return float(expit(self.bias + sum(self.weights.get(name, 0) * value for name, value in evidence.items())))


@dataclass(frozen=True)
class Calibration:
    hand: Logistic  # that a hand is there
    name: Logistic  # that an object's name is right

    @staticmethod
    def load(path: Path) -> "Calibration":
        return Calibration(**{part: Logistic(**fields) for part, fields in json.loads(path.read_bytes()).items()})

    def save(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self), indent=2) + "\n")
