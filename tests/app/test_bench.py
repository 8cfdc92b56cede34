"""`handhold bench` runs and reports every interface. What it measures is not judged here."""

import re
import sys
from dataclasses import replace
from unittest.mock import Mock

import pytest
from typer.testing import CliRunner

from handhold.errors import HandholdError, ModelError
from handhold.images import load_image
from handhold.video import write_video
from handhold_app.bench import features, gpu, overload, pytorch, throughput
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


def test_each_feature_through_each_interface(monkeypatch):
    for name, value in {"FRAMES": 2, "PHOTO_SIZE": (800, 600), "VIDEO_SIZE": (640, 360)}.items():
        monkeypatch.setattr(features, name, value)
    monkeypatch.setattr(features, "FEATURES", [one for one in features.FEATURES if one.has_depth])
    names, printed = rows("--part", "features")
    assert "depth image" in names and "4K video" in names and "--help" in printed
    assert re.search(r"depth image \| 1( \| [\d.]+){3} \| 1.0 \|", printed)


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


def test_the_gpu_part_checks_each_backend_and_a_failed_row_loses_no_other(monkeypatch, capsys, caplog):
    monkeypatch.setattr(pytorch, "PAPER", replace(pytorch.PAPER, width=4))
    for name, value in {"NETWORK_SECONDS": 1e-9, "SERVER_SECONDS": 0, "BATCH": 2, "CLIENTS": (1, 3)}.items():
        monkeypatch.setattr(gpu, name, value)
    limits = iter([-1, gpu.LIMITS["float32"]])  # No answer can meet the first server's.
    monkeypatch.setattr(gpu, "LIMITS", Mock(__getitem__=lambda *_: next(limits)))
    with pytest.raises(ModelError, match=r"rows failed: [^;]* torch, float32\.$"):
        app(["bench", str(EXAMPLE), "--part", "gpu", "--device", "cpu", "--precision", "float32"])
    printed = capsys.readouterr().out
    assert "The answers are not the CPU's" in caplog.text
    assert re.search(r"The torch backend, float32( \| [\d.]+){4} \|", printed)
    assert "torch, float32 | failed |" in printed and re.search(r"onnx, float32 \| [\d.]+ .* 0 of 2 \|", printed)
