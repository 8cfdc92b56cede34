"""The contract's routes, options and errors, and the defaults that keep a server safe."""

import logging
import tempfile
import time
from contextlib import suppress

import numpy as np
import pytest

from handhold.formats import rig_glb
from handhold.images import MAX_BYTES
from handhold.options import ANSWER_OPTIONS, OPTIONS
from handhold_app.engine.logs import JsonFormatter
from handhold_app.http import openapi
from support.fake_predictor import POISON_DEPTH, FakePredictor, fingerprint
from support.serving import encode, noise, read_answer, refusal, server_thread, wait_for

PNG = encode(noise())
MAGIC = {"application/json": b"{", "model/gltf-binary": b"glTF", "image/png": b"\x89PNG"}


@pytest.fixture(scope="module")
def client():
    model = FakePredictor()
    model.hands = 5
    with server_thread(model) as client:
        client.wait_until_ready()
        yield client


@pytest.mark.parametrize(
    "content_type",
    ["application/x-www-form-urlencoded", "application/json", "image/jpeg", "multipart/form-data; boundary=x", ""],
)
def test_the_body_is_the_image_whatever_the_content_type(client, content_type):
    response = client.predict(headers={"content-type": content_type})
    assert response.json()["hand"]["confidence"] == fingerprint(noise())


@pytest.mark.parametrize("options", [{}, {"mesh": "False"}, {"object": "none"}], ids=str)
def test_the_schema_describes_every_field_of_an_answer(client, options):
    body = client.predict(**options).json()
    assert openapi.Prediction.model_validate(body).model_dump(exclude_unset=True) == body
    assert ("vertices" in body["hand"]) == ("vertices" in body["others"][0]["hand"]) == ("mesh" not in options)


def test_the_rig_is_served_for_either_side(client):
    assert client.get("/hand").content == rig_glb("right", FakePredictor.hand_faces)
    assert client.get("/hand?side=Left").content == rig_glb("left", FakePredictor.hand_faces)
    assert refusal(client.get("/hand?side=both")) == (422, "invalid_option", "side")
    described = client.get("/openapi.json").json()["paths"]["/hand"]["get"]["responses"]["200"]
    assert list(described["content"]) == ["model/gltf-binary"]


def test_openapi_lists_every_option(client):
    listed = client.get("/openapi.json").json()["paths"]["/predict"]["post"]["parameters"]
    assert {parameter["name"] for parameter in listed} == {*OPTIONS, *ANSWER_OPTIONS}


def test_max_hands_limits_the_hands_and_the_metrics_count_them(client):
    names = ("handhold_hand_count_sum", "handhold_hand_count_count", "handhold_hands_total")
    before = np.array([client.metric(name) for name in names])
    limits = [{}, {"max_hands": 1}, {"max_hands": 8}]
    assert [len(client.predict(**limit).json()["others"]) for limit in limits] == [3, 0, 4]
    assert ([client.metric(name) for name in names] - before).tolist() == [10, 3, 3]


def test_options_come_from_the_query_and_the_form(client):
    form = {"Object": "Mustard Bottle", "intrinsics": "[500, 500, 10, 12]"}
    body = client.post("/predict?HAND=Left", files={"image": PNG}, data=form).json()
    assert (body["hand"]["side"], body["object"]["name"]) == ("left", "006_mustard_bottle")
    camera = {"width": 32, "height": 24, "intrinsics": [500, 500, 10, 12], "assumed": False, "source": "given"}
    assert body["camera"] == camera
    twice = client.post("/predict?hand=left", files={"image": PNG}, data={"hand": "left"})
    assert refusal(twice) == (422, "repeated_option", "hand")


@pytest.mark.parametrize("filename", ["photo.bmp", None])
def test_a_large_form_never_touches_the_disk(client, monkeypatch, filename):
    monkeypatch.setattr(tempfile, "tempdir", "/no/such/folder")
    pixels = noise(1000, 1000)
    response = client.post("/predict", files={"image": (filename, encode(pixels, "BMP"))})
    assert response.json()["hand"]["confidence"] == fingerprint(pixels)


def test_bad_forms(client):
    for files in ({"file": PNG}, [("image", PNG), ("image", PNG)]):
        assert refusal(client.post("/predict", files=files)) == (422, "invalid_form", "image")
    crowded = client.post("/predict", files={"image": PNG}, data={"hand": ["left"] * 40})
    assert refusal(crowded) == (422, "invalid_form", None)
    wordy = client.post("/predict", files={"image": PNG}, data={"hand": "left".ljust(2**16 + 1)})
    assert refusal(wordy) == (422, "invalid_form", None)
    for body in (
        b'--x\r\nContent-Disposition: form-data; name="image"\r\n\r\n' + PNG,
        b"--y\r\n",
        b"--x\r\n\r\n\r\n--x--",
    ):
        response = client.post("/predict", content=body, headers={"content-type": "multipart/form-data; boundary=x"})
        assert refusal(response) == (422, "invalid_form", None)


@pytest.mark.parametrize(
    ("accept", "options", "expected"),
    [
        ("*/*", {}, "application/json"),
        ("text/html,image/avif,image/webp,*/*;q=0.8", {}, "application/json"),
        ("text/plain;q=oops", {}, "application/json"),
        ("model/gltf-binary, */*", {}, "model/gltf-binary"),
        ("application/json;q=0.5, image/*", {}, "image/png"),
        ("application/json", {"format": "GLB"}, "model/gltf-binary"),
    ],
)
def test_the_format_is_named_or_negotiated(client, accept, options, expected):
    response = client.predict(headers={"accept": accept}, **options)
    assert response.headers["content-type"] == expected
    assert response.content.startswith(MAGIC[expected])
    assert ("content-disposition" in response.headers) == (expected == "model/gltf-binary")


@pytest.mark.parametrize(
    ("query", "body", "expected"),
    [
        ("", b"", (422, "empty_image", "image")),
        ("", PNG[:-500], (422, "damaged_image", "image")),
        ("", b"\xff\x00\xfe not an image", (415, "unsupported_image", "image")),
        ("intrinsics=nan,1,1,1", PNG, (422, "invalid_option", "intrinsics")),
        ("intrinsics=0,0,1,1", PNG, (422, "invalid_option", "intrinsics")),
        ("box=40,0,50,10", PNG, (422, "invalid_option", "box")),
        ("hand_box=40,0,50,10", PNG, (422, "invalid_option", "hand_box")),
        ("max_hands=9", PNG, (422, "invalid_option", "max_hands")),
        ("mesh=maybe", PNG, (422, "invalid_option", "mesh")),
        ("format=", PNG, (422, "invalid_option", "format")),
        ("object=%ff%00%ed%a0%80", PNG, (422, "unknown_object", "object")),
        ("fromat=glb", PNG, (422, "unknown_option", "fromat")),
        ("image=/etc/hostname", PNG, (422, "unknown_option", "image")),
        ("mesh=true&mesh=true", PNG, (422, "repeated_option", "mesh")),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_gets_the_contracts_error(client, query, body, expected):
    assert refusal(client.post(f"/predict?{query}", content=body)) == expected


def test_unknown_paths_and_methods(client):
    for path in ("/nothing", "/static/nothing.js", "/static/%2e%2e/cli.py", "/static/%00"):
        assert refusal(client.get(path)) == (404, "not_found", None)
    assert refusal(client.get("/predict")) == (405, "method_not_allowed", None)
    assert client.get("/predict").headers["allow"] == "POST"


def test_objects(client):
    listed = openapi.ObjectList(**client.get("/objects").json()).objects
    assert [item.name for item in listed] == ["006_mustard_bottle", "025_mug"]
    mug = openapi.ObjectTemplate(**client.get("/objects/Mug").json())
    assert mug.name == "025_mug" and np.allclose(np.ptp(mug.vertices, axis=0), listed[1].size)
    glb = client.get("/objects/mug?format=glb")
    assert glb.content.startswith(b"glTF") and glb.headers["content-disposition"].endswith("025_mug.glb")
    assert refusal(client.get("/objects/teapot")) == (404, "not_found", "name")
    assert refusal(client.get("/objects/mug?format=png")) == (422, "invalid_option", "format")


def test_ready_names_what_is_in_use(client):
    model = {"name": "fake", "version": "1"}
    runtime = {"backend": "numpy", "device": "cpu", "precision": "float32"}
    assert client.get("/ready").json() == {"status": "ready", "model": model} | runtime
    assert client.metric("handhold_model_info", backend="numpy", device="cpu", **model) == 1


def test_an_oversized_body_is_refused_before_it_is_sent(client):
    with client.begin_post(b"", length=MAX_BYTES + 1) as connection:
        assert refusal(read_answer(connection)) == (413, "too_many_bytes", "image")


def test_a_chunked_body_is_refused_as_it_passes_the_limit(client):
    with client.connect() as connection:
        connection.sendall(b"POST /predict HTTP/1.1\r\nHost: test\r\nTransfer-Encoding: chunked\r\n\r\n")
        connection.sendall(b"100000\r\n%b\r\n" % bytes(2**20) * 33)  # It never ends.
        assert refusal(read_answer(connection)) == (413, "too_many_bytes", "image")
    assert client.post("/predict", content=iter([PNG[:99], PNG[99:]])).is_success


def test_the_byte_limit_is_the_images_not_the_forms(client):
    largest = PNG.ljust(MAX_BYTES, b"\0")
    assert client.post("/predict", files={"image": largest}).is_success
    for image in (largest + b"\0", largest + bytes(2**22)):
        assert refusal(client.post("/predict", files={"image": image})) == (413, "too_many_bytes", "image")


def test_uploads_share_a_memory_budget(serve_fake, monkeypatch):
    monkeypatch.setattr("handhold_app.engine.service.MAX_BUFFERED_BYTES", 1000)
    client = serve_fake()
    with client.begin_post(bytes(1000), length=2000):
        wait_for(lambda: client.metric("handhold_buffered_bytes") >= 1000)
        assert refusal(client.predict()) == (429, "queue_full", None)
    wait_for(lambda: client.predict().is_success)


@pytest.mark.slow
def test_a_stalled_upload_gets_408_and_takes_no_place_in_the_queue(serve_fake):
    client = serve_fake(upload_timeout=2, max_queue=1)
    with client.begin_post(PNG[:100], length=len(PNG)) as connection:
        wait_for(lambda: client.metric("handhold_buffered_bytes"))
        assert client.predict().is_success
        assert refusal(read_answer(connection)) == (408, "upload_timeout", None)
        assert connection.recv(1) == b""


def test_a_trickle_times_out_too(serve_fake):
    client = serve_fake(upload_timeout=0.5)
    with client.begin_post(b"", length=10**6) as connection:

        def timed_out():
            with suppress(OSError):
                connection.sendall(b"x")
            time.sleep(0.02)
            return client.metric("handhold_dropped_total", reason="upload_timeout")

        assert wait_for(timed_out) == 1


@pytest.mark.parametrize("sent", [b"", b"POST /predict HTTP/1.1\r\nHo"])
def test_a_connection_that_sends_no_request_is_closed(serve_fake, sent):
    with serve_fake(upload_timeout=0.5).connect() as connection:
        connection.sendall(sent)
        assert connection.recv(1) == b""


def test_an_offer_to_upgrade_to_http2_does_not_lose_the_body(client):
    for _ in range(2):
        response = client.predict(headers={"connection": "Upgrade, HTTP2-Settings", "upgrade": "h2c"}, hand="left")
        assert (response.json()["hand"]["side"], response.json()["hand"]["confidence"]) == (
            "left",
            fingerprint(noise()),
        )


@pytest.mark.parametrize("sent", [PNG, b"CONNECT / HTTP/1.1\r\n\r\n"], ids=["not http", "connect"])
def test_what_is_not_a_request_gets_400(client, sent):
    with client.connect() as connection:
        connection.sendall(sent)
        assert read_answer(connection).status_code == 400


def test_endless_headers_are_cut_off(serve_fake):
    with serve_fake(upload_timeout=1000).connect() as connection, pytest.raises(ConnectionError):
        connection.sendall(b"GET /health HTTP/1.1\r\nCookie: " + b"x" * 2**26)


def test_the_key_guards_the_model_and_leaves_probes_open(serve_fake, fake):
    client = serve_fake(api_key="sésame")
    for offered in ("", "Bearer", "Bearer sésam", "Bearer sésame2", "Basic sésame", "sésame"):
        response = client.predict(headers={"authorization": offered.encode()})
        assert refusal(response) == (401, "unauthorized", None)
        assert response.headers["www-authenticate"] == "Bearer"
    assert fake.decoded == 0
    assert client.predict(headers={"authorization": "bearer sésame".encode()}).is_success
    assert [client.get(path).status_code for path in ("/objects", "/objects/mug", "/hand")] == [401] * 3
    assert all(client.get(path).is_success for path in ("/health", "/ready", "/metrics", "/docs"))


def test_cors_is_off_until_configured(client, serve_fake):
    origin, header = {"origin": "https://app.example"}, "access-control-allow-origin"
    assert header not in client.predict(headers=origin).headers
    configured = serve_fake(cors_origins=("https://app.example",), api_key="key")
    asked = {"access-control-request-method": "POST", "access-control-request-headers": "authorization"}
    assert configured.options("/predict", headers=origin | asked).is_success
    assert configured.predict(headers=origin).headers[header] == "https://app.example"
    assert header not in configured.predict(headers={"origin": "https://other.example"}).headers


def test_a_request_is_logged_in_milliseconds_and_counted_in_seconds(serve_fake, caplog):
    caplog.set_level(logging.INFO, "handhold_app.requests")
    client = serve_fake()
    client.predict()
    (line,) = wait_for(
        lambda: [
            r.fields for r in caplog.records if r.name == "handhold_app.requests" and r.fields["route"] == "/predict"
        ]
    )
    assert line["ms"] == pytest.approx(1000 * client.metric("handhold_request_seconds_sum", route="/predict"), abs=0.01)


def test_request_ids_are_kept_if_plain_and_made_otherwise(client):
    assert client.get("/health", headers={"x-request-id": "job-17"}).headers["x-request-id"] == "job-17"
    made = {client.get("/nothing", headers={"x-request-id": '"><b>'}).headers["x-request-id"] for _ in range(2)}
    assert len(made) == 2 and all(map(str.isalnum, made))


def test_logs_and_metrics_hold_nothing_that_the_user_sent(serve_fake, caplog):
    caplog.set_level(logging.DEBUG, "handhold_app")
    client = serve_fake()
    client.get("/PRIVATE")
    client.get("/objects/PRIVATE")
    client.predict(object="PRIVATE", headers={"authorization": "Bearer PRIVATE", "x-request-id": "mine"})
    client.post("/predict", files={"image": ("PRIVATE.png", PNG + b"PRIVATE")}, data={"wrist_depth": POISON_DEPTH})
    metrics = client.get("/metrics").text
    log = "\n".join(JsonFormatter().format(record) for record in caplog.records if not record.name.startswith("http"))
    assert '"request_id":"mine","method":"POST","route":"/predict","status":422,"code":"unknown_object"' in log
    assert "RuntimeError: poisoned" in log
    assert 'handhold_requests_total{route="/objects/{name}",status="404"} 1' in metrics
    assert "PRIVATE" not in log + metrics
    assert all(line.startswith(("#", "handhold_")) for line in metrics.splitlines())
