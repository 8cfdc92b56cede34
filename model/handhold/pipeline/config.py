"""The pipeline's configuration."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path

from scipy.special import expit

from handhold.bundle.manifest import CONFIG_FILE, Bundle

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


@dataclass(frozen=True)
class DetectionConfig:
    tile_side: float = 0.4
    same_hand_overlap: float = 0.3


@dataclass(frozen=True)
class CollisionConfig:
    clearance: float = 0.008


@dataclass(frozen=True)
class PipelineConfig:
    calibration: Calibration

    def save(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self), indent=2) + "\n")


def load_config(bundle: Bundle) -> PipelineConfig:
    holder = bundle.detection
    if CONFIG_FILE in holder.manifest.files:
        fitted = json.loads((holder.folder / CONFIG_FILE).read_bytes())["calibration"]
    else:
        fitted = json.loads((holder.folder / "calibration.json").read_bytes())
    return PipelineConfig(Calibration(**{part: Logistic(**fields) for part, fields in fitted.items()}))
