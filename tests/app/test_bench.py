"""`handhold bench` runs and reports every interface. What it measures is not judged here."""

import re
import sys

import pytest
from typer.testing import CliRunner

from handhold.bundle.manifest import Bundle, shipped_folder
from handhold.errors import HandholdError, ModelError
from handhold.images import load_image
from handhold.video import write_video
from handhold_app.bench import overload, pytorch, throughput
from handhold_app.cli import app
from support.example import EXAMPLE

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")]


def rows(*options):
    """Each row's name and first figure, after its sample size."""
    arguments = ["bench", EXAMPLE, "--count", 1, *options]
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
    monkeypatch.setattr(throughput, "ROUNDS", 1)
    monkeypatch.setattr(throughput, "NO_OP_REPEATS", 2)
    names, _ = rows("--part", "throughput", "--litserve")
    assert (names.count("In process"), names.count("handhold serve"), names.count("LitServe")) == (1, 2, 2)


def test_the_command_line(tmp_path):
    write_video(tmp_path / "clip.mp4", [load_image(EXAMPLE)] * 2, 30)
    names, _ = rows("--part", "offline", "--video", tmp_path / "clip.mp4")
    assert (names.count("on a folder"), names.count("on a video")) == (2, 2)


def test_tracking_and_a_long_stream(tmp_path):
    write_video(tmp_path / "clip.mp4", [load_image(EXAMPLE)] * 2, 30)
    names, printed = rows("--part", "tracking", "--part", "endurance", "--video", tmp_path / "clip.mp4", "--frames", 5)
    assert (names.count("`Tracker`"), names.count("WS /track")) == (2, 1) and "Resident, MB" in printed


def test_overload_finds_nothing_lost_and_reports_a_failed_check(monkeypatch, capsys):
    monkeypatch.setenv("HANDHOLD_MAX_QUEUE", "4")
    for name, value in {"PHOTOS": 3, "PEAK_CLIENTS": (2,), "LEAST_THROUGHPUT": 1000}.items():
        monkeypatch.setattr(overload, name, value)
    with pytest.raises(HandholdError, match="Throughput"):
        app(["bench", str(EXAMPLE), "--part", "overload", "--requests", "40", "--clients", "8"])
    printed = capsys.readouterr().out
    assert all(f"{check} | pass |" in printed for check in ("right answer", "stayed green", "lost at SIGTERM"))
    assert "| good | 200 |" in printed and "| damaged | 4" in printed and "4 answered, exit status 0" in printed


def test_the_gpu_check_passes_right_results_and_fails_others(monkeypatch):
    bundle, images = Bundle.open(shipped_folder()), [EXAMPLE]
    monkeypatch.setattr(pytorch, "BATCH", 2)
    assert "| float16: each of 2 |" in list(pytorch.gpu(bundle, images, "cpu"))[-1]
    monkeypatch.setattr(pytorch, "LIMITS", {"float16": 0})
    with pytest.raises(ModelError, match="check failed"):
        list(pytorch.gpu(bundle, images, "cpu"))
