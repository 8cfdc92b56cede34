"""How steady the answers for a video are, frame by frame and tracked. It needs no labels."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from handhold.evaluation import metrics
from handhold.markdown import markdown
from handhold.predictor import Predictor
from handhold.results import Prediction
from handhold.video import Video, iter_track

_HEADER = ["", "Frames", "With a hand", "Sides", "Names", "Jitter, mm"]


def steadiness(predictions: Iterable[Prediction]) -> list[object]:
    """One row of the table, for the main hand. Jitter counts only runs of three frames that all have that hand."""
    joints, sides, names = [], [], set()
    for prediction in predictions:
        joints.append(prediction.hand.joints if prediction.hand else np.full((21, 3), np.nan))
        if prediction.hand:
            sides.append(prediction.hand.side)
        if prediction.object and prediction.object.name:
            names.add(prediction.object.name)
    jitter = metrics.jitter(np.reshape(joints, (-1, 21, 3)))
    mean = f"{1000 * np.nanmean(jitter):.1f}" if np.isfinite(jitter).any() else "–"
    return [len(joints), len(sides), len(set(sides)), len(names), mean]


def evaluate_video(predictor: Predictor, video: Video, **options: Any) -> str:
    """A Markdown table. `options` are those of `Predictor.predict`."""
    runs = {
        "Each frame alone": (predictor.predict(frame, **options) for frame in video),
        "Tracked": iter_track(predictor, video, **options),
    }
    return markdown(_HEADER, [[name, *steadiness(predictions)] for name, predictions in runs.items()])
