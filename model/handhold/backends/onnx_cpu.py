"""Run ONNX graphs on a CPU, one sample at a time: a sample stays in the cache, and a batch would not."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from handhold.backends.onnx_bound import CPU, fixed_batch_options, open_session
from handhold.backends.protocol import Arrays, Request


class _Session:
    def __init__(self, path: Path, threads: int) -> None:
        options = fixed_batch_options(1)
        options.intra_op_num_threads = threads
        # Each session has its own threads. Spinning after one run would take the cores from the next one's.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        options.add_session_config_entry("session.dynamic_block_base", "4")  # a slowed thread then takes less work
        self._session = open_session(path, options, [CPU])
        self._names = [output.name for output in self._session.get_outputs()]

    def __call__(self, inputs: Arrays) -> Arrays:
        outputs = self._session.run(self._names, {name: array[None] for name, array in inputs.items()})
        return {name: array[0] for name, array in zip(self._names, outputs, strict=True)}


class CpuGraphs:
    """One session for each graph. Requests run in turn."""

    name, device, lane = "onnx", "cpu", None

    def __init__(self, paths: Mapping[str, Path], precision: str, threads: int) -> None:
        self.precision, self._sessions = precision, {graph: _Session(path, threads) for graph, path in paths.items()}

    def run(self, requests: Sequence[Request]) -> list[Arrays]:
        return [self._sessions[graph](inputs) for graph, inputs in requests]
