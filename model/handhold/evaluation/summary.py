"""The result of an evaluation, as results.json holds it."""

from dataclasses import dataclass

import numpy as np

from handhold.evaluation.protocol import Given
from handhold.evaluation.scoring import Scores
from handhold.results import ModelInfo


@dataclass(frozen=True)
class Summary:
    frames: int
    means: Scores
    counts: dict[str, int]  # of the frames behind each mean: those with both the label and an answer


@dataclass(frozen=True)
class Report:
    model: ModelInfo
    dataset: str
    split: str
    given: Given
    all: Summary
    objects: dict[str, Summary]


def summarise(scores: list[Scores]) -> Summary:
    names = dict.fromkeys(name for score in scores for name in score)
    columns = {name: [score[name] for score in scores if name in score] for name in names}
    means = {name: round(float(np.mean(values)), 4) for name, values in columns.items()}
    return Summary(len(scores), means, {name: len(values) for name, values in columns.items()})
