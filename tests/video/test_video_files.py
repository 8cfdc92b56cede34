"""Reading and writing video files."""

import os
import resource
import shutil
from base64 import b64encode
from fractions import Fraction

import av
import numpy as np
import pytest

from handhold.errors import HandholdError, InputError
from handhold.video import Video, write_video
from support.clips import damage, packets, ramp, record
from support.serving import needs


def test_a_written_video_keeps_its_frames_colours_and_rate_as_h264_for_browsers(tmp_path):
    path = tmp_path / "a clip 100%d.mp4"
    frames = [np.full((47, 63, 3), (200, 20 * index, 30), np.uint8) for index in range(10)]
    write_video(path, frames, 12.5)
    video = Video(path)
    assert (video.fps, video.stated_frames, video.size, video.loss) == (12.5, 10, (64, 48), None)
    assert np.abs(np.array(list(video), int)[:, :47, :63] - frames).max() < 6
    with av.open(path) as file:
        codec = file.streams.video[0].codec_context
        assert (codec.name, codec.pix_fmt) == ("h264", "yuv420p")
    assert path.read_bytes().index(b"moov") < path.read_bytes().index(b"mdat")


PLAY_TO_THE_END = """async (source) => {
    const video = Object.assign(document.createElement("video"), {src: source, muted: true});
    await video.play();
    await new Promise((resolve, reject) => Object.assign(video, {onended: resolve, onerror: reject}));
    const canvas = new OffscreenCanvas(video.videoWidth, video.videoHeight).getContext("2d");
    canvas.drawImage(video, 0, 0);
    return [video.videoWidth, video.videoHeight, video.duration, [...canvas.getImageData(30, 20, 1, 1).data]];
}"""


@pytest.mark.slow
@needs("chromium")
def test_chromium_plays_a_written_video_to_its_last_frame(tmp_path):
    playwright = pytest.importorskip("playwright.sync_api", reason="needs the dev extra")
    frames = [np.full((47, 63, 3), (200, 50 * index, 30), np.uint8) for index in range(4)]
    write_video(tmp_path / "clip.mp4", frames, times=[0, 0.05, 0.3, 0.4])
    source = "data:video/mp4;base64," + b64encode((tmp_path / "clip.mp4").read_bytes()).decode()
    with playwright.sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        if not page.evaluate("""document.createElement("video").canPlayType('video/mp4; codecs="avc1.64001f"')"""):
            pytest.skip("this Chromium was built without H.264")
        width, height, seconds, last_colour = page.evaluate(PLAY_TO_THE_END, source)
    assert (width, height, seconds) == (64, 48, pytest.approx(0.5, abs=0.01))
    assert last_colour[:2] == pytest.approx([200, 150], abs=2)  # Chromium's quick conversion is rough in blue.


def test_a_failed_write_is_an_error_and_leaves_the_old_file(tmp_path):
    frames = np.random.default_rng(0).integers(0, 256, (10, 48, 64, 3), np.uint8)
    (tmp_path / "old.mp4").write_text("old")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(HandholdError, match=r"Cannot write .*old\.mp4"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (5000, limits[1]))
        try:
            write_video(tmp_path / "old.mp4", frames, 10)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize(
    ("container", "codec", "sound"),
    [
        ("mp4", "libx264", 0),
        ("mov", "libx264", 3),
        ("matroska", "libx264", 3),
        ("webm", "libvpx", 0),
        ("mov", "libx265", 0),
        ("mpegts", "libx265", 0),
        ("avi", "libx264", 0),
        ("avi", "mpeg4", 3),
        ("mpegts", "libx264", 0),
        ("mpeg", "libx264", 0),
        ("flv", "libx264", 0),
        ("asf", "wmv2", 0),
        ("h264", "libx264", 0),
    ],
)
def test_whole_files_lose_nothing_and_start_at_zero(tmp_path, container, codec, sound):
    video = Video(record(tmp_path / "clip", ramp(12), container, codec, sound=sound))
    assert video.loss is None and video.numbers.tolist() == list(range(12))
    assert np.allclose(video.times, np.arange(12) / 10)
    assert [round(frame[-1, -1, 0] / 8) for frame in video.pick([3, 4, 11])] == [3, 4, 11]


@pytest.mark.parametrize(("container", "codec"), [("mp4", "libx264"), ("matroska", "libx264"), ("avi", "mpeg4")])
@pytest.mark.parametrize("number", [0, 5, 11])
def test_a_damaged_frame_costs_that_frame_only(tmp_path, container, codec, number):
    video = Video(damage(record(tmp_path / "clip", ramp(12), container, codec, {"g": "1"}), number))
    left = [index for index in range(12) if index != number]
    assert [round(frame[-1, -1, 0] / 8) for frame in video] == video.numbers.tolist() == left
    assert np.allclose(video.times, np.array(left) / 10) and f"damaged at frame {number}." in str(video.loss)


@pytest.mark.parametrize(
    ("codec", "options", "pixel_format"),
    [
        ("libx265", {"x265-params": "keyint=1:hash=1"}, "yuv420p"),
        ("mjpeg", {}, "yuvj420p"),
    ],
)
def test_bytes_damaged_inside_a_frame_cost_that_frame(tmp_path, codec, options, pixel_format):
    def prepare(stream):
        stream.codec_context.pix_fmt = pixel_format

    frames = np.random.default_rng(0).integers(0, 256, (6, 48, 64, 3), np.uint8)
    path = record(tmp_path / "clip", frames, "mov", codec, options, prepare)
    assert Video(path).loss is None
    content, start = packets(path)[3]
    with path.open("r+b") as file:
        file.seek(start + len(content) * 3 // 4)
        file.write(np.random.default_rng(1).bytes(len(content) // 8))
    video = Video(path)
    assert video.numbers.tolist() == [0, 1, 2, 4, 5] and "damaged at frame 3." in str(video.loss)


def test_a_recording_that_begins_between_key_frames_is_read_from_the_next(tmp_path):
    path = record(tmp_path / "clip", ramp(12), "hevc", "libx265", {"x265-params": "keyint=6:bframes=0:scenecut=0"})
    path.write_bytes(path.read_bytes()[packets(path)[2][1] :])
    assert [round(frame[-1, -1, 0] / 8) for frame in Video(path)] == list(range(6, 12))


@pytest.mark.parametrize(("container", "codec"), [("mp4", "libx264"), ("matroska", "libx264"), ("avi", "mpeg4")])
@pytest.mark.parametrize("into_packet", [0, 5])
def test_a_cut_off_file_gives_what_it_has_and_says_so(tmp_path, container, codec, into_packet):
    path = record(tmp_path / "clip", ramp(12), container, codec, {"bf": "0"})
    os.truncate(path, packets(path)[6][1] + into_packet)
    video = Video(path)
    assert len(list(video)) == 6 and "cut off" in str(video.loss)


def test_a_stretch_that_the_container_skips_is_reported(tmp_path):
    frames = np.random.default_rng(0).integers(0, 256, (12, 48, 64, 3), np.uint8)
    path = record(tmp_path / "clip", frames, "matroska", options={"g": "4", "bf": "0", "qp": "4"})
    with path.open("r+b") as file:
        file.seek(packets(path)[6][1] - 16)
        file.write(bytes(16))
    video = Video(path)
    assert len(video.times) < 12 and video.times[-1] == pytest.approx(1.1) and "after 0.60 s" in str(video.loss)


def test_joined_files_play_on_although_their_times_start_again(tmp_path):
    path = record(tmp_path / "clip", ramp(5), "mpegts")
    path.write_bytes(path.read_bytes() * 2)
    assert np.allclose(Video(path).times, np.arange(10) / 10)


@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
@pytest.mark.parametrize("mirrored", [False, True])
def test_frames_are_upright(tmp_path, degrees, mirrored):
    path = record(
        tmp_path / "clip", ramp(1), prepare=lambda stream: stream.set_display_rotation(degrees, hflip=mirrored)
    )
    expected = np.rot90(ramp(1)[0], degrees // 90)[:, :: -1 if mirrored else 1]
    (frame,) = video = Video(path)
    assert video.size == expected.shape[1::-1] and np.abs(frame.astype(int) - expected).mean() < 3


@pytest.mark.parametrize(
    ("aspect", "degrees", "size"), [("3/2", 0, (96, 48)), ("2/3", 0, (64, 72)), ("3/2", 90, (48, 96))]
)
def test_pixels_are_made_square(tmp_path, aspect, degrees, size):
    def prepare(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(aspect)
        stream.set_display_rotation(degrees)

    assert [frame.shape[1::-1] for frame in Video(record(tmp_path / "clip", ramp(1), prepare=prepare))] == [size]


@pytest.mark.parametrize("content", [None, b"", b"not a video", b"ffconcat version 1.0\nfile good.mp4\n"])
def test_a_bad_video_or_a_playlist_is_an_input_error(tmp_path, content):
    record(tmp_path / "good.mp4", ramp(1))
    if content is not None:
        (tmp_path / "bad.mp4").write_bytes(content)
    with pytest.raises(InputError, match=r"bad\.mp4"):
        Video(tmp_path / "bad.mp4")
