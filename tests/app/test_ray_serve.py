"""Ray probes cloud metadata addresses as it starts, so it runs in namespaces of its own, with only loopback.

The test starts this same file as a script inside them.
"""

import importlib.util
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from handhold.errors import HandholdError
from support.serving import Client, needs, process, refusal, wait_for

UNSHARE = ["unshare", "--map-root-user", "--net", "--pid", "--kill-child", "--mount-proc"]
KEY = {"authorization": "Bearer key"}


@pytest.mark.slow
@needs("unshare")
@needs("ip")
@pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="needs the `ray` extra")
def test_two_replicas_answer_and_one_killed_under_load_is_replaced(tmp_path):
    if subprocess.run([*UNSHARE, "true"], capture_output=True).returncode:
        pytest.skip("may not make namespaces")
    log = tmp_path / "log"
    with tempfile.TemporaryDirectory() as short_path:  # Ray's socket paths must fit in 107 bytes.
        environment = os.environ | {"RAY_USAGE_STATS_ENABLED": "0", "RAY_TMPDIR": short_path, "HANDHOLD_API_KEY": "key"}
        environment["PYTHONPATH"] = os.pathsep.join(sys.path)
        result = subprocess.run(
            [*UNSHARE, sys.executable, __file__, log], env=environment, capture_output=True, text=True
        )
    assert result.returncode == 0, result.stderr + log.read_text()
    print(result.stdout)


@pytest.mark.slow
def test_arguments_are_settings_and_only_the_key_comes_from_the_environment(monkeypatch):
    """This imports Ray, but starts none of it."""
    arguments = pytest.importorskip("handhold_app.ray_serve", reason="needs the `ray` extra").Arguments
    for name, value in {"API_KEY": "key", "MAX_BATCH": "3", "PORT": "not a port"}.items():
        monkeypatch.setenv(f"HANDHOLD_{name}", value)
    settings = arguments.model_validate({"gpus": "0.5", "max_queue": "7"}).settings()
    assert (settings.api_key, settings.max_queue, settings.max_batch, settings.device) == ("key", 7, 16, "cuda")
    for name in ("api_key", "device", "max_qeue"):
        with pytest.raises(HandholdError, match=name):
            arguments.model_validate({name: "cpu"}).settings()


def kill_one_replica(log):
    assert [name for _, name in socket.if_nameindex()] == ["lo"] and os.getpid() == 1
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    command = [Path(sys.executable).with_name("serve"), "run", "handhold_app.ray_serve:build", "replicas=2", "cpus=0"]
    command.append("max_queue=7")
    statuses, joints, replicas, done = Counter(), [], set(), threading.Event()

    def load():
        while not done.wait(0.2):  # Without the pause, the load would starve the replica that is starting.
            response = client.predict(256, KEY, hand="right", object="mug")
            statuses[response.status_code] += 1
            if response.is_success:
                joints.append(response.json()["hand"]["joints"])
                replicas.add(response.headers["x-replica"])

    with process(command, log), Client(8000) as client, ThreadPoolExecutor(4) as pool:
        wait_for(lambda: client.get("/ready").is_success, seconds=180)
        assert refusal(client.predict()) == (401, "unauthorized", None)
        assert refusal(client.predict(headers=KEY, hand="both")) == (422, "invalid_option", "hand")
        assert client.metric("handhold_queue_capacity") == 7
        clients = [pool.submit(load) for _ in range(4)]
        try:
            wait_for(lambda: len(replicas) == 2)
            assert set(statuses) == {200}
            titles = {int(path.parent.name): path.read_bytes() for path in Path("/proc").glob("[0-9]*/cmdline")}
            os.kill(next(pid for pid, title in titles.items() if b"ServeReplica" in title), signal.SIGKILL)
            wait_for(lambda: len(replicas) == 3, seconds=180)
        finally:
            done.set()
        for each in clients:
            each.result()
    print(json.dumps(statuses))
    assert np.ptp(joints, axis=0).max() < 1e-4
    assert statuses.total() - statuses[200] <= len(clients)  # Only what the dead replica held.


if __name__ == "__main__":
    kill_one_replica(Path(sys.argv[1]))
