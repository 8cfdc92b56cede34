"""The things that are timed. Each takes an image's path and returns the seconds that it needed."""

import io
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TypeVar

import httpx
from PIL import Image

from handhold import ModelError, Predictor

T = TypeVar("T")
Contestant = Callable[[Path], float]


def timed(read: Callable[[Path], T], work: Callable[[T], object]) -> Contestant:
    """Times `work`, and not `read`."""

    def run(path: Path) -> float:
        given = read(path)
        start = time.perf_counter()
        work(given)
        return time.perf_counter() - start

    return run


@cache
def twelve_megapixels(path: Path) -> bytes:
    file = io.BytesIO()
    Image.open(path).convert("RGB").resize((3464, 3464)).save(file, "JPEG", quality=90)
    return file.getvalue()


@dataclass(frozen=True)
class Served:
    client: httpx.Client
    pid: int
    start_seconds: float

    def post(self, format: str) -> Callable[[bytes], object]:
        return lambda body: self.client.post("/predict", params={"format": format}, content=body).raise_for_status()

    def peak_megabytes(self) -> float:
        """The server's largest resident size so far. Linux only."""
        return int(Path(f"/proc/{self.pid}/status").read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e6


@contextmanager
def server(model: Path) -> Iterator[Served]:
    """`handhold serve` on loopback, on the CPU."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    options = ["--host", "127.0.0.1", "--port", str(port), "--model", str(model), "--device", "cpu"]
    with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False) as client:
        start, quiet = time.perf_counter(), subprocess.DEVNULL
        process = subprocess.Popen(
            [sys.executable, "-m", "handhold_app", "serve", *options], stdout=quiet, stderr=quiet
        )
        try:
            while process.poll() is None:
                with suppress(httpx.TransportError):
                    if client.get("/ready").is_success:
                        yield Served(client, process.pid, time.perf_counter() - start)
                        return
                time.sleep(0.02)
            raise ModelError("The server did not start. Run `handhold serve` to see why.")
        finally:
            process.terminate()
            process.wait()


@contextmanager
def mediapipe(python: Path) -> Iterator[Contestant]:
    command = [str(python), "-P", str(Path(__file__).with_name("mediapipe_peer.py"))]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        def run(path: Path) -> float:
            assert process.stdin and process.stdout
            print(path, file=process.stdin, flush=True)
            return float(process.stdout.readline())

        yield run


def paper_in_eager_pytorch(predictor: Predictor) -> Contestant:
    """The `paper` configuration's network alone, in float32. Its weights are random, which changes no timing."""
    import numpy as np
    import torch

    from handhold.bundle import HAND_FILE, shipped_folder
    from handhold.hand_model import HandModel
    from handhold.network.paper import PaperNetwork, neighbour_tables
    from handhold.network.paper_config import PAPER, SIZE

    hand, held = HandModel.load(shipped_folder() / HAND_FILE), next(iter(predictor.objects.values()))
    network = PaperNetwork(PAPER, neighbour_tables([hand.faces], 778), neighbour_tables([held.faces], 1000)).eval()

    def read(path: Path) -> dict[str, torch.Tensor]:
        pixels = np.array(Image.open(path).convert("RGB").resize((SIZE, SIZE)))
        return {"image": torch.from_numpy(pixels)[None], "number": torch.zeros(1, dtype=torch.long)}

    return timed(read, torch.inference_mode()(network.serve))
