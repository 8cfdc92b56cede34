"""Whether answers hold when the picture or the options change a little, and whether their confidence tells."""

from collections.abc import Iterable, Sequence

import numpy as np
from scipy.stats import mannwhitneyu

from handhold.datasets.frames import Frame
from handhold.evaluation import metrics
from handhold.evaluation.framings import shifted, third_outside
from handhold.evaluation.protocol import predict_frames
from handhold.evaluation.report import side_by_side, summarise
from handhold.evaluation.scoring import Scorer, Scores, column, details
from handhold.markdown import markdown
from handhold.predictor import Predictor
from handhold.results import Prediction

ONE_PIXEL = ((1, 0), (0, 1), (-1, 0), (0, -1))  # frames take these shifts in turn
CONFIDENCE_BANDS = (0.5, 0.7, 0.85)  # the edges between them


def robustness_report(predictor: Predictor, scorer: Scorer, frames: Iterable[Frame], **options: object) -> str:
    """Markdown tables for those of `frames` whose joints are labelled. Each is predicted five times.

    `options` are those of `Predictor.predict`.
    """
    frames = [frame for frame in frames if frame.joints is not None]
    if not frames:
        return "No frame has labelled joints."

    def predict(frame: Frame, **told: object) -> Prediction:
        return predict_frames(predictor, [frame], "nothing", **options, **told)[0]

    answers = [predict(frame) for frame in frames]
    moved = [predict(shifted(frame, *ONE_PIXEL[number % 4])) for number, frame in enumerate(frames)]
    runs = {"As given": answers, "True `hand`": [predict(frame, hand=frame.side) for frame in frames]}
    if len(depths := [float(frame.wrist[2]) for frame in frames if frame.wrist is not None]) == len(frames):
        runs["True `wrist_depth`"] = [predict(f, wrist_depth=depth) for f, depth in zip(frames, depths, strict=True)]
    runs["A third of the hand outside"] = [predict(third_outside(frame)) for frame in frames]
    scores = {name: list(map(scorer.headline, frames, run)) for name, run in runs.items()}
    whole, *_, cut = (column(run, "joints_from_wrist").mean() for run in scores.values())
    return "\n\n".join(
        [
            side_by_side({name: summarise(run) for name, run in scores.items()}),
            f"With a third of the hand outside, `joints_from_wrist` changes by {cut / whole - 1:+.0%}.",
            steadiness_table(answers, moved),
            confidence_table(list(map(details, frames, answers)), predictor.config.hand.right_joint_error),
        ]
    )


def steadiness_table(answers: Sequence[Prediction], moved: Sequence[Prediction]) -> str:
    """Each picture counts with the mean over its joints. The mean of those shows rare flips; the median does not."""
    pairs = [(one.hand, other.hand) for one, other in zip(answers, moved, strict=True) if one.hand and other.hand]
    if not pairs:
        return "No hand was found both before and after a shift of one pixel."
    steps = 1000 * np.array([after.joints - before.joints for before, after in pairs])
    moves = {
        "In the camera's frame": metrics.distances(steps, np.zeros(3)).mean(1),
        "From the wrist": metrics.distances(steps, steps[:, :1]).mean(1),
    }
    rows = [[name, len(pairs), f"{move.mean():.2f}", f"{np.median(move):.2f}"] for name, move in moves.items()]
    return markdown(["A shift of one pixel moves joints, mm", "n", "Mean", "Median"], rows)


def confidence_table(scores: Sequence[Scores], right_error: float) -> str:
    """`scores` are `details`. A joint is right within `right_error` metres, from the wrist.

    AUC is the chance that a right joint is the more confident of a right one and a wrong one: 0.5 is a guess.
    """
    stated, right = column(scores, "joint_confidence"), column(scores, "joint_errors") < 1000 * right_error
    edges = (0, *CONFIDENCE_BANDS, 1)
    bands = {f"{edges[n]} to {edges[n + 1]}": np.digitize(stated, CONFIDENCE_BANDS) == n for n in range(len(edges) - 1)}
    rows = [
        [name, int(kept.sum()), f"{stated[kept].mean():.2f}", f"{right[kept].mean():.2f}", ""]
        for name, kept in (bands | {"All": np.ones_like(right)}).items()
        if kept.any()
    ]
    if right.any() and not right.all():
        rows[-1][-1] = f"{mannwhitneyu(stated[right], stated[~right]).statistic / (right.sum() * (~right).sum()):.3f}"
    return markdown(["`joint_confidence`", "Joints", "Stated", f"Within {1000 * right_error:.0f} mm", "AUC"], rows)
