"""What the parts of the benchmark share: timing in turns, peers and servers in their own processes, and a client."""

import asyncio
import os
import re
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import TypeVar

import httpx
import numpy as np

from handhold import ModelError
from handhold.markdown import markdown

T = TypeVar("T")
Contestant = Callable[[Path], float]  # gives the seconds that it needed for an image

TURN = 10  # images that one contestant runs before the next
HOST = "127.0.0.1"
LOG_TAIL = 3000  # characters of a server's log that are shown: enough for a traceback
HANG_SECONDS = 60  # An answer that takes longer counts as never coming.
# By default glibc gives PyTorch's feature maps back to the system, and each pass faults them in again.
KEEP_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**32)}


def timed(read: Callable[[Path], T], work: Callable[[T], object]) -> Contestant:
    """Times `work`, and not `read`."""

    def run(path: Path) -> float:
        given = read(path)
        start = time.perf_counter()
        work(given)
        return time.perf_counter() - start

    return run


def race(entries: Mapping[str, Contestant], images: Sequence[Path]) -> str:
    """A table, with ratios to the first entry's median. Taking turns lets a slow spell of the machine hit all alike."""
    times: dict[str, list[float]] = {name: [] for name in entries}
    for start in range(0, len(images), TURN):
        for name, contestant in entries.items():
            contestant(images[start])  # warms the caches
            times[name] += [1000 * contestant(path) for path in images[start : start + TURN]]
    first = np.median(next(iter(times.values())))
    rows = [
        (name, len(ms), f"{np.median(ms):.1f}", f"{np.percentile(ms, 99):.1f}", f"{np.median(ms) / first:.2f}")
        for name, ms in times.items()
    ]
    return markdown(["What", "n", "Median, ms", "p99, ms", "Ratio"], rows)


@contextmanager
def _peer(arguments: list[object], settings: Mapping[str, str]) -> Iterator[Contestant]:
    """A peer as its users run it, in its own process. It is sent paths, and prints the seconds that each took."""
    command, pipe = list(map(str, arguments)), subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env={**os.environ, **settings}) as process:

        def run(path: Path) -> float:
            assert process.stdin and process.stdout
            print(path, file=process.stdin, flush=True)
            if not (answer := process.stdout.readline()):
                raise ModelError(f"A peer stopped: {' '.join(command)}")
            return float(answer)

        yield run


def mediapipe_peer(python: Path, mode: str = "stills") -> AbstractContextManager[Contestant]:
    return _peer([python, "-P", Path(__file__).with_name("mediapipe_peer.py"), mode], {})


def eager_peers(stack: ExitStack, *bundle: Path) -> dict[str, Contestant]:
    """The network of an imported `bundle`, or else an untrained one: as installed, and with its allocator tuned."""
    command: list[object] = [sys.executable, "-m", "handhold_app.bench.pytorch", *bundle]
    return {
        "The paper's network, eager PyTorch": stack.enter_context(_peer(command, {})),
        "The same, with malloc told to keep its memory": stack.enter_context(_peer(command, KEEP_MEMORY)),
    }


@dataclass(frozen=True)
class Served:
    client: httpx.Client
    port: int
    process: subprocess.Popen[bytes]
    start_seconds: float
    log: Path

    def complaints(self) -> str:
        """The end of the warnings and errors that it has logged."""
        return _complaints(self.log)

    def post(self, format: str, **options: str) -> Callable[[bytes], object]:
        query = {"format": format, **options}
        return lambda body: self.client.post("/predict", params=query, content=body).raise_for_status()

    def metric(self, name: str) -> float:
        return _metric(self.client.get("/metrics").text, name)

    def peak_megabytes(self) -> float:
        """The server's largest resident size so far. Linux only."""
        return int(Path(f"/proc/{self.process.pid}/status").read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e6


def _complaints(log: Path) -> str:
    lines = [line for line in log.read_text(errors="replace").splitlines() if '"level":"info"' not in line]
    return "\n".join(lines)[-LOG_TAIL:]


def _status(client: httpx.Client, probe: str) -> str:
    try:
        answer = client.get(probe)
    except httpx.TransportError:
        return "starting"
    return "ready" if answer.is_success else "unhealthy" if '"unhealthy"' in answer.text else "starting"


@contextmanager
def serving(module: str, *arguments: object, probe: str = "/ready", variables: bool = False) -> Iterator[Served]:
    """`python -m module arguments PORT`, from when `probe` answers. It sees HANDHOLD_* only with `variables`."""
    with socket.create_server((HOST, 0)) as listener:
        port = listener.getsockname()[1]
    command = [sys.executable, "-m", module, *map(str, arguments), str(port)]
    settings = {name: value for name, value in os.environ.items() if variables or not name.startswith("HANDHOLD_")}
    client = httpx.Client(base_url=f"http://{HOST}:{port}", timeout=HANG_SECONDS, trust_env=False)
    with client, NamedTemporaryFile("a", suffix=".log") as file:
        start, log = time.perf_counter(), Path(file.name)
        process = subprocess.Popen(command, stdout=file, stderr=file, env=settings, start_new_session=True)
        try:
            while (status := _status(client, probe)) != "ready":
                if status == "unhealthy" or process.poll() is not None:
                    raise ModelError(f"This server did not start: {' '.join(command)}\n{_complaints(log)}")
                time.sleep(0.02)
            yield Served(client, port, process, time.perf_counter() - start, log)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # with its workers
            process.wait()


def handhold_server(model: Path, precision: str = "float32") -> AbstractContextManager[Served]:
    options = ("--host", HOST, "--model", model, "--device", "cpu", "--precision", precision)
    return serving("handhold_app", "serve", *options, "--port")


@dataclass
class Answer:
    status: str
    request_id: str = ""
    body: bytes = b""


class Connection:
    """A minimal keep-alive client: it shares the machine with the server, so it must cost little."""

    def __init__(self, port: int) -> None:
        self._port = port
        self._streams: tuple[asyncio.StreamReader, asyncio.StreamWriter] | None = None

    async def send(self, head: str, *body: bytes) -> asyncio.StreamReader:
        self._streams = self._streams or await asyncio.open_connection(HOST, self._port)
        reader, writer = self._streams
        writer.write(f"{head}\r\nHost: {HOST}\r\n\r\n".encode())
        for chunk in body:
            writer.write(chunk)
            await writer.drain()
        return reader

    async def ask(self, head: str, *body: bytes) -> Answer:
        try:
            async with asyncio.timeout(HANG_SECONDS):
                reader = await self.send(head, *body)
                status, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().lower().strip().split("\r\n")
                headers = dict(line.split(": ", 1) for line in lines)
                content = await reader.readexactly(int(headers["content-length"]))
            return Answer(status.split()[1], headers.get("x-request-id", ""), content)
        except (OSError, EOFError) as error:
            self.close()
            return Answer("hang" if isinstance(error, TimeoutError) else "broken")

    async def get(self, path: str) -> Answer:
        return await self.ask(f"GET {path} HTTP/1.1")

    async def predict(self, image: bytes, name: str = "-") -> Answer:
        return await self.ask(post_head(f"Content-Length: {len(image)}", name), image)

    async def metric(self, name: str) -> float:
        return _metric((await self.get("/metrics")).body.decode(), name)

    def close(self) -> None:
        if self._streams:
            self._streams[1].close()
        self._streams = None


def _metric(text: str, name: str) -> float:
    return float(re.findall(rf"^handhold_{name} (\S+)", text, re.MULTILINE)[0])


def post_head(framing: str, name: str) -> str:
    return f"POST /predict HTTP/1.1\r\n{framing}\r\nX-Request-ID: {name}"
