"""One camera's frames on their way through the service. It knows nothing of WebSockets."""

import asyncio
import time
from functools import partial
from typing import NamedTuple

from handhold.images import is_quick_to_decode
from handhold.options import Options
from handhold.timeline import TrackedPrediction
from handhold.video.tracker import Tracker
from handhold_app.engine.service import Service

CLOCK_STEP = 1e-6  # seconds between frames that arrive together


class Frame(NamedTuple):
    number: int  # from 0; skipped frames count too
    time: float  # seconds from the first frame
    image: bytes


class Stream:
    """Only the newest frame waits, so a sender that is quicker than the model builds no backlog. For one event loop.

    Frames are spaced evenly at `fps`, or else by their arrival.
    """

    def __init__(self, service: Service, options: Options, fps: float | None) -> None:
        self._service, self._tracker, self._fps = service, Tracker(service.model, **vars(options)), fps
        self._waiting: asyncio.Queue[Frame] = asyncio.Queue(1)
        self._count, self._start, self._time = 0, 0.0, -CLOCK_STEP

    def offer(self, image: bytes) -> None:
        now = time.monotonic()
        self._start = self._start if self._count else now
        self._time = self._count / self._fps if self._fps else max(now - self._start, self._time + CLOCK_STEP)
        if self._waiting.full():
            self._waiting.get_nowait()
            self._service.metrics.skipped_frames.inc()
        self._waiting.put_nowait(Frame(self._count, self._time, image))
        self._count += 1

    async def next_frame(self) -> Frame:
        return await self._waiting.get()

    async def track(self, frame: Frame) -> TrackedPrediction:
        """Runs in the same batches as any request, under the same limits. After an error the stream can go on."""
        service = self._service
        service.check_ready()
        with service.open_requests.hold(), service.buffered_bytes.hold(len(frame.image)):
            make_job = partial(self._tracker.prepare, frame.image, frame.time)
            async with service.predicted(make_job, is_quick_to_decode(frame.image)) as (_, answer):
                with service.metrics.stages["smooth"].time():  # Quicker than handing it to a thread.
                    return self._tracker.finish(answer, frame.time)
