"""Worker processes, for a GPU. Each decodes, runs the pipeline and encodes, and asks `card` for the graphs.

That work takes a core far longer than the graphs take a card, and Python gives one process only one core for it.
"""

import gc
import logging
import math
import os
import queue
import shutil
import time
from collections.abc import Sequence
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import cv2

from handhold import Predictor
from handhold.errors import InputError
from handhold.options import AnswerOptions, Options
from handhold.predictor import Job
from handhold.results import Prediction
from handhold_app.engine.answers import encode
from handhold_app.engine.card import Card, Memory, RemoteBackend
from handhold_app.engine.metrics import Findings
from handhold_app.engine.processes import Child, attempt
from handhold_app.engine.settings import MAX_DECODED_PIXELS, Settings

log = logging.getLogger("handhold_app.workers")

RESERVED_CORES = 2  # one for HTTP, and one for the card's process
LEAST_WORKERS, MOST_WORKERS = 2, 14  # by default. One gains nothing, and HTTP's one core cannot feed more than these.
GROUP_PIXELS = MAX_DECODED_PIXELS // MOST_WORKERS  # once a worker holds this many, it decodes no more


class Upload(NamedTuple):
    """A whole request, still encoded."""

    image: bytes
    depth: bytes | None
    options: Options
    answer: AnswerOptions


class Reply(NamedTuple):
    body: bytes
    findings: Findings
    seconds: dict[str, float]  # by stage


def _default_count(settings: Settings) -> int:
    """Whether the backend can really use the card shows only once it has loaded."""
    count = min(cv2.getNumberOfCPUs() - RESERVED_CORES, MOST_WORKERS)  # OpenCV's count heeds a container's quota
    may_have_card = settings.device == "cuda" or (settings.device == "auto" and shutil.which("nvidia-smi"))
    return count if may_have_card and count >= LEAST_WORKERS else 0


def start_workers(settings: Settings) -> "Workers | None":
    """None if the server had better run the model itself."""
    count = _default_count(settings) if settings.workers is None else settings.workers
    if not count:
        return None
    workers = Workers(settings, count)
    if settings.workers is None and workers.model.device != "cuda":
        workers.close()
        return None
    return workers


class Workers:
    """`count` workers and the card's process. `model` is for this process, and asks the card as they do."""

    def __init__(self, settings: Settings, count: int) -> None:
        self.count, self._settings, self._closed = count, settings, False
        os.environ["OPENBLAS_NUM_THREADS"] = "1"  # Each worker has one core. NumPy reads this as it is imported.
        self._card = Card(settings, count + 1)
        self._children: list[Child] = []
        self._idle: queue.LifoQueue[int] = queue.LifoQueue()  # The last one used has the warmest caches.
        try:
            self._children.extend(map(self._start, range(count)))
            self._card.wait_until_loaded()
            self.model = Predictor(settings.model, RemoteBackend(*self._card.connect(count)), mano=settings.mano)
        except BaseException:
            self.close()
            raise

    @property
    def fault(self) -> str | None:
        return "The process that runs the networks has stopped." if self._card.child.has_ended else None

    def warm_up(self) -> None:
        for place, child in enumerate(self._children):
            child.receive()
            self._idle.put(place)

    def run(self, tasks: Sequence[Upload | Job]) -> list[Reply | InputError | Prediction]:
        """Runs on an idle worker. An `Upload` gives a `Reply` or an `InputError`, and a `Job` a `Prediction`."""
        place = self._idle.get()
        try:
            child = self._living(place)
            try:
                child.connection.send(tasks)
                return list(child.receive())
            except (EOFError, OSError) as error:
                child.kill()
                raise RuntimeError(f"A worker died, with exit code {child.process.exitcode}.") from error
        finally:
            self._idle.put(place)

    def close(self) -> None:
        self._closed = True
        for child in (*self._children, self._card.child):
            child.kill()

    def _start(self, place: int) -> Child:
        connection, memory = self._card.connect(place)
        with connection:
            return Child(_work, self._settings, connection, memory)

    def _living(self, place: int) -> Child:
        if self._children[place].has_ended and not self._closed:
            log.warning("A worker has died; starting another")
            self._children[place] = self._start(place)
            self._children[place].receive()
        return self._children[place]


def _work(server: Connection, settings: Settings, card: Connection, memory: Memory) -> None:
    cv2.setNumThreads(1)
    model = Predictor(settings.model, RemoteBackend(card, memory), mano=settings.mano)
    model.warm_up()
    gc.freeze()
    server.send("ready")
    while True:
        server.send(attempt(_answer, model, server.recv()))


def _answer(model: Predictor, tasks: Sequence[Upload | Job]) -> list[Any]:
    """Run `tasks` together, or in several groups if their pixels would be too many to hold at once."""
    results: dict[int, Any] = {}
    jobs: dict[int, Job] = {}
    seconds: dict[int, float] = {}  # that decoding took
    for row, task in enumerate(tasks):
        start = time.perf_counter()
        try:
            jobs[row] = _job(model, task)
        except InputError as error:
            results[row] = error
        seconds[row] = time.perf_counter() - start
        if row == len(tasks) - 1 or sum(math.prod(job.image.size) for job in jobs.values()) >= GROUP_PIXELS:
            for (done, job), prediction in zip(jobs.items(), model.run(list(jobs.values())), strict=True):
                results[done] = _finished(tasks[done], job, prediction, seconds[done])
            jobs.clear()
    return [results[row] for row in range(len(tasks))]


def _job(model: Predictor, task: Upload | Job) -> Job:
    return task if isinstance(task, Job) else model.prepare(task.image, depth=task.depth, **vars(task.options))


def _finished(task: Upload | Job, job: Job, prediction: Prediction, decode_seconds: float) -> Reply | Prediction:
    if isinstance(task, Job):
        return prediction
    start = time.perf_counter()
    body = encode(prediction, job.image, task.answer)
    return Reply(body, Findings.of(prediction), {"decode": decode_seconds, "encode": time.perf_counter() - start})
