"""Where each result goes, settled before any work so that nothing is overwritten by surprise."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING

from handhold.errors import HandholdError

if TYPE_CHECKING:  # It loads the decoders, which `--help` does not need.
    from handhold_app.offline.inputs import Input

IMAGE_SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".webp", ".avif", ".heic", ".heif", ".hif", ".tif", ".tiff"}
IMAGE_SUFFIXES |= {".bmp", ".gif", ".ppm", ".pgm"}
VIDEO_SUFFIXES = {".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".mts", ".m2ts", ".3gp"}
OVERLAY_MARK = "handhold overlay"  # in an overlay's metadata, so that it is never taken for an input
# Files in a partial folder: the first is always there, the second while whole results are being moved out of it.
UNFINISHED_NOTE, MOVING_NOTE = "UNFINISHED.txt", "MOVING.txt"


class Format(StrEnum):
    jsonl = "jsonl"
    npz = "npz"
    glb = "glb"
    overlay = "overlay"


DEFAULT_FORMATS = (Format.jsonl, Format.glb, Format.overlay)
FORMATS_BY_SUFFIX = {
    ".jsonl": Format.jsonl,
    ".json": Format.jsonl,
    ".npz": Format.npz,
    ".glb": Format.glb,
    ".png": Format.overlay,
    ".mp4": Format.overlay,
}


@dataclass(frozen=True)
class Plan:
    files: dict["Input", dict[Format, Path]]  # each input's own results, in order
    lines: Path | None = None  # the JSON Lines of all inputs
    partial: Path | None = None  # the folder that holds the results until all are whole; None for standard output

    @property
    def targets(self) -> list[Path]:
        own = [path for files in self.files.values() for path in files.values()]
        return [self.lines, *own] if self.lines else own


def fingerprint(*values: object) -> str:
    """A short name that follows the values' text."""
    return hashlib.sha256(ascii(values).encode()).hexdigest()[:12]


def plan_outputs(inputs: Sequence["Input"], output: Path | None, formats: Sequence[Format], overwrite: bool) -> Plan:
    """`output` is a folder, a file whose suffix names its format, or None for JSON Lines on standard output."""
    if output is None:
        if set(formats) - {Format.jsonl}:
            raise HandholdError("Only JSON Lines can go to standard output. Add -o FOLDER.")
        return Plan({source: {} for source in inputs})
    if output.suffix.lower() in {*FORMATS_BY_SUFFIX, *IMAGE_SUFFIXES, *VIDEO_SUFFIXES} and not output.is_dir():
        plan = _one_file(inputs, output, formats)
    else:
        plan = _folder(inputs, output, formats or DEFAULT_FORMATS)
    assert plan.partial
    _check_targets(plan.targets, inputs, overwrite or (plan.partial / MOVING_NOTE).exists())
    return plan


def _suffix(source: "Input", kind: Format) -> str:
    if kind is Format.overlay:
        return ".mp4" if source.is_video else ".png"
    return f".{kind}"


def _partial(path: Path) -> Path:
    return path.with_name(f"{path.name}.partial")


def _folder(inputs: Sequence["Input"], folder: Path, formats: Sequence[Format]) -> Plan:
    own: list[Format] = [kind for kind in formats if kind is not Format.jsonl]
    files = {source: {kind: folder / f"{source.name}{_suffix(source, kind)}" for kind in own} for source in inputs}
    if Format.jsonl in formats:
        return Plan(files, folder / "predictions.jsonl", _partial(folder / "predictions.jsonl"))
    # Without a file in common, several runs can share the folder.
    return Plan(files, None, _partial(folder / fingerprint(inputs[0].path, own)))


def _one_file(inputs: Sequence["Input"], path: Path, formats: Sequence[Format]) -> Plan:
    kind = FORMATS_BY_SUFFIX.get(path.suffix.lower(), Format.overlay)
    if set(formats) - {kind}:
        raise HandholdError(f"{path} can hold only the {kind} format. Leave out --format, or give -o a folder.")
    if kind is Format.jsonl:
        return Plan({source: {} for source in inputs}, path, _partial(path))
    if len(inputs) > 1:
        raise HandholdError(f"{path} can hold one result, but there are {len(inputs)} inputs. Give -o a folder.")
    if path.suffix.lower() != _suffix(inputs[0], kind):
        raise HandholdError(
            f"The overlay of {inputs[0].path} is a {_suffix(inputs[0], kind)} file. Give -o that suffix."
        )
    return Plan({inputs[0]: {kind: path}}, None, _partial(path))


def _check_targets(targets: Sequence[Path], inputs: Sequence["Input"], overwrite: bool) -> None:
    sources = {source.path.resolve() for source in inputs}
    missing = next((source.path for source in inputs if not source.path.exists()), None)
    taken = set()
    for target in targets:
        place = target.resolve()
        if place in sources:
            raise HandholdError(f"{target} is one of the inputs. Give -o another place.")
        if place in taken:
            raise HandholdError(f"Two inputs would both be written to {target}. Pass the folder that holds them both.")
        if target.exists() and not overwrite:
            raise HandholdError(f"{target} exists. Give -o another place, or add --overwrite.")
        if target.exists() and missing:
            raise HandholdError(f"{missing} does not exist, so {target} is left as it is.")
        taken.add(place)
