"""How the server starts its other processes, and how their errors come back."""

import multiprocessing
import signal
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from typing import Any

from handhold.errors import HandholdError
from handhold_app.engine.logs import configure_logging
from handhold_app.engine.settings import Settings

SPAWN = multiprocessing.get_context("spawn")  # Neither CUDA nor threads survive a fork.


class Child:
    """Runs `main(connection, settings, *arguments)` in a new process, which ends when the server does."""

    def __init__(self, main: Callable[..., None], settings: Settings, *arguments: object) -> None:
        self.connection, theirs = SPAWN.Pipe()
        self.process = SPAWN.Process(target=_run, args=(main, theirs, settings, *arguments))
        self.process.start()
        theirs.close()

    @property
    def has_ended(self) -> bool:
        """Not by `is_alive`, which is true of a dead process while another thread reaps it, as starting any does."""
        return bool(wait([self.process.sentinel], 0))

    def receive(self) -> Any:
        return raised(self.connection.recv())

    def kill(self) -> None:
        self.process.kill()
        self.process.join()


def _run(main: Callable[..., None], connection: Connection, settings: Settings, *arguments: object) -> None:
    # A terminal or systemd signals every process at once, and the server still needs this one to drain.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    configure_logging(settings.log_level)
    try:
        main(connection, settings, *arguments)
    except (EOFError, ConnectionError):
        return  # The process at the other end has gone.


def attempt(work: Callable[..., Any], *arguments: object) -> Any:
    """What `work` returns, or else its error, in a form that another process can unpickle."""
    try:
        return work(*arguments)
    except HandholdError as error:
        return error
    except Exception:
        return RuntimeError(traceback.format_exc())


def raised(outcome: Any) -> Any:
    """The reverse of `attempt`."""
    if isinstance(outcome, Exception):
        raise outcome
    return outcome
