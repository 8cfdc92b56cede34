"""How far one run's predictions lie from another's."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from handhold.markdown import markdown
from handhold.results import Prediction


class Distances(NamedTuple):
    """Each prediction's mean distance in mm, for those that name the same side and object; and how many do not."""

    joints: list[float]
    objects: list[float]
    renamed: int


def distances(exact: Sequence[Prediction], found: Sequence[Prediction]) -> Distances:
    def names(result: Prediction) -> tuple[object, object]:
        return result.hand and result.hand.side, result.object and result.object.name

    pairs = [(a, b) for a, b in zip(exact, found, strict=True) if names(a) == names(b)]
    joints = [a.hand.joints - b.hand.joints for a, b in pairs if a.hand and b.hand]
    objects = [a.object.vertices - b.object.vertices for a, b in pairs if a.object and b.object]
    joint_mm, object_mm = ([1000 * float(np.linalg.norm(m, axis=1).mean()) for m in kind] for kind in (joints, objects))
    return Distances(joint_mm, object_mm, len(exact) - len(pairs))


def deviation_table(exact: Sequence[Prediction], runs: Mapping[str, Sequence[Prediction]]) -> str:
    rows = []
    for name, found in runs.items():
        *kinds, renamed = distances(exact, found)
        cells = ["{:.2f}, {:.2f}".format(*np.percentile(mm, [50, 95])) if mm else "–" for mm in kinds]
        rows.append([name, len(exact), *cells, renamed])
    header = ["Against float32", "n", "Joints, mm: median, p95", "Object, mm: median, p95", "Other side or object"]
    return markdown(header, rows)
