"""The life of a prediction: admit, decode, queue, encode. It knows nothing of HTTP."""

import asyncio
import math
import sys
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol

import numpy as np

from handhold.arrays import Pixels
from handhold.bundle.templates import Template
from handhold.images import Photo
from handhold.options import Options
from handhold.results import ModelInfo, Prediction
from handhold_app.engine.batcher import Batcher
from handhold_app.engine.budget import Budget
from handhold_app.engine.errors import ServiceError, queue_full
from handhold_app.engine.metrics import Metrics
from handhold_app.engine.settings import Settings
from handhold_app.http.presentation import Presentation


class Model(Protocol):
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
    def objects(self) -> Mapping[str, Template]: ...
    def warm_up(self) -> object: ...
    def prepare(self, image: bytes | Pixels, **options: Any) -> Any: ...
    def run(self, jobs: Sequence[Any], /) -> Sequence[Prediction]: ...


class Service:
    def __init__(self, model: Model, settings: Settings) -> None:
        self.model = model
        self.settings = settings
        self.draining = False
        # Uploads take no place in the queue, or a few slow senders could fill it.
        self._admitted = Budget(settings.max_queue)
        self.open_requests = Budget(sys.maxsize)  # uploading or admitted: what a shutdown waits for
        self.buffered_bytes = Budget(settings.max_buffered_bytes)
        self._pixels = Budget(settings.max_decoded_pixels)
        self._decoder_turn = asyncio.Semaphore(settings.decoders)
        self._decoders = ThreadPoolExecutor(settings.decoders, "handhold-decode")
        self._encoders = ThreadPoolExecutor(settings.decoders, "handhold-encode")
        self.metrics = metrics = Metrics()
        self._batcher: Batcher[Any, Prediction] = Batcher(
            model.run, warm_up=model.warm_up, probe=self._probe, max_batch=settings.max_batch, metrics=metrics
        )
        info = model.info
        metrics.model.info(
            {"name": info.name, "version": info.version, "backend": model.backend, "device": model.device}
        )
        metrics.capacity.set(settings.max_queue)
        metrics.in_flight.set_function(lambda: self._admitted.used)
        metrics.buffered_bytes.set_function(lambda: self.buffered_bytes.used)
        metrics.queue_depth.set_function(lambda: self._batcher.depth)
        metrics.healthy.set_function(lambda: self._batcher.fault is None)
        metrics.ready.set_function(lambda: self._batcher.warm and self._batcher.fault is None and not self.draining)

    def start(self) -> None:
        """Begin to warm up, in the background."""
        self._batcher.start()

    def stop(self) -> None:
        self._batcher.stop()
        self._decoders.shutdown(cancel_futures=True)
        self._encoders.shutdown(cancel_futures=True)

    @property
    def warming_up(self) -> bool:
        return not self._batcher.warm and self._batcher.fault is None

    def check_health(self) -> None:
        if fault := self._batcher.fault:
            raise ServiceError("unhealthy", f"{fault} Read the server's log, and restart it.")

    def check_ready(self) -> None:
        self.check_health()
        if self.draining:
            raise ServiceError("draining", "The server is shutting down. Send the request to another, or try later.")
        if self.warming_up:
            raise ServiceError("warming_up", "The model is warming up. Try again when GET /ready answers 200.")

    def check_room(self) -> None:
        if self._admitted.full:
            raise queue_full()

    async def predict(self, image: bytes, options: Options, presentation: Presentation) -> bytes:
        """The encoded answer. Cancelling the call withdraws whatever has not begun to run."""
        self.check_room()
        timeout = self.settings.timeout
        deadline = time.monotonic() + timeout
        try:
            with self._admitted.hold():
                async with asyncio.timeout(timeout):
                    job = await self._prepare(image, options)
                    with self._pixels.hold(math.prod(job.image.size)):
                        prediction = await asyncio.wrap_future(self._batcher.submit(job, deadline))
                        self.metrics.count_findings(prediction)
                        return await self._encode(prediction, job.image, presentation)
        except TimeoutError:
            message = f"No answer was ready within {timeout:g} s. Try again, with fewer requests at once."
            raise ServiceError("deadline_exceeded", message) from None

    async def _prepare(self, image: bytes, options: Options) -> Any:
        def prepare() -> Any:
            with self.metrics.stages["decode"].time():
                return self.model.prepare(image, **vars(options))

        # A small file can hold 300 MB of pixels, so a full queue of them must wait undecoded.
        async with self._decoder_turn:
            await self._pixels.room()
            return await asyncio.get_running_loop().run_in_executor(self._decoders, prepare)

    async def _encode(self, prediction: Prediction, image: Photo, presentation: Presentation) -> bytes:
        def encode() -> bytes:
            with self.metrics.stages["encode"].time():
                return presentation.encode(prediction, image)

        if presentation.format == "json":  # Quicker than handing it to a thread.
            return encode()
        return await asyncio.get_running_loop().run_in_executor(self._encoders, encode)

    def _probe(self) -> None:
        """Run every stage of the model: naming the hand and the object makes it look for both."""
        grey = np.full((256, 256, 3), 128, np.uint8)
        self.model.run([self.model.prepare(grey, hand="right", object=next(iter(self.model.objects)))])
