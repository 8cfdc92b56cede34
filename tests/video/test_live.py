"""Frames from a URL. No test has a webcam."""

import threading

import pytest

from handhold.errors import InputError
from handhold.video import LiveVideo
from support.clips import ramp, record
from support.serving import wait_for
from support.streams import CAMERA_TYPE, motion_jpeg, serving_url


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")


def test_a_slow_reader_of_a_camera_gets_the_newest_frame():
    with serving_url(motion_jpeg(ramp(20)), CAMERA_TYPE) as url:
        frames = iter(LiveVideo(url))
        first = next(frames)
        wait_for(lambda: "handhold-live" not in [thread.name for thread in threading.enumerate()])
        *_, last = [first, *(rest := list(frames))]
    assert len(rest) <= 1 and last.number == 19 and last.pixels[-1, -1] == pytest.approx([8 * 19] * 3, abs=3)


def test_a_file_behind_a_url_loses_no_frame_and_keeps_its_times(tmp_path):
    with serving_url(record(tmp_path / "clip.mp4", ramp(8)).read_bytes(), "video/mp4") as url:
        frames = list(LiveVideo(url))
    assert [frame.number for frame in frames] == list(range(8))
    assert [frame.time for frame in frames] == pytest.approx([step / 10 for step in range(8)])


def test_what_is_no_stream_is_an_error_that_holds_no_password():
    with serving_url(b"<html>words</html>", "text/html") as url, pytest.raises(InputError, match="/video") as raised:
        list(LiveVideo(url))
    assert "secret" not in str(raised.value)
    with pytest.raises(InputError, match="webcam:N"):
        LiveVideo("clip.mp4")
