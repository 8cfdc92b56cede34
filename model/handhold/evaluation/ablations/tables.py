"""A trial's results as a Markdown table."""

from collections.abc import Mapping

import numpy as np

from handhold.evaluation.ablations.trial import column
from handhold.evaluation.scoring import Scores
from handhold.markdown import markdown

_COLUMNS = {
    "Joints": "joints",
    "Object": "object",
    "Pose": "pose",
    "Named": "named",
    "Penetration": "penetration",
    "Contact": "contact",
}


def table(title: str, rows: Mapping[str, list[Scores]]) -> str:
    def cell(scores: list[Scores], key: str) -> str:
        if not len(values := column(scores, key)):
            return "–"
        return (
            f"{values.mean():.2f}"
            if key in ("named", "contact")
            else f"{(np.median if key == 'penetration' else np.mean)(values):.1f}"
        )

    cells = [[name, len(scores), *(cell(scores, key) for key in _COLUMNS.values())] for name, scores in rows.items()]
    return markdown([title, "n", *_COLUMNS], cells)
