"""Servers for the benchmark, each in a process of its own on loopback."""

import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx

from handhold import ModelError
from handhold_app.bench.connection import HOST


@dataclass(frozen=True)
class Served:
    client: httpx.Client
    port: int
    pid: int
    start_seconds: float

    def post(self, format: str, **options: str) -> Callable[[bytes], object]:
        query = {"format": format, **options}
        return lambda body: self.client.post("/predict", params=query, content=body).raise_for_status()

    def peak_megabytes(self) -> float:
        """The server's largest resident size so far. Linux only."""
        return int(Path(f"/proc/{self.pid}/status").read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e6


@contextmanager
def serving(module: str, *arguments: object, probe: str = "/ready") -> Iterator[Served]:
    """`python -m module arguments PORT`, from when `probe` answers."""
    with socket.create_server((HOST, 0)) as listener:
        port = listener.getsockname()[1]
    command = [sys.executable, "-m", module, *map(str, arguments), str(port)]
    settings = {name: value for name, value in os.environ.items() if not name.startswith("HANDHOLD_")}
    with httpx.Client(base_url=f"http://{HOST}:{port}", timeout=60, trust_env=False) as client:
        start, quiet = time.perf_counter(), subprocess.DEVNULL
        process = subprocess.Popen(command, stdout=quiet, stderr=quiet, env=settings, start_new_session=True)
        try:
            while process.poll() is None:
                with suppress(httpx.TransportError):
                    if client.get(probe).is_success:
                        break
                time.sleep(0.02)
            else:
                raise ModelError(f"A server did not start. To see why, run: {' '.join(command)}")
            yield Served(client, port, process.pid, time.perf_counter() - start)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # with its workers
            process.wait()


def handhold(model: Path, precision: str = "float32") -> AbstractContextManager[Served]:
    options = ("--host", HOST, "--model", model, "--device", "cpu", "--precision", precision)
    return serving("handhold_app", "serve", *options, "--port")
