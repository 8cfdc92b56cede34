"""Two bundles' graphs behind one backend."""

from collections.abc import Sequence

from handhold.backends.protocol import Arrays, Backend, Request


class JoinedBackend:
    """Runs `graphs` on `main` and all others on `other`, and describes itself as `main` does."""

    lane = None

    def __init__(self, main: Backend, graphs: list[str], other: Backend) -> None:
        self.name, self.device, self.precision = main.name, main.device, main.precision
        self.main, self._graphs, self._other = main, graphs, other

    def run(self, requests: Sequence[Request]) -> list[Arrays]:
        ours = iter(self.main.run([request for request in requests if request[0] in self._graphs]))
        others = iter(self._other.run([request for request in requests if request[0] not in self._graphs]))
        return [next(ours if graph in self._graphs else others) for graph, _ in requests]
