"""The folder that holds a run's results until all are whole, and from which an interrupted run goes on."""

import json
import shutil
from collections.abc import Collection
from dataclasses import asdict, dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from handhold.errors import HandholdError
from handhold_app.offline.inputs import Input
from handhold_app.offline.outputs import MOVING_NOTE, UNFINISHED_NOTE, Format, Plan, fingerprint

NAME_LENGTH = 40  # characters of an input's name that its folder's name shows
_OUTCOME = "outcome.json"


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
            key = fingerprint(source.path, _state(source.path), files, settings)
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
