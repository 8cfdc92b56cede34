"""Start a server on loopback, overload it with mixed traffic, stop it with SIGTERM, and say what went wrong.

    python scripts/load.py IMAGE [--requests 20000] [--clients 200]

The server takes its settings from HANDHOLD_* variables. The exit status is 1 if a check fails. Linux only.
"""

import argparse
import asyncio
import io
import random
import signal
import socket
import struct
import subprocess
import sys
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

from handhold_app.bench.connection import HANG_SECONDS, HOST, Answer, Connection, post

PHOTOS = 64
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
        while (await connection.get("/ready")).status != "200":
            await asyncio.sleep(0.1)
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
            answer = await connection.ask(post(f"Content-Length: {2**26}\r\nExpect: 100-continue", name))
            connection.close()
        elif kind == "too many bytes, chunked":
            chunks = [b"100000\r\n%b\r\n" % bytes(2**20)] * 33
            answer = await connection.ask(post("Transfer-Encoding: chunked", name), *chunks, b"0\r\n\r\n")
        else:  # It leaves during the upload, or while it waits.
            sent = photo[: self.dice.choice((len(photo) // 2, len(photo)))]
            await connection.send(post(f"Content-Length: {len(photo)}", name), sent)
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


async def find_peak(traffic: Traffic, requests: int) -> float:
    rates = {}
    for clients in (1, 4, 16, 32):
        rates[clients] = await traffic.run(clients, ((number, "good", 0) for number in range(requests)))
    print("Unloaded, answers/s by clients:", {clients: round(rate, 1) for clients, rate in rates.items()})
    return max(rates.values())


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


async def overload(traffic: Traffic, peak: float, requests: int, clients: int) -> dict[str, bool]:
    rate = 2 * peak / MIX["good"][0]  # The good requests alone are twice what the server can answer.
    kinds = traffic.dice.choices(list(MIX), [share for share, _ in MIX.values()], k=requests)
    times = np.random.default_rng(0).exponential(1 / rate, requests).cumsum().tolist()
    memory: list[float] = []
    delays: dict[str, list[float]] = {"/health": [], "/metrics": []}
    red: list[str] = []
    watcher, start = asyncio.create_task(watch(traffic.port, memory, delays, red)), time.monotonic()
    throughput = await traffic.run(clients, zip(range(requests), kinds, times, strict=True))
    seconds = time.monotonic() - start
    watcher.cancel()

    print(f"Overload: {requests} requests from {clients} clients in {seconds:.0f} s")
    for (kind, status), count in sorted(traffic.outcomes.items()):
        print(f"  {kind:26}{status:16}{count:6}")
    print(f"  offered {kinds.count('good') / seconds / peak:.2f} times the peak in good requests")
    print(f"  answered {throughput:.1f}/s, {throughput / peak:.0%} of the peak")
    tenths = np.histogram(traffic.successes, 10, (start, start + seconds))[0] * 10 / seconds
    print(f"  answers/s in each tenth (uneven if other work shares the machine): {tenths.round().astype(int).tolist()}")
    for path, values in delays.items():
        print(f"  {path}: median {np.median(values) * 1e3:.1f} ms, p99 {np.quantile(values, 0.99) * 1e3:.1f} ms")
    # The first fifth is the warm-up. Medians leave out the moments in which a 32 MB upload is held.
    levels = [float(np.median(part)) for part in np.array_split(memory, 10)[2:] if len(part)] or memory
    print(f"  resident MB, median of each tenth after warm-up: {[round(x) for x in levels]}; peak {max(memory):.0f}")
    return {
        "every request got its own, right answer": all(s == "429" or s in MIX[k][1] for k, s in traffic.outcomes),
        "/health stayed green": not red,
        "throughput is at least 85% of the peak": throughput >= 0.85 * peak,
        "memory is flat within 10%": max(levels) <= 1.1 * min(levels),
    }


async def terminate(traffic: Traffic, server: subprocess.Popen[bytes]) -> dict[str, bool]:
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
    print(f"SIGTERM with {in_flight:.0f} of {count} requests in flight: {dict(statuses)}, exit status {exit_status}")
    return {"nothing accepted was lost at SIGTERM": statuses == {"200": count} and exit_status == 0}


async def check(image: Path, requests: int, clients: int, command: list[str], port: int) -> dict[str, bool]:
    with Image.open(image) as original:
        sizes = [(224 + step, (224 + step) * original.height // original.width) for step in range(PHOTOS)]
        traffic = Traffic(port, [encode(original.convert("RGB").resize(size), "JPEG") for size in sizes])
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as server:
        try:
            await asyncio.wait_for(traffic.learn_answers(), HANG_SECONDS)
            found = sum(answer["contact"] is not None for answer in traffic.alone)
            print(f"A hand and an object are found in {found} of the {PHOTOS} sizes of the image")
            peak = await find_peak(traffic, max(32, requests // 40))
            return await overload(traffic, peak, requests, clients) | await terminate(traffic, server)
        finally:
            server.kill()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("image", type=Path, help="a hand holding an object")
    parser.add_argument("--requests", type=int, default=20_000)
    parser.add_argument("--clients", type=int, default=200)
    arguments = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Or a killed run would leave its server behind.
    with socket.create_server((HOST, 0)) as listener:
        port = listener.getsockname()[1]
    command = [sys.executable, "-m", "handhold_app", "serve", "--host", HOST, "--port", str(port)]
    checks = asyncio.run(check(arguments.image, arguments.requests, arguments.clients, command, port))
    for name, passed in checks.items():
        print("pass" if passed else "FAIL", name)
    sys.exit(not all(checks.values()))


if __name__ == "__main__":
    main()
