"""`handhold serve` as users start it, with the shipped model."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from handhold import Predictor
from handhold.formats import to_json
from handhold.options import CONTACT_THRESHOLD_RANGE, MAX_COORDINATE, WRIST_DEPTH_RANGE
from handhold_app.http import openapi
from support.serving import Client, encode, free_port, noise, process, refusal

pytestmark = pytest.mark.slow

SERVE = [sys.executable, "-m", "handhold_app", "serve"]
NAMED = {"hand": "right", "object": "mug"}  # With these, every stage of the model runs on any picture.


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    port, log = free_port(), tmp_path_factory.mktemp("serve") / "log"
    # Compose passes an empty key when none is set.
    environment = os.environ | {"HANDHOLD_PORT": str(port), "HANDHOLD_MAX_QUEUE": "40", "HANDHOLD_API_KEY": ""}
    with process(SERVE, log, env=environment) as child, Client(port) as client:
        client.wait_until_ready()
        client.pid, client.log = child.pid, log
        yield client


def test_it_listens_on_loopback_and_takes_settings_from_the_environment(server):
    assert f"running on http://127.0.0.1:{server.port}" in server.log.read_text()
    assert server.metric("handhold_queue_capacity") == 40
    assert server.get("/ready").json()["backend"] == "onnx"
    assert len(server.get("/objects").json()["objects"]) == 21
    assert server.get("/").headers["content-type"].startswith("text/html")


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_serving_loads_no_torch(server):
    assert server.predict(256, **NAMED).is_success
    libraries = Path(f"/proc/{server.pid}/maps").read_text()
    assert "onnxruntime" in libraries and "libtorch" not in libraries


def test_http_and_python_give_the_same_answer(server):
    assert server.predict(256, **NAMED).content == to_json(Predictor().predict(noise(256), **NAMED))


def test_an_answer_is_the_same_alone_or_in_any_batch(server):
    def ask(width):
        answer = server.predict(width, **(NAMED if width % 3 else {})).raise_for_status().json()
        return [point for part in ("hand", "object") if answer[part] for point in answer[part]["vertices"]]

    widths = range(100, 124)
    alone = [ask(width) for width in widths]
    with ThreadPoolExecutor(len(widths)) as clients:
        for batched, expected in zip(clients.map(ask, widths), alone, strict=True):
            np.testing.assert_allclose(batched, expected, atol=1e-4)  # Sums round differently in a batch.
    assert server.metric("handhold_batch_size_sum") > server.metric("handhold_batch_size_count")


def test_a_box_outside_the_image_names_the_field(server):
    assert refusal(server.predict(box="40,0,50,10")) == (422, "invalid_option", "box")


def listed(*strategies):
    return st.tuples(*strategies).map(lambda numbers: ",".join(map(str, numbers)))


FOCAL, CENTRE = st.floats(1000, MAX_COORDINATE), st.floats(-1000, 1000)  # within the widest lens
BOX = listed(st.integers(-9, 0), st.integers(-9, 0), st.integers(1, 10**9), st.integers(1, 10**9))
OPTIONS = {
    "hand": st.sampled_from(["left", "right"]),
    "object": st.sampled_from(["none", "mug", "scissors"]),
    "intrinsics": listed(FOCAL, FOCAL, CENTRE, CENTRE),
    "box": BOX,
    "hand_box": BOX,
    "max_hands": st.integers(1, 8),
    "wrist_depth": st.floats(*WRIST_DEPTH_RANGE),
    "contact_threshold": st.floats(*CONTACT_THRESHOLD_RANGE),
    "format": st.sampled_from(["json", "glb", "png"]),
}
SIDE = st.sampled_from([1, 2, 64, 900])


@settings(max_examples=100, deadline=None, derandomize=True, database=None)
@given(options=st.fixed_dictionaries({}, optional=OPTIONS), width=SIDE, height=SIDE, flat=st.booleans())
def test_any_valid_request_gets_a_valid_answer(server, options, width, height, flat):
    pixels = np.zeros((height, width, 3), np.uint8) if flat else noise(width, height)
    response = server.post("/predict", content=encode(pixels, "BMP"), params=options)
    assert response.is_success, server.log.read_text()[-3000:]
    if options.get("format", "json") == "json":
        answer = openapi.Prediction(**response.json())  # A NaN would arrive as null, and fail here.
        assert answer.hand or not {"hand", "hand_box"} & set(options)
        assert answer.object or options.get("object", "none") == "none"


def test_schemathesis_finds_no_crash_and_no_answer_outside_the_schema(server, tmp_path):
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
    options = ["--checks", checks, "--max-examples", "15", "--seed", "0", "--suppress-health-check", "all"]
    command = [sys.executable, "-m", "schemathesis.cli", "run", str(server.base_url.join("/openapi.json")), *options]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0 and "Tested: 7" in result.stdout, result.stdout + result.stderr


def refuses_to_start(*arguments):
    result = subprocess.run([*SERVE, "--port", "0", *arguments], capture_output=True, text=True, timeout=60)
    assert result.returncode == 1 and "Traceback" not in result.stderr
    return result.stderr


@pytest.mark.skipif("CUDAExecutionProvider" in onnxruntime.get_available_providers(), reason="CUDA may be here")
def test_device_cuda_refuses_to_start_on_a_cpu():
    assert "cuda" in refuses_to_start("--device", "cuda").lower()


def test_a_missing_bundle_is_a_clear_error(tmp_path):
    assert str(tmp_path) in refuses_to_start("--model", str(tmp_path))


def test_loading_the_model_unpickles_nothing():
    script = """
import sys
from handhold import Predictor
sys.addaudithook(lambda event, arguments: event == "pickle.find_class" and print(arguments))
Predictor().warm_up()
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == ""
