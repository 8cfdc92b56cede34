"""Where each result goes, and how it gets there.

The plan is made before any work, so that nothing is overwritten by surprise. Results wait in a partial folder until all
are whole, and an interrupted run goes on from there.
"""

import hashlib
import json
import shutil
from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass
from enum import StrEnum
from pathlib import Path
from tempfile import TemporaryDirectory

from handhold.errors import HandholdError

IMAGE_SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".webp", ".avif", ".heic", ".heif", ".hif", ".tif", ".tiff"}
IMAGE_SUFFIXES |= {".bmp", ".gif", ".ppm", ".pgm"}
VIDEO_SUFFIXES = {".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".mts", ".m2ts", ".3gp"}
OVERLAY_MARK = "handhold overlay"  # in an overlay's metadata, so that it is never taken for an input
# Files in a partial folder: the first is always there, the second while whole results are being moved out of it.
UNFINISHED_NOTE, MOVING_NOTE = "UNFINISHED.txt", "MOVING.txt"
NAME_LENGTH = 40  # characters of an input's name that its folder's name shows
_OUTCOME = "outcome.json"


class Format(StrEnum):
    jsonl = "jsonl"
    npz = "npz"
    glb = "glb"
    overlay = "overlay"
    rrd = "rrd"


DEFAULT_FORMATS = (Format.jsonl, Format.glb, Format.overlay)
FORMATS_BY_SUFFIX = {
    ".jsonl": Format.jsonl,
    ".json": Format.jsonl,
    ".npz": Format.npz,
    ".glb": Format.glb,
    ".rrd": Format.rrd,
    ".png": Format.overlay,
    ".mp4": Format.overlay,
}


@dataclass(frozen=True)
class Input:
    path: Path
    name: Path  # relative; its results are named after it
    is_video: bool = False
    pixels: int = 0  # of the image or of one frame; 0 if it cannot be read
    depth: Path | None = None  # an image's depth image


@dataclass(frozen=True)
class Plan:
    files: dict[Input, dict[Format, Path]]  # each input's own results, in order
    lines: Path | None = None  # the JSON Lines of all inputs
    partial: Path | None = None  # the folder that holds the results until all are whole; None for standard output

    @property
    def targets(self) -> list[Path]:
        own = [path for files in self.files.values() for path in files.values()]
        return [self.lines, *own] if self.lines else own


def _fingerprint(*values: object) -> str:
    """A short name that follows the values' text."""
    return hashlib.sha256(ascii(values).encode()).hexdigest()[:12]


def plan_outputs(inputs: Sequence[Input], output: Path | None, formats: Sequence[Format], overwrite: bool) -> Plan:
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


def _suffix(source: Input, kind: Format) -> str:
    if kind is Format.overlay:
        return ".mp4" if source.is_video else ".png"
    return f".{kind}"


def _partial(path: Path) -> Path:
    return path.with_name(f"{path.name}.partial")


def _folder(inputs: Sequence[Input], folder: Path, formats: Sequence[Format]) -> Plan:
    own: list[Format] = [kind for kind in formats if kind is not Format.jsonl]
    files = {source: {kind: folder / f"{source.name}{_suffix(source, kind)}" for kind in own} for source in inputs}
    if Format.jsonl in formats:
        return Plan(files, folder / "predictions.jsonl", _partial(folder / "predictions.jsonl"))
    # Without a file in common, several runs can share the folder.
    return Plan(files, None, _partial(folder / _fingerprint(inputs[0].path, own)))


def _one_file(inputs: Sequence[Input], path: Path, formats: Sequence[Format]) -> Plan:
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


def _check_targets(targets: Sequence[Path], inputs: Sequence[Input], overwrite: bool) -> None:
    sources = {path.resolve() for source in inputs for path in (source.path, source.depth) if path}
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


@dataclass(frozen=True)
class Outcome:
    predicted: bool
    problem: str | None = None  # why it was not, or what part of it was lost


class Partial:
    """Each input has a folder inside, named after all that its results depend on: the file, and the run's `settings`.

    An input is finished once its folder holds its outcome.
    """

    def __init__(self, folder: Path, plan: Plan, settings: object) -> None:
        self._folder, self._plan = folder, plan
        self._places: dict[Input, Path] = {}
        for source, files in plan.files.items():
            key = _fingerprint(source.path, _state(source.path), source.depth and _state(source.depth), files, settings)
            self._places[source] = folder / f"{source.path.name[:NAME_LENGTH]}.{key}"
        folder.mkdir(parents=True, exist_ok=True)
        (folder / UNFINISHED_NOTE).write_text("`handhold predict` has not finished. Run the same command to go on.\n")

    def place(self, source: Input) -> Path:
        """The input's own folder."""
        self._places[source].mkdir(exist_ok=True)
        return self._places[source]

    def draft(self, source: Input, kind: Format) -> Path:
        """Where one of the input's results is written."""
        target = self._plan.files[source].get(kind)
        return self.place(source) / f"result{target.suffix if target else '.jsonl'}"

    def outcome(self, source: Input) -> Outcome | None:
        """None unless it is finished."""
        path = self._places[source] / _OUTCOME
        return Outcome(**json.loads(path.read_text())) if path.exists() else None

    def finish(self, source: Input, outcome: Outcome) -> None:
        draft = self.place(source) / f"{_OUTCOME}.draft"
        draft.write_text(json.dumps(asdict(outcome)))
        draft.replace(draft.with_name(_OUTCOME))

    def publish(self, predicted: Collection[Input]) -> None:
        """Move the results to their places, and remove the folder. If this is interrupted, it can be done again."""
        if not predicted and (old := next(filter(Path.exists, self._plan.targets), None)):
            self._remove()
            raise HandholdError(f"Nothing could be predicted, so {old} is left as it is.")
        moves = [
            (self.draft(source, kind), target)
            for source, files in self._plan.files.items()
            if source in predicted
            for kind, target in files.items()
        ]
        if self._plan.lines:
            moves.append((self._join_lines(), self._plan.lines))
        (self._folder / MOVING_NOTE).write_text("Some of the results have been moved to their places.\n")
        for draft, target in moves:
            if draft.exists():
                target.parent.mkdir(parents=True, exist_ok=True)
                draft.replace(target)
        self._remove()

    def _remove(self) -> None:
        """In one step, so that no later run finds half of it."""
        with TemporaryDirectory(prefix=".", dir=self._folder.parent) as trash:
            self._folder.rename(Path(trash, "partial"))

    def _join_lines(self) -> Path:
        joined = self._folder / "all.jsonl"
        with joined.open("wb") as file:
            for source in self._plan.files:
                with self.draft(source, Format.jsonl).open("rb") as lines:
                    shutil.copyfileobj(lines, file)
        return joined


def _state(path: Path) -> tuple[int, ...]:
    """What changes when a file is edited, replaced, or made readable."""
    try:
        state = path.stat()
    except OSError:
        return ()
    return state.st_size, state.st_mtime_ns, state.st_mode
