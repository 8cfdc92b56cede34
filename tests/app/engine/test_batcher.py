import threading
import time

import pytest

from handhold.errors import InputError, ServerError
from handhold_app.engine.batcher import Batcher
from handhold_app.engine.metrics import Metrics
from support.serving import wait_for


class Doubler:
    """Doubles numbers and raises exceptions. It blocks in every batch until `gate` is set."""

    def __init__(self, **settings):
        self.batches, self.gate, self.broken = [], threading.Event(), False
        settings = {"warm_up": lambda: None, "probe": self.probe, "max_batch": 3, "probe_seconds": 0.01} | settings
        self.batcher = Batcher(self.run, metrics=Metrics(), **settings)
        self.batcher.start()

    def probe(self):
        if self.broken:
            raise RuntimeError("the card fell off the bus")

    def run(self, jobs):
        self.batches.append(jobs)
        self.gate.wait()
        self.probe()
        for job in jobs:
            if isinstance(job, BaseException):
                raise job
        return [2 * job for job in jobs if job != "lost"]

    def submit(self, job, seconds=60):
        return self.batcher.submit(job, time.monotonic() + seconds)

    def occupy(self):
        future = self.submit(0)
        wait_for(lambda: self.batches)
        return future


@pytest.fixture
def model(request):
    model = Doubler(**getattr(request, "param", {}))
    yield model
    model.gate.set()
    model.batcher.stop()


def test_a_lone_job_runs_at_once_and_the_rest_batch_while_the_model_is_busy(model):
    futures = [model.occupy(), *map(model.submit, range(1, 6))]
    assert model.batcher.depth == 5
    model.gate.set()
    assert [future.result(60) for future in futures] == [0, 2, 4, 6, 8, 10]
    assert model.batches == [[0], [1, 2, 3], [4, 5]]


def test_expired_and_cancelled_jobs_neither_run_nor_take_a_place(model):
    running = model.occupy()
    expired, cancelled = model.submit(1, seconds=0), model.submit(2)
    live = [model.submit(job) for job in (3, 4, 5)]
    assert cancelled.cancel() and not running.cancel()
    model.gate.set()
    assert [future.result(60) for future in live] == [6, 8, 10]
    assert isinstance(expired.exception(), TimeoutError)
    assert model.batches == [[0], [3, 4, 5]]


@pytest.mark.parametrize("bad", [RuntimeError("bug"), InputError("invalid_option", "no"), "lost"])
def test_one_fault_fails_no_other_job(model, bad):
    model.occupy()
    first, faulty, last = map(model.submit, (1, bad, 3))
    model.gate.set()
    assert (first.result(60), last.result(60)) == (2, 6)
    assert faulty.exception() is bad or (bad == "lost" and isinstance(faulty.exception(), ValueError))


def test_bad_jobs_cannot_turn_a_sound_backend_red(model):
    model.gate.set()
    for _ in range(20):
        assert model.submit(RuntimeError()).exception(60)
        assert model.batcher.fault is None


def test_a_failing_backend_is_a_fault_until_it_recovers_without_traffic(model):
    model.gate.set()
    model.broken = True
    assert model.submit(1).exception(60)
    assert "keeps failing" in model.batcher.fault
    model.broken = False
    wait_for(lambda: model.batcher.fault is None)


def test_a_dead_worker_is_a_fault_and_leaves_nobody_waiting(model):
    model.occupy()
    futures = [model.submit(job) for job in (SystemExit(), 1, 2, 3, 4)]
    model.gate.set()
    assert [future.exception(60).code for future in futures] == ["unhealthy"] * 5
    assert "stopped" in model.batcher.fault
    with pytest.raises(ServerError):
        model.submit(5)


@pytest.mark.parametrize("model", [{"warm_up": lambda: 1 / 0}], indirect=True)
def test_a_failed_warm_up_is_a_fault(model):
    assert "stopped" in wait_for(lambda: model.batcher.fault)
    assert not model.batcher.warm


@pytest.mark.parametrize("model", [{"stall_seconds": 0.01}], indirect=True)
def test_a_stuck_worker_is_a_fault(model):
    model.occupy()
    assert "stuck" in wait_for(lambda: model.batcher.fault)
    model.gate.set()
    wait_for(lambda: model.batcher.fault is None)


@pytest.mark.parametrize("model", [{"threads": 2, "max_batch": 16}], indirect=True)
def test_threads_run_at_once_and_each_takes_only_its_share(model):
    first = [model.occupy(), model.submit(1)]
    wait_for(lambda: len(model.batches) == 2)
    rest = [model.submit(number) for number in range(2, 10)]
    model.gate.set()
    assert [future.result(60) for future in first + rest] == list(range(0, 20, 2))
    assert 1 < max(map(len, model.batches)) <= 5
