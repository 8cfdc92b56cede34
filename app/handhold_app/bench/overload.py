"""Overload a server with mixed traffic, stop it with SIGTERM, and check that nothing went wrong.

The server takes its settings from the HANDHOLD_* variables.
"""

import asyncio
import io
import random
import struct
import subprocess
import time
import zlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import orjson
from PIL import Image

from handhold.bundle.manifest import Bundle
from handhold.errors import HandholdError
from handhold.markdown import markdown
from handhold_app.bench.harness import HANG_SECONDS, HOST, Answer, Connection, post_head, serving

PHOTOS = 64  # sizes of the image, each with its own answer, so that a swap within a batch shows
PEAK_CLIENTS = (1, 4, 16, 32)  # The peak is the best rate among these.
OVERLOAD = 2  # The good requests alone come at this many times the peak.
LEAST_THROUGHPUT = 0.85  # share of the peak that must be left: refusing costs something, but must not cost much
MOST_GROWTH = 0.1  # share by which resident memory may vary after warm-up before it counts as a leak
TOLERANCE = 1e-4  # metres; sums round differently in a batch
# Each kind of request: its share, and the statuses that are right for it besides 429.
MIX = {
    "good": (0.80, {"200"}),
    "damaged": (0.08, {"415", "422"}),
    "abandoned": (0.08, {"left"}),
    "too many pixels": (0.02, {"413"}),
    "too many bytes, declared": (0.019, {"413"}),
    "too many bytes, chunked": (0.001, {"413"}),
}


def encode(image: Image.Image, format: str) -> bytes:
    file = io.BytesIO()
    image.save(file, format, quality=90)
    return file.getvalue()


def huge_png() -> bytes:
    """A header that claims 400 megapixels."""
    data = encode(Image.new("RGB", (8, 8)), "PNG")
    header = b"IHDR" + struct.pack(">II", 20_000, 20_000) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


def agree(one: Any, other: Any) -> bool:
    """Whether two answers have the same camera, and the same hand and object in the same places."""

    def places(answer: Any) -> list[list[float]]:
        hand, held = answer["hand"], answer["object"]
        return [*(hand["joints"] if hand else []), *(held["vertices"][::100] if held else [])]

    first, second = places(one), places(other)
    return one["camera"] == other["camera"] and len(first) == len(second) and np.allclose(first, second, 0, TOLERANCE)


@dataclass
class Traffic:
    port: int
    photos: list[bytes]  # Each has its own size, and so its own answer.
    alone: list[Any] = field(default_factory=list)  # The answer to each photo from an idle server.
    outcomes: Counter[tuple[str, str]] = field(default_factory=Counter)
    successes: list[float] = field(default_factory=list)  # When each right answer came.
    dice: random.Random = field(default_factory=lambda: random.Random(0))

    async def learn_answers(self) -> None:
        connection = Connection(self.port)
        self.alone = [orjson.loads((await connection.predict(photo)).body) for photo in self.photos]
        connection.close()

    async def request(self, connection: Connection, kind: str, number: int) -> str:
        name, photo = f"load-{number}", self.photos[number % PHOTOS]
        if kind == "good":
            answer = await connection.predict(photo, name)
        elif kind == "damaged":
            answer = await connection.predict(photo[self.dice.choice((0, 1)) : len(photo) // 2], name)
        elif kind == "too many pixels":
            answer = await connection.predict(huge_png(), name)
        elif kind == "too many bytes, declared":
            answer = await connection.ask(post_head(f"Content-Length: {2**26}\r\nExpect: 100-continue", name))
            connection.close()
        elif kind == "too many bytes, chunked":
            chunks = [b"100000\r\n%b\r\n" % bytes(2**20)] * 33
            answer = await connection.ask(post_head("Transfer-Encoding: chunked", name), *chunks, b"0\r\n\r\n")
        else:  # It leaves during the upload, or while it waits.
            sent = photo[: self.dice.choice((len(photo) // 2, len(photo)))]
            await connection.send(post_head(f"Content-Length: {len(photo)}", name), sent)
            await asyncio.sleep(self.dice.uniform(0, 0.2))
            connection.close()
            answer = Answer("left")
        status = answer.status
        if status.isdigit() and answer.request_id != name:
            status = "another's id"
        elif status == "200" and not agree(orjson.loads(answer.body), self.alone[number % PHOTOS]):
            status = "not its answer"
        elif status == "200":
            self.successes.append(time.monotonic())
        self.outcomes[kind, status] += 1
        return status

    async def run(self, clients: int, plan: Iterator[tuple[int, str, float]]) -> float:
        """Make each planned request (number, kind, seconds from the start); return right answers a second."""
        self.outcomes, self.successes, start = Counter(), [], time.monotonic()

        async def client() -> None:
            connection = Connection(self.port)
            for number, kind, due in plan:
                await asyncio.sleep(start + due - time.monotonic())
                await self.request(connection, kind, number)
            connection.close()

        await asyncio.gather(*(client() for _ in range(clients)))
        return len(self.successes) / (time.monotonic() - start)


@dataclass
class Report:
    figures: dict[str, object] = field(default_factory=dict)
    checks: dict[str, bool] = field(default_factory=dict)
    outcomes: Counter[tuple[str, str]] = field(default_factory=Counter)  # under overload, by kind and status


async def find_peak(traffic: Traffic, requests: int, report: Report) -> float:
    rates = []
    for clients in PEAK_CLIENTS:
        rates.append(await traffic.run(clients, ((number, "good", 0) for number in range(requests))))
        report.figures[f"Answers a second to {clients} at a time"] = f"{rates[-1]:.1f}"
    return max(rates)


async def watch(port: int, memory: list[float], delays: dict[str, list[float]], red: list[str]) -> None:
    connection = Connection(port)
    try:
        while True:
            start = time.monotonic()
            if (status := (await connection.get("/health")).status) != "200":
                red.append(status)
            between = time.monotonic()
            memory.append(await connection.metric("process_resident_memory_bytes") / 1e6)
            delays["/health"].append(between - start)
            delays["/metrics"].append(time.monotonic() - between)
            await asyncio.sleep(0.25)
    finally:
        connection.close()


async def flood(traffic: Traffic, peak: float, requests: int, clients: int, report: Report) -> None:
    rate = OVERLOAD * peak / MIX["good"][0]
    kinds = traffic.dice.choices(list(MIX), [share for share, _ in MIX.values()], k=requests)
    times = np.random.default_rng(0).exponential(1 / rate, requests).cumsum().tolist()
    memory: list[float] = []
    delays: dict[str, list[float]] = {"/health": [], "/metrics": []}
    red: list[str] = []
    watcher, start = asyncio.create_task(watch(traffic.port, memory, delays, red)), time.monotonic()
    throughput = await traffic.run(clients, zip(range(requests), kinds, times, strict=True))
    seconds = time.monotonic() - start
    watcher.cancel()

    tenths = np.histogram(traffic.successes, 10, (start, start + seconds))[0] * 10 / seconds
    # The first fifth is the warm-up. Medians leave out the moments in which a 32 MB upload is held.
    levels = [float(np.median(part)) for part in np.array_split(memory, 10)[2:] if len(part)] or memory
    report.outcomes = traffic.outcomes.copy()
    report.figures |= {
        "Overload": f"{requests} requests from {clients} clients in {seconds:.0f} s",
        "Good requests offered, times the peak": f"{kinds.count('good') / seconds / peak:.2f}",
        "Answers a second under overload": f"{throughput:.1f}, {throughput / peak:.0%} of the peak",
        "The same in each tenth, uneven on a shared machine": " ".join(f"{rate:.0f}" for rate in tenths),
        "Resident MB after warm-up, median of each tenth": " ".join(f"{level:.0f}" for level in levels),
        "Resident MB at most": f"{max(memory):.0f}",
    }
    for path, values in delays.items():
        median, p99 = 1000 * np.quantile(values, (0.5, 0.99))
        report.figures[f"`{path}`, median and p99 in ms"] = f"{median:.1f}, {p99:.1f}"
    report.checks |= {
        "Every request got its own, right answer": all(
            status == "429" or status in MIX[kind][1] for kind, status in traffic.outcomes
        ),
        "`/health` stayed green": not red,
        f"Throughput is at least {LEAST_THROUGHPUT:.0%} of the peak": throughput >= LEAST_THROUGHPUT * peak,
        f"Memory is flat within {MOST_GROWTH:.0%}": max(levels) <= (1 + MOST_GROWTH) * min(levels),
    }


async def terminate(traffic: Traffic, server: subprocess.Popen[bytes], report: Report) -> None:
    """Fill the queue, and send SIGTERM as soon as the server has all of it."""
    watcher, uploads = Connection(traffic.port), 'stage_seconds_count{stage="upload"}'
    count, before = int(await watcher.metric("queue_capacity")), await watcher.metric(uploads)
    connections = [Connection(traffic.port) for _ in range(count)]
    tasks = asyncio.gather(*(traffic.request(each, "good", number) for number, each in enumerate(connections)))
    while await watcher.metric(uploads) < before + count and not tasks.done():
        await asyncio.sleep(0.005)
    in_flight = await watcher.metric("in_flight")
    server.terminate()
    statuses, exit_status = Counter(await tasks), server.wait(HANG_SECONDS)
    for connection in (watcher, *connections):
        connection.close()
    report.figures["SIGTERM"] = (
        f"{in_flight:.0f} of {count} in flight, {statuses['200']} answered, exit status {exit_status}"
    )
    report.checks["Nothing accepted was lost at SIGTERM"] = statuses == {"200": count} and exit_status == 0


async def measure(traffic: Traffic, server: subprocess.Popen[bytes], requests: int, clients: int) -> Report:
    report = Report()
    await traffic.learn_answers()
    found = sum(answer["contact"] is not None for answer in traffic.alone)
    report.figures["Sizes of the image in which a hand and an object are found"] = f"{found} of {PHOTOS}"
    peak = await find_peak(traffic, max(*PEAK_CLIENTS, requests // 40), report)
    await flood(traffic, peak, requests, clients, report)
    await terminate(traffic, server, report)
    return report


def overload(bundle: Bundle, image: Path, requests: int, clients: int) -> Iterator[str]:
    """Three tables, and then an error if a check has failed. `image` should show a hand that holds an object."""
    with Image.open(image) as original:
        sizes = [(224 + step, (224 + step) * original.height // original.width) for step in range(PHOTOS)]
        photos = [encode(original.convert("RGB").resize(size), "JPEG") for size in sizes]
    with serving("handhold_app", "serve", "--host", HOST, "--model", bundle.folder, "--port", variables=True) as served:
        report = asyncio.run(measure(Traffic(served.port, photos), served.process, requests, clients))
    yield markdown(["Request", "Status", "n"], [(*outcome, n) for outcome, n in sorted(report.outcomes.items())])
    yield markdown(["What", "Measured"], report.figures.items())
    yield markdown(
        ["Check", "Result"], [(name, "pass" if passed else "FAIL") for name, passed in report.checks.items()]
    )
    if failed := [name for name, passed in report.checks.items() if not passed]:
        raise HandholdError(f"These checks failed: {'; '.join(failed)}.")
