"""Peers in processes of their own, as their users run them. Each is sent paths, and prints the seconds they took."""

import os
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path

from handhold import ModelError
from handhold_app.bench.timing import Contestant

# By default glibc gives PyTorch's feature maps back to the system, and each pass faults them in again.
KEEP_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**32)}


@contextmanager
def _peer(arguments: list[object], settings: Mapping[str, str]) -> Iterator[Contestant]:
    command, pipe = list(map(str, arguments)), subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env={**os.environ, **settings}) as process:

        def run(path: Path) -> float:
            assert process.stdin and process.stdout
            print(path, file=process.stdin, flush=True)
            if not (answer := process.stdout.readline()):
                raise ModelError(f"A peer stopped: {' '.join(command)}")
            return float(answer)

        yield run


def mediapipe(python: Path) -> AbstractContextManager[Contestant]:
    return _peer([python, "-P", Path(__file__).with_name("mediapipe_peer.py")], {})


def eager_paper(stack: ExitStack, *bundle: Path) -> dict[str, Contestant]:
    """The network of an imported `bundle`, or else an untrained one: as installed, and with its allocator tuned."""
    command: list[object] = [sys.executable, "-m", "handhold_app.bench.eager_peer", *bundle]
    return {
        "The paper's network, eager PyTorch": stack.enter_context(_peer(command, {})),
        "The same, with malloc told to keep its memory": stack.enter_context(_peer(command, KEEP_MEMORY)),
    }
