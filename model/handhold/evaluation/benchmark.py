"""Evaluate a model on a data set, and write what shows the result."""

import json
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path

import numpy as np
from PIL import Image
from tqdm import tqdm

from handhold.datasets.frames import Dataset, Frame
from handhold.datasets.ho3d import write_submission
from handhold.evaluation.protocol import Given, mirrored, predict_frames
from handhold.evaluation.report import Report, summarise
from handhold.evaluation.scoring import CAPS, Scorer, Scores, side_right
from handhold.evaluation.sheet import draw_sheet
from handhold.predictor import Predictor
from handhold.results import Prediction

BATCH, SHEET_CASES = 8, 6
Predict = Callable[[Sequence[Frame]], list[Prediction]]


def _write_sheet(predict: Predict, dataset: Dataset, scores: list[Scores], path: Path) -> None:
    """Frames are ranked by the mean of their capped errors, each as a share of its cap."""
    shares = ([np.mean(score[name]) / cap for name, cap in CAPS.items() if name in score] for score in scores)
    ranked = [index for _, index in sorted((np.mean(errors), i) for i, errors in enumerate(shares) if errors)]
    if not ranked:
        return
    rows = {}
    for title, chosen in [("best", ranked[:SHEET_CASES]), ("worst", ranked[::-1][:SHEET_CASES])]:
        frames = [dataset[index] for index in chosen]
        rows[title] = list(zip(frames, predict(frames), (scores[i] for i in chosen), strict=True))
    Image.fromarray(draw_sheet(rows)).save(path, quality=90)


def evaluate(
    predictor: Predictor, dataset: Dataset, given: Given, scorer: Scorer, output: Path, **options: object
) -> Report:
    """Writes results.json, frames.jsonl, sheet.jpg and, for HO3D's test split, the challenge's pred.zip.

    `options` are those of `Predictor.predict`, for every frame.
    """

    def predict(frames: Sequence[Frame]) -> list[Prediction]:
        return predict_frames(predictor, frames, given, **options)

    output.mkdir(parents=True, exist_ok=True)
    scores: list[Scores] = []
    by_object = defaultdict(list)
    submits = dataset.kind.startswith("ho3d") and dataset.split == "test"
    hands = np.zeros((len(dataset) * submits, 21 + 778, 3))  # zero where no hand is found
    with ThreadPoolExecutor(4) as pool, (output / "frames.jsonl").open("w") as log:
        for start in tqdm(range(0, len(dataset), BATCH), unit_scale=BATCH, unit=" frames", delay=2):
            frames = list(pool.map(dataset.__getitem__, range(start, min(start + BATCH, len(dataset)))))
            for frame, prediction in zip(frames, predict(frames), strict=True):
                if submits and prediction.hand:
                    hands[len(scores)] = np.vstack([prediction.hand.joints, prediction.hand.vertices])
                scores.append(scorer(frame, prediction))
                if dataset.kind == "photos" and frame.side:  # or a model that always says "right" would score well
                    mirror = mirrored(frame)
                    scores[-1]["side_right"] = [side_right(frame, prediction), side_right(mirror, *predict([mirror]))]
                by_object[frame.object or "none"].append(scores[-1])
                log.write(json.dumps({"frame": frame.name, "object": frame.object} | scores[-1]) + "\n")
    objects = {name: summarise(by_object[name]) for name in sorted(by_object)}
    report = Report(predictor.info, dataset.kind, dataset.split, given, summarise(scores), objects)
    (output / "results.json").write_text(json.dumps(asdict(report), indent=2) + "\n")
    if submits:
        write_submission(output / "pred.zip", hands[:, :21], hands[:, 21:])
    _write_sheet(predict, dataset, scores, output / "sheet.jpg")
    return report
