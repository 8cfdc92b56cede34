"""`handhold serve --workers`, with the CPU in the card's place."""

import json
import multiprocessing
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from multiprocessing import Pipe
from pathlib import Path

import numpy as np
import pytest
from websockets.sync.client import connect

from handhold import ModelError, Predictor
from handhold.images import load_image
from handhold_app.engine import workers
from handhold_app.engine.card import Channel, _serve
from handhold_app.engine.processes import Child
from handhold_app.engine.settings import Settings
from support.example import EXAMPLE
from support.serving import Client, encode, free_port, process, refusal, wait_for


def test_arrays_cross_a_channel_whether_or_not_they_fit_its_memory():
    memory = bytearray(1000)
    here, there = (Channel(end, memory) for end in Pipe())
    sent = [np.arange(100.0), np.arange(300.0), np.arange(6, dtype=np.uint8).reshape(2, 3).T, np.array(7)]
    here.send(sent)
    received = there.receive(copy=True)
    assert any(memory)
    there.send([np.zeros(120)])
    for one, other in zip(sent, received, strict=True):
        np.testing.assert_array_equal(one, other, strict=True)


@pytest.mark.parametrize(
    ("device", "cores", "count"), [("cuda", 8, 6), ("cuda", 64, 14), ("cuda", 3, 0), ("cpu", 8, 0)]
)
def test_workers_are_the_default_with_a_card_and_enough_cores(monkeypatch, device, cores, count):
    monkeypatch.setattr("cv2.getNumberOfCPUs", lambda: cores)
    assert workers._default_count(Settings(device=device)) == count


@pytest.mark.slow
def test_a_model_that_does_not_load_is_an_error_of_the_server(tmp_path, monkeypatch):
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")  # so that it is restored
    with pytest.raises(ModelError, match="Cannot read the model"):
        workers.start_workers(Settings(model=tmp_path, workers=1))


def test_a_child_has_ended_even_if_another_thread_reaps_it():
    child = Child(_serve, Settings(model="missing"), [])
    assert not child.has_ended
    child.process.kill()
    os.waitpid(child.process.pid, 0)
    assert child.has_ended
    multiprocessing.process._children.discard(child.process)  # or it would be signalled at exit


def children(server):
    """The card's process, and then the workers."""
    pids = sorted(
        int(pid) for path in Path(f"/proc/{server.pid}/task").glob("*/children") for pid in path.read_text().split()
    )
    return [pid for pid in pids if b"spawn_main" in Path(f"/proc/{pid}/cmdline").read_bytes()]


def has_ended(pid):
    status = Path(f"/proc/{pid}/status").read_text()
    return "(zombie)" in status and "Threads:\t1\n" in status


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_workers_answer_as_one_process_does_outlive_a_death_and_end_with_the_server(tmp_path):
    images = [encode(load_image(EXAMPLE)[shift:, shift:]) for shift in (0, 4, 8, 12)]
    expected, port = Predictor(device="cpu").predict(images), free_port()
    command = [sys.executable, "-m", "handhold_app", "serve", "--device=cpu", "--workers=2", f"--port={port}"]
    with process(command, tmp_path / "log") as server, Client(port) as client, ThreadPoolExecutor(5) as senders:

        def check_answers():
            damaged, *answers = senders.map(
                lambda body: client.post("/predict", content=body), [images[0][:99], *images]
            )
            assert refusal(damaged) == (422, "damaged_image", "image")
            for answer, exact in zip(answers, expected, strict=True):
                np.testing.assert_allclose(answer.json()["hand"]["joints"], exact.hand.joints, atol=1e-4)

        client.wait_until_ready()
        check_answers()
        assert (
            client.metric("handhold_hands_total") == client.metric("handhold_stage_seconds_count", stage="decode") == 4
        )
        assert client.post("/predict?format=glb", content=images[0]).content.startswith(b"glTF")
        with connect(f"ws://127.0.0.1:{port}/track", proxy=None) as stream:
            for image in images[:2]:
                stream.send(image)
                assert json.loads(stream.recv(60))["hand"]["side"] == expected[0].hand.side

        card, *first = children(server)
        for pid in first:
            os.kill(pid, signal.SIGKILL)
        wait_for(lambda: all(map(has_ended, first)))
        check_answers()
        assert client.get("/health").is_success

        _, *second = children(server)
        os.kill(card, signal.SIGKILL)
        wait_for(lambda: client.get("/health").status_code == 503)
        server.terminate()
        assert server.wait(60) == 0 and second and not any(Path(f"/proc/{pid}").exists() for pid in second)
