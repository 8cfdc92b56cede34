"""What can be checked without a Docker engine."""

import json
import subprocess
from pathlib import Path

import pytest

from support import ROOT
from support.serving import needs


@needs("docker")
@pytest.mark.parametrize("gpu", [False, True])
def test_compose_publishes_on_loopback_and_asks_for_a_gpu_only_when_told(gpu):
    if subprocess.run(["docker", "compose", "version"], capture_output=True).returncode:
        pytest.skip("needs Docker's compose plugin")
    files = ["-f", "docker-compose.yml"] + ["-f", "docker-compose.gpu.yml"] * gpu
    output = subprocess.check_output(["docker", "compose", *files, "config", "--format", "json"], cwd=ROOT)
    services = json.loads(output)["services"]
    assert set(services) == {"handhold", "prometheus", "grafana"}
    for service in services.values():
        assert [port["host_ip"] for port in service["ports"]] == ["127.0.0.1"]
        assert all(Path(volume["source"]).exists() for volume in service.get("volumes", []) if volume["type"] == "bind")
    handhold = services["handhold"]
    assert ("nvidia" in json.dumps(handhold)) == gpu
    assert (handhold["build"].get("args") == {"FLAVOR": "gpu"}) == gpu
    assert (handhold["environment"].get("HANDHOLD_DEVICE") == "cuda") == gpu
