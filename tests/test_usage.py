"""The examples of docs/usage.md, run as written with the shipped model."""

import json
import re
import shlex
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from typer.testing import CliRunner

from handhold import Predictor
from handhold.images import load_image
from handhold.video import Video, track, write_video
from handhold_app.cli import app
from support import ROOT
from support.example import EXAMPLE
from support.serving import server_thread

USAGE = (ROOT / "docs/usage.md").read_text()
FRAMES = 10


def blocks(language):
    return "\n".join(re.findall(rf"```{language}\n(.*?)```", USAGE, re.DOTALL))


def run(line):
    result = CliRunner().invoke(app, shlex.split(line, comments=True)[1:], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


@pytest.fixture(scope="module")
def url():
    with server_thread(Predictor()) as server:
        server.wait_until_ready()
        yield str(server.base_url)


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("photos").mkdir()
    for name in ("crop.jpg", "photos/1.jpg"):
        shutil.copy(EXAMPLE, name)
    write_video("clip.mp4", [np.roll(load_image("crop.jpg"), shift, axis=1) for shift in range(FRAMES)], 30)


@pytest.mark.slow
def test_the_command_lines():
    printed = [run(line) for line in blocks("sh").splitlines()]
    assert json.loads(printed[0])["hand"]
    assert (load_image("overlay.png") != load_image("crop.jpg")).any()
    assert Path("results/1.jpg.glb").exists()
    assert len(list(Video("tracked/clip.mp4.mp4"))) == FRAMES
    with np.load("tracked/clip.mp4.npz") as arrays:
        assert np.isfinite(arrays["contact_area"]).all()


@pytest.mark.slow
def test_the_python(url):
    names = {}
    exec(blocks("python").replace("http://127.0.0.1:8000", url), names)
    assert len(names["predictions"]) == FRAMES
    assert type(names["first"].hand) is type(names["prediction"].hand)


@pytest.mark.slow
def test_a_video_tracked_through_a_server_is_the_one_that_searching_each_frame_gives_here(url):
    """Only a `Predictor` can start from the last frame, which changes its crops a little."""
    run("handhold predict clip.mp4 -o here.npz")
    run(f"handhold predict clip.mp4 -o there.npz --url {url}")
    predictor = Predictor()
    searched = track(SimpleNamespace(objects=predictor.objects, predict=predictor.predict), Video("clip.mp4"))
    with np.load("here.npz") as here, np.load("there.npz") as there:
        assert np.abs([one.hand.joints for one in searched] - there["hand_joints"]).max() < 0.002
        assert np.linalg.norm(here["hand_joints"] - there["hand_joints"], axis=-1).mean() < 0.015
