"""The result of an evaluation: as results.json holds it, and as tables with the published figures beside ours."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from handhold.evaluation.protocol import TOLD, Given
from handhold.evaluation.scoring import CAPS, Scores, column
from handhold.markdown import markdown
from handhold.results import ModelInfo

_HAND = ("joint_error", "joint_auc", "mesh_error", "mesh_auc", "f5", "f15")
_OBJECT = ("add", "add_10", "add_s", "add_s_wrist", "corners", "camera_corners", "mssd", "mssd_published")
_FOUND = ("hand_found", "false_hand", "side_right", "object_named", "pose_right", "contact_found", "false_contact")
_EVERYDAY = ("hands_found", "false_hands", "joints_near", "held_found", "false_held", "false_names")
_HEADLINE = (*_EVERYDAY, *_FOUND, *CAPS)
_TABLES = {
    "Found, and errors with a miss counted as the cap": _HEADLINE,
    "Hand, not aligned": _HAND,
    "Hand, from the wrist": tuple(f"{name}_wrist" for name in _HAND),
    "Hand, after Procrustes alignment": tuple(f"{name}_pa" for name in _HAND),
    "Object (add is the mean vertex error)": tuple(f"object_{name}" for name in _OBJECT),
    "Contact": ("pd", "cp", "pd_exact"),
}
_SMALL = (*_EVERYDAY, *_FOUND, "pd", "object_add_10", "cp", "f5", "f15", "joint_auc", "mesh_auc")

PAPER = "Wang et al. 2023"
_HO3D_HAND = dict(zip(_HAND, (22.2, 0.581, 22.0, 0.584, 0.279, 0.776), strict=True))
_DEXYCB = {"joint_error": 12.7, "object_camera_corners": 32.6, "object_add_s": 15.9}
_MSSD_OBJECTS = ("006_mustard_bottle", "021_bleach_cleanser", "010_potted_meat_can")
_MSSD = {PAPER: (43.0, 52.3, 61.4), "ArtiBoost": (31.4, 57.2, 63.6), "Keypoint Transformer": (44.1, 60.3, 90.8)}


@dataclass(frozen=True)
class Summary:
    frames: int
    means: dict[str, float]
    counts: dict[str, int]  # of the outcomes behind each mean: frames with both the label and an answer, or hands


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
    columns = {name: column(scores, name) for name in names}
    means = {name: round(float(np.mean(values)), 4) for name, values in columns.items()}
    return Summary(len(scores), means, {name: len(values) for name, values in columns.items()})


def _cell(means: Mapping[str, float], name: str) -> str:
    return f"{means[name]:.{3 if name.startswith(_SMALL) else 1}f}" if name in means else "–"


def _table(title: str, columns: Sequence[str], rows: Mapping[str, Mapping[str, float]]) -> str:
    """Columns without a value are left out, and so is a table without any."""
    shown = [name for name in columns if any(name in row for row in rows.values())]
    cells = [[label, *(_cell(row, name) for name in shown)] for label, row in rows.items()]
    return markdown([title, *shown], cells) if shown else ""


def _published(report: Report) -> list[str]:
    if not any(name in report.all.means for name in CAPS):
        return []
    tables, ours = [], f"{report.model.name}, here"
    if report.dataset != "dexycb":
        means = {name: summary.means for name, summary in report.objects.items()}
        mssd = {name: row["object_mssd_published"] for name, row in means.items() if "object_mssd_published" in row}
        rows = {method: dict(zip(_MSSD_OBJECTS, values, strict=True)) for method, values in _MSSD.items()}
        tables.append(
            _table("Published on HO3D v2: hand, not aligned", _HAND, {PAPER: _HO3D_HAND, ours: report.all.means})
        )
        tables.append(_table("Published on HO3D v2: MSSD", _MSSD_OBJECTS, rows | {ours: mssd}))
    if not report.dataset.startswith("ho3d"):
        tables.append(_table("Published on DexYCB s0", list(_DEXYCB), {PAPER: _DEXYCB, ours: report.all.means}))
    if (report.given, report.split) != ("all", "test") or report.dataset not in ("ho3d_v2", "dexycb"):
        tables.append(
            "The published rows are of whole test splits, with the crop and the wrist given. This run is not."
        )
    return tables


def format_report(report: Report) -> str:
    summaries = report.objects | {"all": report.all}
    rows = {f"{name} ({summary.frames})": summary.means for name, summary in summaries.items()}
    head = (
        f"{report.model.name} {report.model.version} on {report.all.frames} frames, told {TOLD[report.given]}. In mm."
    )
    tables = [_table(title, columns, rows) for title, columns in _TABLES.items()]
    return "\n\n".join(filter(None, [head, *tables, *_published(report)]))


def side_by_side(columns: Mapping[str, Summary]) -> str:
    """The headline figures, with a column for each data set or run."""
    summaries = list(columns.values())
    shown = [name for name in _HEADLINE if any(name in summary.means for summary in summaries)]
    rows = [[f"`{name}`", *(_cell(summary.means, name) for summary in summaries)] for name in shown]
    return markdown(["", *columns], [["Pictures", *(summary.frames for summary in summaries)], *rows])
