"""A card: the paper's network beside eager PyTorch, then the real server on each backend, checked against the CPU.

Each row is given as soon as it is measured. One that fails logs why, and does not stop the others.
"""

import asyncio
import logging
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from itertools import count, product
from pathlib import Path

import numpy as np
import orjson

from handhold import Predictor
from handhold.backends import Request
from handhold.bundle.manifest import Bundle
from handhold.errors import HandholdError, ModelError
from handhold.export.deviation import distances
from handhold.formats import from_dict
from handhold.markdown import markdown
from handhold.results import Prediction
from handhold_app.bench.harness import HOST, Connection, serving

log = logging.getLogger("handhold_app.bench")

NETWORK_SECONDS, SERVER_SECONDS = 1.0, 2.0  # for which each figure is measured
BATCH = 64  # crops in one call, for crops a second
CLIENTS = (1, 8, 64)  # at once, so that every batch size runs. The last fills the server's default queue.
MOST_IMAGES = 32  # the CPU's answers to more would take too long
LIMITS = {"float32": 0.2, "float16": 2.0}  # millimetres that the median hand may lie from the CPU's: rounding alone
MOST_RENAMED = 0.1  # share of answers with another side or object: rounding tips only the doubtful ones
UTILISATION_MS = 200  # between readings

_NETWORK_HEADER = [
    "The paper's network, untrained",
    "Batch 1, ms",
    "Times quicker",
    "Crops a second",
    "Times more",
]
_SERVER_HEADER = [
    "Through HTTP",
    "Ready, s",
    "One client, ms",
    f"Requests a second, {CLIENTS[-1]} clients",
    "Card in use",
    "Joints from the CPU's, mm: median, p95",
    "Other side or object",
]
Row = list[str]


def _median_seconds(work: Callable[[], object]) -> float:
    work()  # tunes and records
    seconds: list[float] = []
    while sum(seconds) < NETWORK_SECONDS:
        start = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - start)
    return float(np.median(seconds))


def _network_rows(image: Path, device: str, precisions: Sequence[str]) -> dict[str, Callable[[], Row]]:
    """Each time is from a crop's bytes in the host's memory to its outputs there."""
    import torch  # A machine with only ONNX Runtime still gets the other table.

    from handhold.backends.torch import TorchNetworks
    from handhold.modeling.paper.network import PaperNetwork
    from handhold_app.bench.pytorch import eager, read_crop, untrained_network

    crop, baseline = read_crop(image), {"seconds": float("nan")}
    request: Request = ("paper", {"image": crop, "number": np.zeros((), np.int64)})

    def seeded() -> PaperNetwork:
        torch.manual_seed(0)
        return untrained_network()

    def row(alone: float, each: float) -> Row:
        first = baseline["seconds"]
        return [f"{1000 * alone:.2f}", f"{first / alone:.1f}", f"{1 / each:.0f}", f"{first / each:.1f}"]

    def as_the_authors_run_it() -> Row:
        baseline["seconds"] = seconds = _median_seconds(partial(eager(seeded(), device), crop))
        return row(seconds, seconds)

    def tuned(precision: str) -> Row:
        network = seeded()
        run = TorchNetworks([network], {"paper": network.serve}, device, precision).run
        return row(_median_seconds(partial(run, [request])), _median_seconds(partial(run, [request] * BATCH)) / BATCH)

    rows: dict[str, Callable[[], Row]] = {"Eager PyTorch, float32, batch 1": as_the_authors_run_it}
    return rows | {f"The torch backend, {precision}": partial(tuned, precision) for precision in precisions}


@contextmanager
def _utilisation(device: str) -> Iterator[list[float]]:
    """Afterwards holds the readings: percentages of the time in which a kernel ran, on the first card."""
    readings: list[float] = []
    if device != "cuda":
        yield readings
        return
    query = ["--id=0", "--query-gpu=utilization.gpu", "--format=csv,noheader,nounits", f"--loop-ms={UTILISATION_MS}"]
    with subprocess.Popen(["nvidia-smi", *query], stdout=subprocess.PIPE, text=True) as process:
        try:
            yield readings
        finally:
            process.terminate()
        readings += [float(word) for word in process.communicate()[0].split() if word.isdigit()]


async def _load(port: int, images: Sequence[bytes], clients: int) -> tuple[list[float], dict[int, bytes]]:
    """Send `images` again and again, each at least once. The seconds of every request, and each image's last answer."""
    numbers, end = count(), time.perf_counter() + SERVER_SECONDS
    seconds: list[float] = []
    answers: dict[int, bytes] = {}

    async def client() -> None:
        connection = Connection(port)
        while (number := next(numbers)) < max(len(images), clients) or time.perf_counter() < end:
            start = time.perf_counter()
            answer = await connection.predict(images[number % len(images)])
            if answer.status != "200":
                raise ModelError(f"The server answered {answer.status}: {answer.body[:200]!r}")
            seconds.append(time.perf_counter() - start)
            answers[number % len(images)] = answer.body
        connection.close()

    await asyncio.gather(*(client() for _ in range(clients)))
    return seconds, answers


def _agreement(expected: Sequence[Prediction], found: Sequence[Prediction], precision: str) -> Row:
    joints, _, renamed = distances(expected, found)
    if not joints:
        raise ModelError("No image has a hand that both the CPU and the server found, so nothing was checked.")
    median, p95 = np.percentile(joints, [50, 95])
    cells = [f"{median:.3f}, {p95:.3f}", f"{renamed} of {len(found)}"]
    if not (median <= LIMITS[precision] and renamed <= MOST_RENAMED * len(found)):
        raise ModelError(f"The answers are not the CPU's: joints {cells[0]} mm; another side or object in {cells[1]}.")
    return cells


def _server_row(options: Mapping[str, str], images: Sequence[bytes], expected: Sequence[Prediction]) -> Row:
    flags = [f"--{name}={value}" for name, value in options.items()]
    with serving("handhold_app", "serve", "--host", HOST, *flags, "--port", variables=True) as served:
        try:
            loads = [asyncio.run(_load(served.port, images, clients)) for clients in CLIENTS[:-1]]
            with _utilisation(options["device"]) as readings:
                start = time.perf_counter()
                loads.append(asyncio.run(_load(served.port, images, CLIENTS[-1])))
                rate = len(loads[-1][0]) / (time.perf_counter() - start)
        except ModelError as error:
            raise ModelError(f"{error}\n{served.complaints()}") from error
    found = [from_dict(orjson.loads(answers[number])) for _, answers in loads for number in range(len(images))]
    busy = f"{np.median(readings):.0f}%" if readings else "–"
    figures = [f"{served.start_seconds:.1f}", f"{1000 * np.median(loads[0][0]):.1f}", f"{rate:.0f}", busy]
    return figures + _agreement(list(expected) * len(loads), found, options["precision"])


def _installed_backends(device: str) -> list[str]:
    backends = ["torch"] if find_spec("torch") else []
    if find_spec("onnxruntime"):
        import onnxruntime

        from handhold.backends.onnx import CUDA

        if device == "cpu" or CUDA in onnxruntime.get_available_providers():
            backends.append("onnx")
    return backends


def _table(header: Row, rows: Mapping[str, Callable[[], Row]], failed: list[str]) -> Iterator[str]:
    yield markdown(header, [])
    for name, measure in rows.items():
        try:
            cells = measure()
        except Exception as error:  # CUDA's and the runtimes' errors share no other base.
            log.error("%s: %s", name, error, exc_info=not isinstance(error, HandholdError))
            failed.append(name)
            cells = ["failed"] * (len(header) - 1)
        yield markdown(header, [[name, *cells]]).splitlines()[-1]
    yield ""


def gpu(bundles: Sequence[Bundle], paths: Sequence[Path], device: str, precisions: Sequence[str]) -> Iterator[str]:
    """Lines of Markdown. The servers take their other settings from the HANDHOLD_* variables."""
    backends, images = _installed_backends(device), [path.read_bytes() for path in paths[:MOST_IMAGES]]
    if not backends:
        raise ModelError("No backend for CUDA is installed. Install handhold[gpu] or handhold[torch].")
    failed: list[str] = []
    if "torch" in backends:
        yield from _table(_NETWORK_HEADER, _network_rows(paths[0], device, precisions), failed)
    rows: dict[str, Callable[[], Row]] = {}
    for bundle in bundles:
        expected = Predictor(bundle.folder, device="cpu").predict(list(images))
        for backend, precision in product(backends, precisions):
            if backend == "torch" or precision in bundle.precisions:
                options = {"model": str(bundle.folder), "backend": backend, "device": device, "precision": precision}
                name = f"`{bundle.manifest.name}` {bundle.manifest.version}, {backend}, {precision}"
                rows[name] = partial(_server_row, options, images, expected)
    yield from _table(_SERVER_HEADER, rows, failed)
    if failed:
        raise ModelError(f"These rows failed: {'; '.join(failed)}.")
