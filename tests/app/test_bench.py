"""`handhold bench` runs and reports every interface. What it measures is not judged here."""

import re
import sys

import pytest
from typer.testing import CliRunner

from handhold.bundle.manifest import Bundle, shipped_folder
from handhold.images import load_image
from handhold.video import write_video
from handhold_app.bench import gpu, throughput
from handhold_app.cli import app
from support.example import EXAMPLE

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def rows(*options):
    """Each row's name and first figure, after its sample size."""
    arguments = ["bench", EXAMPLE, "--count", 2, *options]
    printed = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout
    found = re.findall(r"^\| (.+?) \| \d+ \| ([\d.]+) \|", printed, re.MULTILINE)
    assert all(float(figure) > 0 for _, figure in found)
    return " ".join(name for name, _ in found), printed


def test_latency():
    names, printed = rows("--part", "latency", "--paper")
    assert all(word in names for word in ("JSON", "GLB", "PNG", "Python", "Outside", "eager", "12 megapixels"))
    assert re.search(r"held at most \d+ MB", printed)


def test_throughput_beside_litserve(monkeypatch):
    monkeypatch.setattr(throughput, "LITSERVE", [(1, 8, 0)])
    names, _ = rows("--part", "throughput", "--litserve")
    assert (names.count("In process"), names.count("handhold serve"), names.count("LitServe")) == (1, 2, 2)


def test_the_command_line(tmp_path):
    write_video(tmp_path / "clip.mp4", [load_image(EXAMPLE)] * 2, 30)
    names, _ = rows("--part", "offline", "--video", tmp_path / "clip.mp4")
    assert (names.count("on a folder"), names.count("on a video")) == (2, 2)


def test_the_gpu_check_passes_right_results_and_fails_others(monkeypatch):
    bundle, images = Bundle.open(shipped_folder()), [EXAMPLE]
    assert "| float16: each of 16 |" in list(gpu.gpu(bundle, images, "cpu"))[-1]
    monkeypatch.setattr(gpu, "LIMITS", {"float16": 0})
    with pytest.raises(gpu.ModelError, match="check failed"):
        list(gpu.gpu(bundle, images, "cpu"))
