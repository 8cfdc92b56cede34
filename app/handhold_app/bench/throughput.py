"""Requests a second with 32 clients, beside the predictor in process and behind LitServe."""

import asyncio
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np

from handhold import ModelError, Predictor
from handhold.bundle.manifest import Bundle
from handhold.markdown import markdown
from handhold.video import batches
from handhold_app.bench.harness import Connection, handhold_server, post_head, serving

CLIENTS, ROUNDS = 32, 9  # single rounds differ by more than the servers do
NO_OP_REPEATS = 10  # a round without a model would be too short to time
LITSERVE = ((1, 1, 0), (2, 1, 0), (1, 8, 0), (2, 8, 0), (1, 8, 1), (2, 1, 1))  # workers, batch size, fast queue
_FORM = "Content-Type: multipart/form-data; boundary=handhold-bench"


def _in_process(predictor: Predictor, size: int, images: Sequence[bytes]) -> None:
    for batch in batches(images, size):
        predictor.run([predictor.prepare(image) for image in batch])


def _over_http(port: int, form: bool, images: Sequence[bytes]) -> None:
    """LitServe reads only JSON and forms, and a form is the quicker."""
    start = b'--handhold-bench\r\nContent-Disposition: form-data; name="image"; filename="a"\r\n\r\n'
    bodies = iter([start + image + b"\r\n--handhold-bench--\r\n" if form else image for image in images])

    async def client() -> None:
        connection = Connection(port)
        for body in bodies:
            answer = await connection.ask(post_head(f"{_FORM}\r\n" * form + f"Content-Length: {len(body)}", "-"), body)
            if answer.status != "200":
                raise ModelError(f"A server answered {answer.status}: {answer.body[:200]!r}")
        connection.close()

    async def clients() -> None:
        await asyncio.gather(*(client() for _ in range(CLIENTS)))

    asyncio.run(clients())


def _rate(work: Callable[[Sequence[bytes]], None], images: Sequence[bytes]) -> float:
    start = time.perf_counter()
    work(images)
    return len(images) / (time.perf_counter() - start)


def _table(title: str, entries: dict[str, Callable[[Sequence[bytes]], None]], images: Sequence[bytes]) -> str:
    rounds = [[_rate(work, images) for work in entries.values()] for _ in range(ROUNDS)]
    rates = np.median(rounds, axis=0)
    rows = [
        (name, len(images), f"{rate:.0f}", f"{rate / rates[0]:.2f}") for name, rate in zip(entries, rates, strict=True)
    ]
    return markdown([title, "n", "Requests a second", "Ratio"], rows)


def throughput(bundle: Bundle, paths: Sequence[Path], litserve: bool) -> Iterator[str]:
    """Each figure is the median of `ROUNDS`. Of several settings, the best in a first round is the one shown."""
    images, predictor = [path.read_bytes() for path in paths], Predictor(bundle.folder, device="cpu")

    def peer(model: object, settings: tuple[int, ...], stack: ExitStack) -> Callable[[Sequence[bytes]], None]:
        served = serving("handhold_app.bench.litserve_peer", model, *settings, probe="/health")
        work = partial(_over_http, stack.enter_context(served).port, True)
        work(images[:CLIENTS])
        return work

    def best_peer(model: object, load: Sequence[bytes], stack: ExitStack) -> dict[str, Callable[..., None]]:
        def trial(settings: tuple[int, ...]) -> float:
            with ExitStack() as brief:
                return _rate(peer(model, settings, brief), load)

        workers, size, fast = best = max(LITSERVE, key=trial)
        return {f"LitServe, {workers} workers, batches of {size}{', fast queue' * fast}": peer(model, best, stack)}

    with ExitStack() as stack:
        _in_process(predictor, 8, images)
        size = max((1, 4, 8, 16, 32), key=lambda size: _rate(partial(_in_process, predictor, size), images))
        entries: dict[str, Callable[..., None]] = {
            f"In process, batches of {size}": partial(_in_process, predictor, size),
            "handhold serve": partial(_over_http, stack.enter_context(handhold_server(bundle.folder)).port, False),
        }
        yield _table("With the model", entries | (best_peer(bundle.folder, images, stack) if litserve else {}), images)
    with ExitStack() as stack:
        load, port = images * NO_OP_REPEATS, stack.enter_context(serving("handhold_app.bench.no_op")).port
        entries = {"handhold serve": partial(_over_http, port, False)}
        yield _table("With a no-op", entries | (best_peer("no-op", load, stack) if litserve else {}), load)
