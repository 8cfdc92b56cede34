"""Real servers on loopback, and ways to talk to them."""

import io
import shutil
import socket
import subprocess
import threading
import time
from contextlib import contextmanager, suppress
from http.client import HTTPResponse

import httpx
import numpy as np
import pytest
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

from handhold_app.engine.service import Service
from handhold_app.engine.settings import Settings
from handhold_app.http.server import Server


def needs(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"needs the program `{program}`")


def wait_for(condition, seconds=60):
    """The first true value of `condition`. The limit only keeps a broken test from hanging."""
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        with suppress(httpx.TransportError):
            if value := condition():
                return value
        time.sleep(0.01)
    pytest.fail("the condition never came true")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def noise(width=32, height=24):
    return np.random.default_rng(width).integers(0, 256, (height, width, 3), np.uint8)


def encode(image, format="PNG", **parameters):
    file = io.BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(file, format, **parameters)
    return file.getvalue()


def refusal(response):
    """The status, code and field of an answer that must have the contract's error body."""
    (error,) = response.json().values()
    assert set(response.json()["error"]) == {"code", "message", "field"}
    assert error["message"].strip()
    return response.status_code, error["code"], error["field"]


def read_answer(connection):
    with HTTPResponse(connection) as response:
        response.begin()
        return httpx.Response(response.status, headers=response.getheaders(), content=response.read())


class Client(httpx.Client):
    def __init__(self, port):
        super().__init__(base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False, verify=False)
        self.port = port

    def predict(self, width=32, headers=None, **options):
        return self.post("/predict", content=encode(noise(width)), params=options, headers=headers)

    def wait_until_ready(self):
        wait_for(lambda: self.get("/ready").is_success)

    def metric(self, name, /, **labels):
        families = text_string_to_metric_families(self.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples if sample.name == name]
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    def connect(self):
        return socket.create_connection(("127.0.0.1", self.port), timeout=60)

    def begin_post(self, body, length=None, query=""):
        """A bare connection on which a request has been sent, or as much of one as `body` holds."""
        connection = self.connect()
        head = f"POST /predict?{query} HTTP/1.1\r\nHost: test\r\nContent-Length: {length or len(body)}\r\n\r\n"
        connection.sendall(head.encode() + body)
        return connection


@contextmanager
def server_thread(model, **settings):
    server = Server(Service(model, Settings(host="127.0.0.1", port=0, **settings)))
    thread = threading.Thread(target=server.run, daemon=True)
    thread.start()
    try:
        wait_for(lambda: server.started)
        with Client(server.servers[0].sockets[0].getsockname()[1]) as client:
            yield client
    finally:
        server.should_exit = True
        thread.join()


@contextmanager
def process(command, log, **arguments):
    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output, **arguments) as child:
        try:
            yield child
        finally:
            child.kill()
