"""`WS /track`, on a real server."""

import base64
import json

import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from handhold import Predictor
from handhold.formats import from_dict
from support.example import EXAMPLE
from support.fake_predictor import POISON_DEPTH
from support.serving import encode, noise, server_thread, wait_for
from support.shipped import shipped_backend


def stream(client, query="object=none&mesh=false", **arguments):
    return connect(f"ws://127.0.0.1:{client.port}/track?{query}", proxy=None, **arguments)


def ask(socket, message=None):
    socket.send(encode(noise()) if message is None else message)
    return json.loads(socket.recv(60))


def ending(socket):
    """The code of the last message's error, and of the closing."""
    code = json.loads(socket.recv(60))["error"]["code"]
    with pytest.raises(ConnectionClosed):
        socket.recv(60)
    return code, socket.close_code


def test_a_bad_frame_gets_an_error_and_the_stream_goes_on(serve_fake):
    client = serve_fake()
    with stream(client, "hand=left&object=none&mesh=false&fps=30") as socket:
        first, *errors, last = (ask(socket, message) for message in (None, b"no image", "text", None))
    assert [answer["frame"] for answer in (first, *errors, last)] == [0, 1, 2, 3]
    assert [answer["error"]["code"] for answer in errors] == ["unsupported_image", "empty_image"]
    assert (last["hand"]["id"], last["hand"]["side"], last["events"]) == (1, "left", [])
    assert "vertices" not in last["hand"]
    assert client.metric("handhold_requests_total", route="/track", status="200") == 2
    assert client.metric("handhold_requests_total", route="/track", status="415") == 1


def test_a_stream_that_crashes_the_model_harms_no_other(serve_fake):
    client = serve_fake()
    with stream(client, f"wrist_depth={POISON_DEPTH}") as poisoned, stream(client) as sound:
        assert [ask(poisoned)["error"]["code"] for _ in range(2)] == ["internal_error"] * 2
        assert ask(sound)["hand"]["id"] == 1


def test_a_quick_sender_gets_the_newest_frame_in_a_batch_with_other_requests(serve_fake, fake):
    client = serve_fake()
    fake.gate.clear()
    with stream(client) as first, stream(client) as second, client.begin_post(encode(noise(20))):
        wait_for(lambda: fake.batches)
        first.send(encode(noise(30)))
        wait_for(lambda: client.metric("handhold_queue_depth") == 1)
        second.send(encode(noise(40)))
        for width in range(31, 36):
            first.send(encode(noise(width)))
        wait_for(lambda: client.metric("handhold_skipped_frames_total") == 4)
        wait_for(lambda: client.metric("handhold_queue_depth") == 2)
        fake.gate.set()
        answers = [json.loads(first.recv(60)) for _ in range(2)]
    assert [(answer["frame"], answer["camera"]["width"]) for answer in answers] == [(0, 30), (5, 35)]
    assert fake.batches == [[20], [30, 40], [35]]


def test_a_full_queue_refuses_a_frame_and_not_the_stream(serve_fake, fake):
    client = serve_fake(max_queue=1)
    fake.gate.clear()
    with stream(client) as socket, client.begin_post(encode(noise())):
        wait_for(lambda: fake.batches)
        assert ask(socket)["error"]["code"] == "queue_full"
        fake.gate.set()
        wait_for(lambda: client.metric("handhold_in_flight") == 0)
        assert ask(socket)["hand"]


def test_streams_are_limited_and_a_closed_or_idle_one_makes_room(serve_fake):
    client = serve_fake(max_streams=1)
    with stream(client) as first:
        assert ask(first)["hand"] and client.metric("handhold_streams") == 1
        with stream(client) as second:
            assert ending(second) == ("too_many_streams", 1013)
    wait_for(lambda: client.metric("handhold_streams") == 0)
    with stream(serve_fake(stream_timeout=0.05)) as idle:
        assert ending(idle) == ("upload_timeout", 1008)


@pytest.mark.parametrize(
    ("query", "code"),
    [("fps=0", "invalid_option"), ("format=glb", "invalid_option"), ("fsp=30", "unknown_option")],
)
def test_a_bad_option_is_told_in_a_message(serve_fake, query, code):
    with stream(serve_fake(), query) as socket:
        assert ending(socket) == (code, 1008)


def test_a_stream_needs_the_key_and_no_foreign_page_opens_one(serve_fake):
    client = serve_fake(api_key="sésame", cors_origins="https://friend.example")
    key = ["handhold", "key." + base64.urlsafe_b64encode("sésame".encode()).decode().rstrip("=")]
    refused = [
        (401, {}),
        (401, {"subprotocols": ["handhold", "key.x"]}),
        (401, {"additional_headers": {"Authorization": "Bearer barley"}}),
        (403, {"subprotocols": key, "origin": "https://foe.example"}),
        (403, {"subprotocols": key, "origin": "null"}),
    ]
    for status, arguments in refused:
        with pytest.raises(InvalidStatus, match=str(status)):
            stream(client, **arguments)
    for origin in (None, f"http://127.0.0.1:{client.port}", "https://friend.example"):
        with stream(client, subprotocols=key, origin=origin) as socket:
            assert ask(socket)["hand"] and socket.subprotocol == "handhold"
    with stream(serve_fake(api_key="open"), additional_headers={"Authorization": "Bearer open"}) as socket:
        assert ask(socket)["hand"]


@pytest.mark.slow
def test_the_shipped_model_reports_a_grasp():
    with server_thread(Predictor(backend=shipped_backend())) as client:
        client.wait_until_ready()
        with stream(client, "fps=10") as socket:
            answers = [from_dict(ask(socket, EXAMPLE.read_bytes())) for _ in range(4)]
    assert {(answer.hand.id, answer.object.id) for answer in answers} == {(1, 1)}
    assert [(event.type, event.time) for answer in answers for event in answer.events] == [("grasp", 0)]
