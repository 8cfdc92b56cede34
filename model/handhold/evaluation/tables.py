"""A report as text: a row for each object, and the published figures beside ours."""

from collections.abc import Mapping, Sequence

from handhold.evaluation.protocol import TOLD
from handhold.evaluation.scoring import CAPS, Scores
from handhold.evaluation.summary import Report

_HAND = ("joint_error", "joint_auc", "mesh_error", "mesh_auc", "f5", "f15")
_OBJECT = ("add", "add_10", "add_s", "add_s_wrist", "corners", "camera_corners", "mssd", "mssd_published")
_TABLES = {
    "Found, and errors with a miss counted as the cap": ("hand_found", "false_hand", "object_named", *CAPS),
    "Hand, not aligned": _HAND,
    "Hand, from the wrist": tuple(f"{name}_wrist" for name in _HAND),
    "Hand, after Procrustes alignment": tuple(f"{name}_pa" for name in _HAND),
    "Object (add is the mean vertex error)": tuple(f"object_{name}" for name in _OBJECT),
    "Contact": ("pd", "cp", "pd_exact"),
}
_SHARES = ("hand_found", "false_hand", "object_named", "object_add_10", "cp", "f5", "f15", "joint_auc", "mesh_auc")

PAPER = "Wang et al. 2023"
_HO3D_HAND = dict(zip(_HAND, (22.2, 0.581, 22.0, 0.584, 0.279, 0.776), strict=True))
_DEXYCB = {"joint_error": 12.7, "object_camera_corners": 32.6, "object_add_s": 15.9}
_MSSD_OBJECTS = ("006_mustard_bottle", "021_bleach_cleanser", "010_potted_meat_can")
_MSSD = {PAPER: (43.0, 52.3, 61.4), "ArtiBoost": (31.4, 57.2, 63.6), "Keypoint Transformer": (44.1, 60.3, 90.8)}


def _table(title: str, columns: Sequence[str], rows: Mapping[str, Scores]) -> str:
    """Columns without a value are left out, and so is a table without any."""
    shown = [name for name in columns if any(name in row for row in rows.values())]
    lines = [["", *(name.removeprefix("object_") if name != "object_named" else name for name in shown)]]
    for label, row in rows.items():
        digits = (3 if name.startswith(_SHARES) or name.startswith("pd") else 1 for name in shown)
        lines.append([label, *(f"{row[n]:.{d}f}" if n in row else "-" for n, d in zip(shown, digits, strict=True))])
    first, *widths = (max(map(len, column)) for column in zip(*lines, strict=True))
    text = ("  ".join([line[0].ljust(first), *map(str.rjust, line[1:], widths)]) for line in lines)
    return "\n".join([title, *text]) if shown else ""


def _published(report: Report) -> list[str]:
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
