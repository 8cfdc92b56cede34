"""Assemble a bundle out of sight, so that a failed export leaves nothing behind."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from handhold.bundle.manifest import Bundle


@contextmanager
def staged_bundle(output: Path, name: str, samples: int) -> Iterator[Path]:
    """Gives an empty folder. If no error is raised, what it then holds is sealed and copied to `output`."""
    with TemporaryDirectory() as temporary:
        folder = Path(temporary)
        yield folder
        Bundle.seal(folder, name, samples, sorted(path.name for path in folder.iterdir()))
        output.mkdir(parents=True, exist_ok=True)
        for path in folder.iterdir():
            shutil.copyfile(path, output / path.name)
