"""What `handhold predict` reads and writes. The shipped model runs it in `test_usage`."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from typer.testing import CliRunner

from handhold.client import Client
from handhold.errors import HandholdError
from handhold.images import load_image
from handhold.video import Video, write_video
from handhold_app.cli import app
from handhold_app.cli.predict import run
from support.clips import damage, ramp, record
from support.grasps import TEMPLATES
from support.khronos import document, floats
from support.serving import encode, noise
from support.streams import serving_url


@pytest.fixture
def predict(serve_fake, fake, tmp_path, monkeypatch):
    """Runs the command against a server, in a folder that holds three photographs, each with its own width."""
    monkeypatch.chdir(tmp_path)
    Path("photos/more").mkdir(parents=True)
    for name, width in {
        "10.png": 31,
        "2.JPG": 30,
        "more/2.JPG": 32,
        ".hidden.png": 33,
    }.items():
        Path("photos", name).write_bytes(encode(noise(width)))
    Path("photos/notes.txt").write_text("words " * 500)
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
        ("photos -o out --max-hands 9", "from 1 to 8"),
        ("photos/2.JPG typo.jpg -o photos/notes.json --overwrite", "typo.jpg does not exist"),
        ("photos -o photos/notes.json --overwrite --hand-box 90,90,99,99", "Nothing could be predicted"),
        ("photos -o photos/notes.txt/out", "Cannot write"),
    ],
)
def test_mistakes_stop_it_before_anything_is_written(predict, line, message):
    Path("photos/notes.json").write_text("{}")
    before = {name: Path(name).read_bytes() for name in files(".")}
    with pytest.raises(HandholdError, match=message):
        predict(line)
    assert {name: Path(name).read_bytes() for name in files(".")} == before


def test_a_video_gives_each_format_for_every_frame(predict):
    times = [0, 0.1, 0.2, 0.7, 1.2]
    write_video(Path("clip.mp4"), [noise(64, 48)] * 5, times=times)
    assert predict("clip.mp4 -o out --no-track -f jsonl -f npz -f glb -f overlay").exit_code == 0
    assert [line["time"] for line in lines(Path("out/predictions.jsonl").read_text())] == times
    assert [frame.shape for frame in Video("out/clip.mp4.mp4")] == [(48, 64, 3)] * 5
    assert np.allclose(Video("out/clip.mp4.mp4").times, times)
    glb = Path("out/clip.mp4.glb").read_bytes()
    assert np.allclose(floats(glb, document(glb)["animations"][0]["samplers"][0]["input"]).ravel(), times)
    with np.load("out/clip.mp4.npz") as arrays:
        assert arrays["hand_vertices"].shape == (5, 778, 3) and np.allclose(arrays["time"], times)


def test_names_that_are_not_utf8_are_kept(predict):
    write_video(Path("clip.mp4"), [noise(64, 48)] * 2, 10)
    name = os.fsdecode(b"caf\xe9.mp4")
    Path("clip.mp4").rename(name)
    assert predict(f"{name} -o out --no-track").exit_code == 0
    assert lines(Path("out/predictions.jsonl").read_text())[0]["source"] == name
    assert len(list(Video(f"out/{name}.mp4"))) == 2


def test_several_hands_and_their_options(predict, fake):
    fake.hands = 3
    assert len(lines(predict("photos/10.png --max-hands 2 --hand-box 1,1,9,9").stdout)[0]["others"]) == 1
    predict("photos/10.png -o all.npz")
    with np.load("all.npz") as arrays:
        assert arrays["others_hand_joints"].shape == (2, 21, 3)


def test_a_damaged_video_gives_its_other_frames_and_says_so(predict):
    damage(record(Path("clip.mp4"), ramp(5), options={"g": "1"}), 2)
    result = predict("clip.mp4 -o out.jsonl --no-track")
    *frames, last = lines(Path("out.jsonl").read_text())
    assert [(line["frame"], line["time"]) for line in frames] == [(0, 0), (1, 0.1), (3, 0.3), (4, 0.4)]
    assert result.exit_code == 1 and last["error"]["code"] == "damaged_video" and "at frame 2" in result.stderr


def test_content_decides_what_is_read_and_the_rest_is_listed(predict):
    Path("photos/scan.dat").write_bytes(encode(noise(40), "JPEG"))
    Path("photos/still.mp4").write_bytes(encode(noise(41)))
    record(Path("photos/more/camera"), ramp(2), "mpegts")
    result = predict("photos --no-track")
    assert [line["camera"]["width"] for line in lines(result.stdout)] == [30, 31, 32, 64, 64, 40, 41]
    assert result.exit_code == 0
    assert [line.split(":")[0] for line in result.stderr.splitlines()] == [
        "Skipped photos/.hidden.png",
        "Skipped photos/notes.txt",
    ]


def test_its_own_overlays_are_never_inputs_wherever_they_lie(predict):
    write_video("photos/clip.mp4", ramp(1), 10)
    predict("photos -o photos/first --no-track")
    Path("photos/first/10.png.png").rename("photos/renamed.png")
    result = predict("photos --no-track")
    assert [line["source"][7:] for line in lines(result.stdout)] == ["2.JPG", "10.png", "clip.mp4", "more/2.JPG"]
    assert result.stderr.count("an overlay") == 4


def test_a_batch_keeps_to_the_pixel_budget(predict, monkeypatch):
    sizes, ask = [], Client.predict
    monkeypatch.setattr(run, "MAX_DECODED_PIXELS", 24 * (30 + 31))

    def counted(self, image, **options):
        if isinstance(image, list):
            sizes.append(len(image))
        return ask(self, image, **options)

    monkeypatch.setattr(Client, "predict", counted)
    write_video("wide.mp4", ramp(2), 10)
    assert predict("photos wide.mp4 --no-track").exit_code == 0
    assert sizes == [2, 1, 1, 1]


def test_a_file_that_does_not_fit_in_memory_costs_that_file_only(predict, monkeypatch):
    monkeypatch.setattr(run, "load_image", lambda path: bytes(2**60) if path.name == "10.png" else load_image(path))
    assert predict("photos -o out").exit_code == 1
    codes = [line.get("error", {}).get("code") for line in lines(Path("out/predictions.jsonl").read_text())]
    assert codes == [None, "out_of_memory", None]
    assert files("out") == ["2.JPG.glb", "2.JPG.png", "more/2.JPG.glb", "more/2.JPG.png", "predictions.jsonl"]


@pytest.fixture
def interrupted(predict, monkeypatch):
    """Runs the command, and presses Ctrl-C in place of the given call of a method."""

    def interrupt(line, owner=Client, method="predict", call=3):
        calls, original = iter(range(1, call)), getattr(owner, method)

        def counted(*arguments, **options):
            if not next(calls, 0):
                raise KeyboardInterrupt
            return original(*arguments, **options)

        with monkeypatch.context() as patch:
            patch.setattr(owner, method, counted)
            result = predict(line)
        assert result.exit_code == 130 and "resumes" in result.stderr

    return interrupt


def contents(folder):
    return {name: Path(folder, name).read_bytes() for name in files(folder)}


def test_an_interrupted_run_keeps_the_old_results_and_is_resumed(predict, interrupted, fake):
    predict("photos -o whole --hand left")
    predict("photos -o out")
    old, line = contents("out"), "photos -o out --hand left --overwrite --batch-size 1"
    interrupted(line)
    assert {name: data for name, data in contents("out").items() if ".partial/" not in name} == old
    fake.batches.clear()
    assert predict(line).exit_code == 0
    assert fake.batches == [[31], [32]] and contents("out") == contents("whole")


@pytest.mark.parametrize("change", ["option", "file"])
def test_work_is_not_resumed_if_its_answer_could_differ(predict, interrupted, fake, change):
    interrupted("photos -o out.jsonl --batch-size 1")
    assert not Path("out.jsonl").exists()
    if change == "file":
        Path("photos/2.JPG").write_bytes(encode(noise(50)))
    fake.batches.clear()
    predict("photos -o out.jsonl --batch-size 1" + " --hand left" * (change == "option"))
    assert len(fake.batches) == 3 and not Path("out.jsonl.partial").exists()


def test_a_video_is_resumed_at_its_frame(predict, interrupted, fake):
    write_video("clip.mp4", ramp(3), 10)
    interrupted("clip.mp4 -o out.npz --no-track --batch-size 1")
    assert predict("clip.mp4 -o out.npz --no-track").exit_code == 0
    with np.load("out.npz") as arrays:
        assert sum(map(len, fake.batches)) == len(set(arrays["hand_confidence"])) == 3


def test_a_run_that_stops_while_it_moves_its_results_is_finished(predict, interrupted, fake):
    interrupted("photos -o out", Path, "replace", call=6)  # after three outcomes and two results
    assert Path("out/2.JPG.glb").exists() and not Path("out/predictions.jsonl").exists()
    assert predict("photos -o out").exit_code == 0
    assert len(files("out")) == 7 and sum(map(len, fake.batches)) == 3


def test_a_streams_url_is_tracked_line_by_line(predict, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    with serving_url(record(Path("clip.mp4"), ramp(4)).read_bytes(), "video/mp4") as url:
        assert predict(f"{url} -o live/out.jsonl --no-mesh").exit_code == 0
        for line, fault in [("photos", "only input"), ("-o out.glb", "JSON Lines"), ("-o live/out.jsonl", "exists")]:
            with pytest.raises(HandholdError, match=fault):
                predict(f"{url} {line}")
    text = Path("live/out.jsonl").read_text()
    assert [(line["frame"], line["time"], line["hand"]["id"]) for line in lines(text)] == [
        (frame, frame / 10, 1) for frame in range(4)
    ]
    assert "secret" not in text and all("events" in line for line in lines(text))


def test_a_calibration_is_used_for_images_of_its_size_and_refused_for_others(predict):
    height, width = load_image("photos/2.JPG").shape[:2]
    Path("camera.yaml").write_text(f"width: {width}\nheight: {height}\nK: [50, 0, 15, 0, 51, 12, 0, 0, 1]\n")
    write_video("clip.mp4", ramp(2), 10)
    result = predict("photos/2.JPG photos/10.png clip.mp4 --camera camera.yaml")
    used, image, video = lines(result.stdout)
    assert used["camera"]["intrinsics"] == [50, 51, 15, 12] and result.exit_code == 1
    assert f"for {width}×{height} images, but this one is 31×" in image["error"]["message"]
    assert "this one is 64×48" in video["error"]["message"]
    with pytest.raises(HandholdError, match="--camera gives"):
        predict("photos --camera camera.yaml --intrinsics 50,50,15,15")


def test_each_image_gets_the_depth_image_of_its_name(predict):
    Path("photos/depth/more").mkdir(parents=True)
    for name, value in {"2": 500, "10": 600}.items():
        Image.fromarray(np.full((4, 4), value, np.uint16)).save(f"photos/depth/{name}.png")
    with pytest.raises(HandholdError, match=r"more/2\.JPG has no depth image"):
        predict("photos --depth photos/depth")
    np.save("photos/depth/more/2.npy", np.full((4, 4), 700))
    answers = lines(predict("photos --depth photos/depth").stdout)
    assert [round(answer["object"]["translation"][2], 3) for answer in answers] == [0.5, 0.6, 0.7]
    with pytest.raises(HandholdError, match="is one depth image"):
        predict("photos --depth photos/depth/2.png")


def test_images_and_videos_become_rerun_recordings(predict):
    rerun = pytest.importorskip("rerun", reason="needs the `rerun` extra")
    write_video("clip.mp4", ramp(3), 10)
    assert predict("photos/2.JPG clip.mp4 -o results -f rrd --no-track").exit_code == 0
    for name, frames in {"2.JPG.rrd": 1, "clip.mp4.rrd": 3}.items():
        chunks = rerun.chunk.RrdReader(f"results/{name}").stream()
        assert sum(chunk.num_rows for chunk in chunks if chunk.entity_path == "/world/camera/image") == frames
