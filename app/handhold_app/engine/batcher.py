"""A queue in front of worker threads. It knows nothing of HTTP or of images."""

import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from handhold.errors import InputError, ServerError
from handhold_app.engine.metrics import Metrics

log = logging.getLogger("handhold_app.batcher")

STALL_SECONDS = 120.0  # in one batch; no sound backend needs this long, even on a busy CPU
PROBE_SECONDS = 5.0  # between tries of a failing backend, so that it can recover without traffic
STOP_SECONDS = 5.0  # that a shutdown waits for the worker, which may be stuck

Job = TypeVar("Job")
Result = TypeVar("Result")


@dataclass(eq=False)
class _Entry(Generic[Job, Result]):
    job: Job
    deadline: float
    queued: float = field(default_factory=time.monotonic)
    future: Future[Result] = field(default_factory=Future)


class Batcher(Generic[Job, Result]):
    """Gives `run` whatever has queued up whenever it is free, so that a lone job never waits for company.

    Each of `threads` calls `run`, with its share of the jobs. `warm_up` is called once, on the first of them.
    `probe` does a piece of work that is known to be good: after a failure it tells a bad job from a broken backend,
    so that no client can turn the service red.
    """

    def __init__(
        self,
        run: Callable[[Sequence[Job]], Sequence[Result]],
        *,
        warm_up: Callable[[], object],
        probe: Callable[[], object],
        max_batch: int,
        metrics: Metrics,
        threads: int = 1,
        stall_seconds: float = STALL_SECONDS,
        probe_seconds: float = PROBE_SECONDS,
    ) -> None:
        self._run, self._warm_up, self._probe = run, warm_up, probe
        self._max_batch, self._metrics = max_batch, metrics
        self._stall_seconds, self._probe_seconds = stall_seconds, probe_seconds
        self._waiting: deque[_Entry[Job, Result]] = deque()
        self._changed = threading.Condition()
        self._stopped = False
        self._failing = False
        self._busy_since: dict[int, float] = {}  # by the number of the thread
        self._batches: list[list[_Entry[Job, Result]]] = [[] for _ in range(threads)]
        self._threads = [
            threading.Thread(target=self._work, args=[number], name="handhold-model", daemon=True)
            for number in range(threads)
        ]
        self.warm = False

    def start(self) -> None:
        self._threads[0].start()

    def stop(self) -> None:
        """Refuse new jobs, and give the worker a moment to finish those that it has."""
        with self._changed:
            self._stopped = True
            self._changed.notify_all()
        end = time.monotonic() + STOP_SECONDS
        for thread in filter(threading.Thread.is_alive, self._threads):
            thread.join(timeout=end - time.monotonic())

    @property
    def depth(self) -> int:
        return len(self._waiting)

    @property
    def fault(self) -> str | None:
        """What is wrong with the worker, if anything."""
        busy_since = min(self._busy_since.copy().values(), default=None)
        if self._stopped:
            return "The model's worker has stopped."
        if busy_since is not None and time.monotonic() - busy_since > self._stall_seconds:
            return "The model's worker is stuck in a batch."
        return "The model's backend keeps failing." if self._failing else None

    def submit(self, job: Job, deadline: float) -> Future[Result]:
        """Queue a job. It never runs once its future is cancelled or `time.monotonic()` has passed `deadline`."""
        entry: _Entry[Job, Result] = _Entry(job, deadline)
        with self._changed:
            if self._stopped:
                raise _worker_gone()
            self._waiting.append(entry)
            self._changed.notify()
        entry.future.add_done_callback(self._withdraw)
        return entry.future

    def _withdraw(self, future: Future[Result]) -> None:
        """Let go of a cancelled job now: behind a slow batch, many could pile up unseen."""
        if future.cancelled():
            with self._changed:
                self._waiting = deque(entry for entry in self._waiting if entry.future is not future)

    def _work(self, number: int) -> None:
        batch = self._batches[number]
        try:
            if number == 0:
                self._warm_up()
                for thread in self._threads[1:]:
                    thread.start()
                self.warm = True
                log.info("ready")
            while self._fill(batch):
                self._busy_since[number] = time.monotonic()
                if batch:
                    self._answer(batch)
                elif self._failing:
                    self._check_backend()
                del self._busy_since[number]
                batch.clear()
        except BaseException:
            log.critical("The model's worker died", exc_info=True)
        finally:
            with self._changed:
                self._stopped = True
                batch += [entry for entry in self._waiting if entry.future.set_running_or_notify_cancel()]
                self._waiting.clear()
            for entry in batch:
                if not entry.future.done():
                    entry.future.set_exception(_worker_gone())

    def _fill(self, batch: list[_Entry[Job, Result]]) -> bool:
        """Wait for live jobs and move them into `batch`. False once the queue is stopped and empty."""
        with self._changed:
            self._changed.wait_for(
                lambda: self._waiting or self._stopped, self._probe_seconds if self._failing else None
            )
            now = time.monotonic()
            share = math.ceil((len(self._waiting) + sum(map(len, self._batches))) / len(self._batches))
            while self._waiting and len(batch) < min(share, self._max_batch):
                entry = self._waiting.popleft()
                if entry.future.set_running_or_notify_cancel() and not self._expire(entry):
                    self._metrics.stages["queue"].observe(now - entry.queued)
                    batch.append(entry)
            if self._waiting:
                self._changed.notify()
            return bool(batch) or not self._stopped

    def _answer(self, batch: Sequence[_Entry[Job, Result]]) -> None:
        self._metrics.batch_size.observe(len(batch))
        try:
            with self._metrics.stages["model"].time():
                answers = list(zip(batch, self._run([entry.job for entry in batch]), strict=True))
        except Exception as error:
            self._isolate(batch, error)
        else:
            self._failing = False
            for entry, result in answers:
                entry.future.set_result(result)

    def _isolate(self, batch: Sequence[_Entry[Job, Result]], error: Exception) -> None:
        """Find the job at fault by running each alone."""
        if len(batch) > 1:
            log.warning("A batch of %d failed with %s; running each request alone", len(batch), type(error).__name__)
            for entry in batch:
                if not self._expire(entry):
                    self._answer([entry])
            return
        if not isinstance(error, InputError):
            self._check_backend()
        batch[0].future.set_exception(error)

    def _check_backend(self) -> None:
        try:
            self._probe()
        except Exception:
            log.exception("The backend fails on a known good input")
            self._failing = True
        else:
            self._failing = False

    @staticmethod
    def _expire(entry: _Entry[Job, Result]) -> bool:
        if time.monotonic() < entry.deadline:
            return False
        entry.future.set_exception(TimeoutError())
        return True


def _worker_gone() -> ServerError:
    return ServerError("unhealthy", "The model's worker has stopped. Restart the server.")
