"""What can be checked without a Docker engine."""

import json
import subprocess
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from support import ROOT
from support.serving import needs


@pytest.mark.parametrize("flavor", ["cpu", "gpu"])
def test_the_pins_satisfy_the_project(flavor):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    lines = (ROOT / f"docker/requirements-{flavor}.txt").read_text().splitlines()
    pins = dict(line.split("==") for line in lines if not line.startswith("#"))
    for requirement in map(Requirement, project["dependencies"] + project["optional-dependencies"][flavor]):
        version = pins.get(canonicalize_name(requirement.name))
        assert version and version in requirement.specifier, f"{requirement}: run the command at the top of the pins"
    assert "torch" not in pins and ("onnxruntime" in pins) != ("onnxruntime-gpu" in pins)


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
