"""Predictions as plain arrays in an npz file, with NaN where a part is absent."""

import io
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from handhold.results import Prediction

# The shape of each number field. A key in the file is the part's name and the field's, as in `hand_joints`.
SHAPES: dict[str, dict[str, tuple[int, ...]]] = {
    "camera": {"intrinsics": (4,)},
    "hand": {
        "confidence": (),
        "joints": (21, 3),
        "joints_2d": (21, 2),
        "joint_confidence": (21,),
        "wrist_rotation": (3, 3),
        "vertices": (778, 3),
    },
    "object": {"confidence": (), "rotation": (3, 3), "translation": (3,), "vertices": (1000, 3)},
    "contact": {"min_distance": (), "max_penetration": (), "mean_penetration": (), "area": ()},
}


def to_npz(predictions: Prediction | Sequence[Prediction]) -> bytes:
    """One prediction's arrays, or a sequence's, stacked along a first axis. No key needs pickle."""
    frames = [predictions] if isinstance(predictions, Prediction) else predictions
    rows = [_arrays(frame) for frame in frames]
    arrays: dict[str, Any] = rows[0]
    if not isinstance(predictions, Prediction):
        arrays = {key: np.stack([row[key] for row in rows]) for key in rows[0]}
    arrays |= {f"faces_{frame.hand.side}": frame.hand.faces for frame in frames if frame.hand}
    arrays |= {f"faces_{frame.object.name}": frame.object.faces for frame in frames if frame.object}
    file = io.BytesIO()
    np.savez(file, **arrays)
    return file.getvalue()


def _arrays(prediction: Prediction) -> dict[str, NDArray[Any]]:
    arrays: dict[str, NDArray[Any]] = {
        f"{part}_{field}": np.full(shape, getattr(getattr(prediction, part), field, np.nan), np.float32)
        for part, fields in SHAPES.items()
        for field, shape in fields.items()
    }
    return arrays | {
        "hand_side": np.array(prediction.hand.side if prediction.hand else ""),
        "object_name": np.array(prediction.object.name if prediction.object else ""),
        "contact_touching": prediction.touching > 0 if prediction.hand else np.zeros(778, bool),
    }
