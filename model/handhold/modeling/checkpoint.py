"""A run's folder: safetensors files, each replaced in one step so that a kill leaves the last whole one."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from handhold.errors import ModelError
from handhold.modeling.weights import read_weights

FORMAT = 2
CHECKPOINT_FILE = "checkpoint.safetensors"  # everything that resuming needs


@dataclass
class Progress:
    steps: int = 0
    seconds: float = 0.0
    samples: int = 0  # crops that each encoder has seen, in this run and those that it started from


def halved(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Weight matrices and kernels in half precision; norms, biases and geometry as they are."""
    return {
        name: value.half() if name.endswith("weight") and value.ndim > 1 else value for name, value in state.items()
    }


def save(path: Path, tensors: dict[str, Tensor], progress: Progress) -> None:
    partial = path.with_suffix(".partial")
    metadata = {"handhold": json.dumps({"format": FORMAT, **asdict(progress)})}  # several keys are written in any order
    save_file({name: value.detach().cpu().contiguous() for name, value in tensors.items()}, partial, metadata)
    partial.replace(path)


def load(path: Path) -> tuple[dict[str, Tensor], Progress]:
    if not path.is_file():
        raise ModelError(f"{path} does not exist. Give the folder of a training run or of a model bundle.")
    with safe_open(path, "pt") as file:
        metadata = file.metadata() or {}
    fields = json.loads(metadata["progress"] if metadata.get("format") == "1" else metadata.get("handhold", "{}"))
    if fields.pop("format", FORMAT) != FORMAT or not fields:
        raise ModelError(f"{path} was not written by this or an earlier version of `handhold train`.")
    return read_weights(path, ""), Progress(**fields)
