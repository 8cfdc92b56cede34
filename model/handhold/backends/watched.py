"""A backend that tells what it has run."""

import time
from collections.abc import Callable, Sequence

from handhold.backends.protocol import Arrays, Backend, Request


class WatchedBackend:
    """Calls `watch` after each round, with its requests and the seconds that they took."""

    lane = None

    def __init__(self, backend: Backend, watch: Callable[[Sequence[Request], float], object]) -> None:
        self.name, self.device, self.precision = backend.name, backend.device, backend.precision
        self._backend, self._watch = backend, watch

    def run(self, requests: Sequence[Request]) -> list[Arrays]:
        start = time.perf_counter()
        outputs = self._backend.run(requests)
        self._watch(requests, time.perf_counter() - start)
        return outputs
