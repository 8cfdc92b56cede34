"""The one process that owns the card, and the backend through which the others ask it for graphs.

Processes that each opened the card would take turns on it. This one runs all that they ask for in common batches.
"""

import ctypes
import gc
import pickle
import threading
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice, pairwise
from multiprocessing.connection import Connection, wait
from typing import Any, TypeAlias

from handhold.backends import Arrays, Backend, Request, open_backend
from handhold.bundle.manifest import Bundle, model_folder
from handhold.errors import ModelError
from handhold_app.engine.processes import SPAWN, Child, attempt, raised
from handhold_app.engine.settings import Settings

SHARED_BYTES = 16 * 2**20  # for each process; arrays that do not fit take the slower way, through the pipe
Memory: TypeAlias = "ctypes.Array[ctypes.c_ubyte]"


class Channel:
    """One end of a pipe whose messages' arrays travel through shared `memory`. The two ends must take turns."""

    def __init__(self, connection: Connection, memory: Memory) -> None:
        self._connection, self._memory = connection, memoryview(memory).cast("B")

    def send(self, message: object) -> None:
        ends = [0]

        def stays_in_pipe(buffer: pickle.PickleBuffer) -> bool:
            data = buffer.raw()
            if (end := ends[-1] + len(data)) > len(self._memory):
                return True
            self._memory[ends[-1] : end] = data
            ends.append(end)
            return False

        self._connection.send((pickle.dumps(message, 5, buffer_callback=stays_in_pipe), ends))

    def receive(self, copy: bool) -> Any:
        """Without `copy`, the message's arrays last only until the next `send`."""
        pickled, ends = self._connection.recv()
        parts = [self._memory[start:end] for start, end in pairwise(ends)]
        return pickle.loads(pickled, buffers=map(bytearray, parts) if copy else parts)


class RemoteBackend:
    """Waits until the card's process has loaded the model."""

    lane = None

    def __init__(self, connection: Connection, memory: Memory) -> None:
        self._channel, self._turn = Channel(connection, memory), threading.Lock()
        self.name, self.device, self.precision = self._channel.receive(copy=True)

    def run(self, requests: Sequence[Request]) -> list[Arrays]:
        with self._turn:
            self._channel.send(requests)
            outputs: list[Arrays] = raised(self._channel.receive(copy=True))
        return outputs


class Card:
    """Starts the process, with a place for each of `clients`. A new client may take the place of a dead one."""

    def __init__(self, settings: Settings, clients: int) -> None:
        self._memories = [SPAWN.RawArray(ctypes.c_ubyte, SHARED_BYTES) for _ in range(clients)]
        self.child, self._turn = Child(_serve, settings, self._memories), threading.Lock()

    def wait_until_loaded(self) -> None:
        """Raises the error that kept the model from loading."""
        try:
            self.child.receive()
        except (EOFError, ConnectionError) as error:
            raise ModelError("The process that runs the networks died as it loaded them. Is memory short?") from error

    def connect(self, place: int) -> tuple[Connection, Memory]:
        """The arguments of a `RemoteBackend`, for this process or for one that is about to start."""
        ours, theirs = SPAWN.Pipe()
        with self._turn, theirs:
            self.child.connection.send((place, theirs))
        return ours, self._memories[place]


def _open(settings: Settings) -> Backend:
    bundle = Bundle.open(model_folder(settings.model))
    return open_backend(bundle, settings.backend, settings.device, settings.precision)


def _serve(server: Connection, settings: Settings, memories: Sequence[Memory]) -> None:
    backend = attempt(_open, settings)
    if isinstance(backend, Exception):
        server.send(backend)
        while True:  # until the server has read that, and ends this process
            server.recv_bytes()
    server.send("loaded")
    gc.freeze()  # Or each full collection walks all of PyTorch, while the card waits.
    clients: dict[Any, Channel] = {}
    while True:
        asked: dict[Channel, list[Request]] = {}
        for connection in wait([server, *clients]):
            if connection is server:
                place, client = server.recv()
                clients[client] = Channel(client, memories[place])
                _reply(clients[client], (backend.name, backend.device, backend.precision))
                continue
            try:
                asked[clients[connection]] = clients[connection].receive(copy=False)
            except (EOFError, OSError):
                del clients[connection]
        for channel, outcome in zip(asked, _run_together(backend, list(asked.values())), strict=True):
            _reply(channel, outcome)


def _reply(channel: Channel, message: object) -> None:
    with suppress(ConnectionError):  # A client that has died is dropped at the next read.
        channel.send(message)


def _run_together(backend: Backend, rounds: Sequence[list[Request]]) -> list[list[Arrays] | Exception]:
    """The outputs of each client's round. After a failure each runs alone, so that only the one at fault fails."""
    if len(rounds) < 2:
        return [attempt(backend.run, requests) for requests in rounds]
    outcome = attempt(backend.run, [request for requests in rounds for request in requests])
    if isinstance(outcome, Exception):
        return [attempt(backend.run, requests) for requests in rounds]
    outputs = iter(outcome)
    return [list(islice(outputs, len(requests))) for requests in rounds]
