"""The queue as a client meets it, through a real server around a model that the test holds still."""

import json
import signal
import sys

import pytest

from support import fake_predictor
from support.fake_predictor import POISON_DEPTH, fingerprint
from support.serving import Client, encode, free_port, noise, process, read_answer, refusal, wait_for


def send(client, width, query=""):
    return client.begin_post(encode(noise(width)), query=query)


def occupy(client, fake):
    fake.gate.clear()
    connection = send(client, 10)
    wait_for(lambda: fake.batches)
    return connection


def answer(connection):
    with connection:
        return read_answer(connection)


def test_each_answer_of_a_batch_goes_to_its_own_request(serve_fake, fake):
    client = serve_fake(max_batch=4)
    connections = {10: occupy(client, fake)} | {width: send(client, width) for width in range(11, 17)}
    wait_for(lambda: client.metric("handhold_queue_depth") == 6)
    fake.gate.set()
    for width, connection in connections.items():
        assert answer(connection).json()["hand"]["confidence"] == fingerprint(noise(width))
    assert [len(batch) for batch in fake.batches] == [1, 4, 2]
    assert (client.metric("handhold_batch_size_count"), client.metric("handhold_batch_size_sum")) == (3, 7)


def test_a_full_queue_refuses_before_reading_or_decoding_and_probes_still_answer(serve_fake, fake):
    client = serve_fake(max_queue=2)
    late = client.begin_post(b"x", length=2)  # It begins while there is room, and ends when there is none.
    wait_for(lambda: client.metric("handhold_buffered_bytes"))
    accepted = [occupy(client, fake), send(client, 11)]
    wait_for(lambda: client.metric("handhold_queue_depth") == 1)
    late.sendall(b"x")
    for refused in (client.predict(), answer(client.begin_post(b"", length=1000)), answer(late)):
        assert refusal(refused) == (429, "queue_full", None)
        assert int(refused.headers["retry-after"]) >= 1
    assert fake.decoded == 2
    assert client.get("/health").is_success and client.get("/ready").is_success
    assert client.metric("handhold_dropped_total", reason="queue_full") == 3
    fake.gate.set()
    assert [answer(connection).status_code for connection in accepted] == [200, 200]
    assert client.predict().is_success


def test_expired_work_gets_504_and_never_runs(serve_fake, fake):
    client = serve_fake(timeout=1)
    first = occupy(client, fake)
    assert refusal(client.predict(11)) == refusal(answer(first)) == (504, "deadline_exceeded", None)
    fake.gate.set()
    wait_for(lambda: client.predict(12).is_success)
    assert fake.batches[:2] == [[10], [12]]


def test_abandoned_work_frees_its_place_and_never_runs(serve_fake, fake):
    client = serve_fake()
    running, queued = occupy(client, fake), send(client, 11)
    wait_for(lambda: client.metric("handhold_queue_depth") == 1)
    for connection in (running, queued, client.begin_post(b"half", length=8)):
        connection.close()
    wait_for(lambda: client.metric("handhold_dropped_total", reason="abandoned") == 3)
    assert client.metric("handhold_in_flight") == client.metric("handhold_queue_depth") == 0
    fake.gate.set()
    assert client.predict(12).is_success
    assert fake.batches == [[10], [12]]


def test_a_crash_gets_the_contracts_500_and_spares_its_batch(serve_fake, fake):
    client = serve_fake()
    connections = [occupy(client, fake), send(client, 11), send(client, 12, f"wrist_depth={POISON_DEPTH}")]
    wait_for(lambda: client.metric("handhold_queue_depth") == 2)
    fake.gate.set()
    first, second, poisoned = map(answer, connections)
    assert first.is_success and second.is_success
    assert refusal(poisoned) == (500, "internal_error", None)
    assert poisoned.headers["x-request-id"] in poisoned.text and "poisoned" not in poisoned.text
    assert client.get("/health").is_success


def test_a_failing_backend_turns_health_red(serve_fake, fake):
    client = serve_fake()
    fake.error = RuntimeError("CUDA error")
    assert client.predict().status_code == 500
    for response in (client.get("/health"), client.get("/ready"), client.predict()):
        assert refusal(response) == (503, "unhealthy", None)
    assert client.metric("handhold_healthy") == 0


def test_while_warming_up_it_is_alive_but_not_ready(serve_fake, fake):
    fake.gate.clear()
    client = serve_fake()
    assert client.get("/health").json() == {"status": "ok"}
    assert refusal(client.get("/ready")) == refusal(client.predict()) == (503, "warming_up", None)
    fake.gate.set()
    client.wait_until_ready()


def test_images_wait_undecoded_while_too_many_pixels_wait_for_the_model(serve_fake, fake, monkeypatch):
    monkeypatch.setattr("handhold_app.engine.service.MAX_DECODED_PIXELS", 100)
    client = serve_fake()
    connections = [occupy(client, fake), send(client, 11), send(client, 12), send(client, 13)]
    wait_for(lambda: client.metric("handhold_in_flight") == 4)
    assert fake.decoded == 1
    fake.gate.set()
    assert [answer(connection).status_code for connection in connections] == [200] * 4


@pytest.mark.slow
def test_sigterm_finishes_accepted_work_and_refuses_the_rest(tmp_path):
    port, log, image = free_port(), tmp_path / "log", encode(noise())
    with process([sys.executable, fake_predictor.__file__, str(port), "0.05"], log) as server, Client(port) as client:
        client.wait_until_ready()
        uploading = client.begin_post(image[:100], length=len(image))  # It keeps the server draining.
        queued = [send(client, width) for width in range(10, 15)]
        wait_for(lambda: client.metric("handhold_stage_seconds_count", stage="upload") == 5)
        server.send_signal(signal.SIGTERM)
        wait_for(lambda: client.get("/ready").status_code == 503)
        assert refusal(client.predict()) == (503, "draining", None)
        assert client.get("/health").is_success
        uploading.sendall(image[100:])
        assert [answer(connection).status_code for connection in (*queued, uploading)] == [200] * 6
        assert server.wait(60) == 0
    assert {json.loads(line)["level"] for line in log.read_text().splitlines()} == {"info"}
