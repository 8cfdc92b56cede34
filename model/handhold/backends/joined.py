"""Two bundles' graphs behind one backend."""

from handhold.backends.protocol import Arrays, Backend


class JoinedBackend:
    """Runs `graphs` on `main` and all others on `other`, and goes by the name and device of `main`."""

    def __init__(self, main: Backend, graphs: list[str], other: Backend) -> None:
        self.name, self.device, self.precision = main.name, main.device, main.precision
        self.main, self._graphs, self._other = main, graphs, other

    def run(self, graph: str, inputs: Arrays) -> Arrays:
        return (self.main if graph in self._graphs else self._other).run(graph, inputs)
