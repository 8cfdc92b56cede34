"""The life of a prediction: admit, decode, queue, encode. It knows nothing of HTTP."""

import asyncio
import math
import sys
import time
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager
from functools import partial
from typing import Any, Protocol

import numpy as np

from handhold.arrays import Ints
from handhold.errors import ServerError
from handhold.images import Photo, is_quick_to_decode
from handhold.options import AnswerOptions, Options
from handhold.results import ModelInfo, Prediction
from handhold.video.tracker import LocalModel
from handhold_app.engine.answers import encode
from handhold_app.engine.batcher import Batcher
from handhold_app.engine.metrics import Findings, Metrics
from handhold_app.engine.processes import raised
from handhold_app.engine.settings import MAX_BUFFERED_BYTES, MAX_DECODED_PIXELS, Settings
from handhold_app.engine.workers import Reply, Upload, Workers


class Model(LocalModel, Protocol):
    """What the service needs of `handhold.Predictor`. A job is opaque, but for the `Photo` in its `image`."""

    @property
    def info(self) -> ModelInfo: ...
    @property
    def backend(self) -> str: ...
    @property
    def device(self) -> str: ...
    @property
    def precision(self) -> str: ...
    @property
    def hand_faces(self) -> Ints: ...
    def warm_up(self) -> object: ...


class Budget:
    """A count of something scarce that requests hold. For use on one event loop."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.used = 0
        self._released = asyncio.Event()

    @property
    def full(self) -> bool:
        return self.used >= self.limit

    def refuse_if_full(self) -> None:
        if self.full:
            raise ServerError("queue_full", "The queue is full. Try again after the time in Retry-After.")

    @contextmanager
    def hold(self, amount: int = 1) -> Iterator[None]:
        """Count `amount` as used, even beyond the limit: callers use `refuse_if_full` or `room` first."""
        self.used += amount
        try:
            yield
        finally:
            self.used -= amount
            self._released.set()

    async def room(self) -> None:
        while self.full:
            self._released.clear()
            await self._released.wait()


class Service:
    """With `workers`, they run the model in its place, and decode and encode all but the frames of streams."""

    def __init__(self, model: Model, settings: Settings, workers: Workers | None = None) -> None:
        self.model, self._workers = model, workers
        self._runner = runner = workers or model
        self.settings = settings
        self.draining = False
        # Uploads take no place in the queue, or a few slow senders could fill it.
        self._admitted = Budget(settings.max_queue)
        self.open_requests = Budget(sys.maxsize)  # uploading or admitted: what a shutdown waits for
        self.buffered_bytes = Budget(MAX_BUFFERED_BYTES)
        self.streams = Budget(settings.max_streams)
        self._pixels = Budget(MAX_DECODED_PIXELS)
        self._decoder_turn = asyncio.Semaphore(settings.decoders)
        self._decoders = ThreadPoolExecutor(settings.decoders, "handhold-decode")
        self._encoders = ThreadPoolExecutor(settings.decoders, "handhold-encode")
        self.metrics = metrics = Metrics()
        self._batcher: Batcher[Any, Any] = Batcher(
            runner.run,
            warm_up=runner.warm_up,
            probe=self._probe,
            max_batch=settings.max_batch,
            metrics=metrics,
            threads=workers.count if workers else 1,
        )
        info = model.info
        metrics.model.info(
            {"name": info.name, "version": info.version, "backend": model.backend, "device": model.device}
        )
        metrics.capacity.set(settings.max_queue)
        metrics.in_flight.set_function(lambda: self._admitted.used)
        metrics.buffered_bytes.set_function(lambda: self.buffered_bytes.used)
        metrics.streams.set_function(lambda: self.streams.used)
        metrics.queue_depth.set_function(lambda: self._batcher.depth)
        metrics.healthy.set_function(lambda: self._fault is None)
        metrics.ready.set_function(lambda: self._batcher.warm and self._fault is None and not self.draining)

    def start(self) -> None:
        """Begin to warm up, in the background."""
        self._batcher.start()

    def stop(self) -> None:
        self._batcher.stop()
        self._decoders.shutdown(cancel_futures=True)
        self._encoders.shutdown(cancel_futures=True)

    @property
    def _fault(self) -> str | None:
        return self._batcher.fault or (self._workers.fault if self._workers else None)

    @property
    def warming_up(self) -> bool:
        return not self._batcher.warm and self._fault is None

    def check_health(self) -> None:
        if fault := self._fault:
            raise ServerError("unhealthy", f"{fault} Read the server's log, and restart it.")

    def check_ready(self) -> None:
        self.check_health()
        if self.draining:
            raise ServerError("draining", "The server is shutting down. Send the request to another, or try later.")
        if self.warming_up:
            raise ServerError("warming_up", "The model is warming up. Try again when GET /ready answers 200.")

    def check_room(self) -> None:
        self._admitted.refuse_if_full()

    async def predict(self, image: bytes, options: Options, answer: AnswerOptions, depth: bytes | None = None) -> bytes:
        """The encoded answer. Cancelling the call withdraws whatever has not begun to run."""
        if self._workers:
            return await self._ask_worker(Upload(image, depth, options, answer))
        make_job = partial(self.model.prepare, image, depth=depth, **vars(options))
        async with self.predicted(make_job, depth is None and is_quick_to_decode(image)) as (job, prediction):
            return await self._encode(prediction, job.image, answer)

    @asynccontextmanager
    async def predicted(self, make_job: Callable[[], Any], is_quick: bool) -> AsyncIterator[tuple[Any, Prediction]]:
        """The job and its prediction. The request keeps its place and its deadline until the block ends."""
        async with self._admission() as deadline:
            job = await self._prepare(make_job, is_quick)
            with self._pixels.hold(math.prod(job.image.size)):
                prediction = await asyncio.wrap_future(self._batcher.submit(job, deadline))
                self.metrics.count_findings(Findings.of(prediction))
                yield job, prediction

    @asynccontextmanager
    async def _admission(self) -> AsyncIterator[float]:
        """Holds a place in the queue, and gives the deadline by `time.monotonic()`."""
        self.check_room()
        timeout = self.settings.timeout
        try:
            with self._admitted.hold():
                async with asyncio.timeout(timeout):
                    yield time.monotonic() + timeout
        except TimeoutError:
            message = f"No answer was ready within {timeout:g} s. Try again, with fewer requests at once."
            raise ServerError("deadline_exceeded", message) from None

    async def _ask_worker(self, upload: Upload) -> bytes:
        async with self._admission() as deadline:
            reply: Reply = raised(await asyncio.wrap_future(self._batcher.submit(upload, deadline)))
        self.metrics.count_findings(reply.findings)
        for stage, seconds in reply.seconds.items():
            self.metrics.stages[stage].observe(seconds)
        return reply.body

    async def _prepare(self, make_job: Callable[[], Any], is_quick: bool) -> Any:
        def prepare() -> Any:
            with self.metrics.stages["decode"].time():
                return make_job()

        if is_quick and self._admitted.used == 1:  # Nobody else is waiting, and waking a thread would take as long.
            return prepare()
        # A small file can hold 300 MB of pixels, so a full queue of them must wait undecoded.
        async with self._decoder_turn:
            await self._pixels.room()
            return await asyncio.get_running_loop().run_in_executor(self._decoders, prepare)

    async def _encode(self, prediction: Prediction, image: Photo, answer: AnswerOptions) -> bytes:
        def timed() -> bytes:
            with self.metrics.stages["encode"].time():
                return encode(prediction, image, answer)

        if answer.format == "json":  # Quicker than handing it to a thread.
            return timed()
        return await asyncio.get_running_loop().run_in_executor(self._encoders, timed)

    def _probe(self) -> None:
        """Run every stage of the model: naming the hand and the object makes it look for both."""
        grey = np.full((256, 256, 3), 128, np.uint8)
        self._runner.run([self.model.prepare(grey, hand="right", object=next(iter(self.model.objects)))])
