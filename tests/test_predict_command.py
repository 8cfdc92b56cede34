"""What `handhold predict` reads and writes. The shipped model runs it in `test_usage`."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from typer.testing import CliRunner

from grasps import TEMPLATES
from handhold.errors import HandholdError
from handhold.video import Video, write_video
from handhold_app.cli import app
from khronos import document
from serving import encode, noise


@pytest.fixture
def predict(serve_fake, fake, tmp_path, monkeypatch):
    """Runs the command against a server, in a folder that holds three photographs, each with its own width."""
    monkeypatch.chdir(tmp_path)
    Path("photos/more").mkdir(parents=True)
    for name, width in {"10.png": 31, "2.JPG": 30, "more/2.JPG": 32, ".hidden.png": 33, "notes.txt": 34}.items():
        Path("photos", name).write_bytes(encode(noise(width)))
    fake.objects = TEMPLATES
    url = str(serve_fake().base_url)
    return lambda line: CliRunner().invoke(app, ["predict", "--url", url, *line.split()], catch_exceptions=False)


def lines(text):
    return [json.loads(line) for line in text.splitlines()]


def files(folder):
    return sorted(str(path.relative_to(folder)) for path in Path(folder).rglob("*") if path.is_file())


def test_a_folder_is_printed_in_counting_order_with_the_options_applied(predict):
    result = predict("photos --hand left --object mustard_bottle --intrinsics 9,9,5,5 --no-mesh")
    printed = lines(result.stdout)
    assert result.exit_code == 0
    assert [(line["source"], line["camera"]["width"]) for line in printed] == [
        ("photos/2.JPG", 30),
        ("photos/10.png", 31),
        ("photos/more/2.JPG", 32),
    ]
    assert printed[0]["hand"]["side"] == "left" and "vertices" not in printed[0]["hand"]
    assert printed[0]["camera"]["intrinsics"] == [9, 9, 5, 5]


def test_an_output_folder_mirrors_the_input_and_is_not_read_back(predict):
    predict("photos -o photos/out")
    assert predict("photos -o photos/out --overwrite").exit_code == 0
    each = [f"{name}.{suffix}" for name in ("10.png", "2.JPG", "more/2.JPG") for suffix in ("glb", "png")]
    assert files("photos/out") == [*each, "predictions.jsonl"]
    assert document(Path("photos/out/more/2.JPG.glb").read_bytes())["extras"]["camera"]["width"] == 32


def test_a_files_suffix_names_its_format(predict):
    predict("photos/10.png -o a.png")
    predict("photos/10.png -o deep/a.npz")
    with Image.open("a.png") as overlay, np.load("deep/a.npz") as arrays:
        assert overlay.size == (31, 24) and arrays["hand_joints"].shape == (21, 3)


def test_bad_files_are_reported_and_the_rest_predicted(predict):
    Path("photos/3.jpg").write_bytes(encode(noise(), "JPEG")[:300])
    Path("photos/4.mp4").write_text("words")
    result = predict("photos missing.png")
    codes = [line.get("error", {}).get("code") for line in lines(result.stdout)]
    assert codes == [None, "damaged_image", "unreadable_video", None, None, "unreadable_file"]
    assert result.exit_code == 1 and "photos/3.jpg" in result.stderr and "3 of 6" in result.stderr


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("photos/2.JPG -o photos/10.png", "--overwrite"),
        ("photos/10.png -o photos/10.png --overwrite", "one of the inputs"),
        ("photos/2.JPG photos/more/2.JPG -o out", "both"),
        ("photos -o one.glb", "3 inputs"),
        ("photos/10.png -o overlay.jpg", r"\.png file"),
        ("photos/10.png -o one.glb -f npz", "only the glb"),
        ("photos -f glb", "standard output"),
        ("photos -o out --object mustrad", "no object"),
        ("photos -o out --device cuda", "server chooses"),
        ("photos -o photos/notes.txt/out", "Cannot write"),
    ],
)
def test_mistakes_stop_it_before_anything_is_written(predict, line, message):
    before = {name: Path(name).read_bytes() for name in files(".")}
    with pytest.raises(HandholdError, match=message):
        predict(line)
    assert {name: Path(name).read_bytes() for name in files(".")} == before


def test_a_video_gives_each_format_for_every_frame(predict):
    write_video(Path("clip.mp4"), [noise(64, 48)] * 5, 10)
    assert predict("clip.mp4 -o out --no-track -f jsonl -f npz -f glb -f overlay").exit_code == 0
    assert [line["time"] for line in lines(Path("out/predictions.jsonl").read_text())] == [0, 0.1, 0.2, 0.3, 0.4]
    assert [frame.shape for frame in Video("out/clip.mp4.mp4")] == [(48, 64, 3)] * 5
    assert document(Path("out/clip.mp4.glb").read_bytes())["animations"]
    with np.load("out/clip.mp4.npz") as arrays:
        assert arrays["hand_vertices"].shape == (5, 778, 3)


def test_names_that_are_not_utf8_are_kept(predict):
    write_video(Path("clip.mp4"), [noise(64, 48)] * 2, 10)
    name = os.fsdecode(b"caf\xe9.mp4")
    Path("clip.mp4").rename(name)
    assert predict(f"{name} -o out --no-track").exit_code == 0
    assert lines(Path("out/predictions.jsonl").read_text())[0]["source"] == name
    assert len(list(Video(f"out/{name}.mp4"))) == 2
