"""The shipped model on a render with known truth, and the bundle that holds it."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import trimesh
from PIL import Image

from handhold import ModelError, Predictor
from handhold.bundle.manifest import MANIFEST_FILE, WEIGHTS_FILE, Bundle, shipped_folder
from handhold.formats import from_dict, rig_glb, to_dict
from handhold.images import load_image, load_photo
from handhold.pipeline.crops import Circle, Picture
from support import ROOT
from support.example import IMAGE, TRUTH
from support.khronos import skinned_with
from support.serving import encode, needs, server_thread
from support.shipped import shipped_backend

JOINTS, (FOCAL, _, MIDDLE, _) = np.array(TRUTH["joints"]), TRUTH["intrinsics"]


@pytest.fixture(scope="module")
def predictor():
    return Predictor(backend=shipped_backend())


@pytest.fixture(scope="module")
def plain(predictor):
    return predictor.predict(IMAGE, intrinsics=TRUTH["intrinsics"])


def from_wrist(joints, truth=JOINTS):
    return np.linalg.norm(joints - joints[0] - truth + truth[0], axis=1).mean()


@pytest.mark.parametrize("step", [1, -1], ids=["right", "left"])
def test_skinning_the_served_rig_gives_the_vertices_of_a_grasp(predictor, step):
    prediction = from_dict(to_dict(predictor.predict(IMAGE[:, ::step])))
    hand = prediction.hand
    assert prediction.contact.in_contact and hand.side == ("right" if step == 1 else "left")
    assert np.abs(skinned_with(rig_glb(hand.side), hand.pose, hand.shape, hand.joints[0]) - hand.vertices).max() < 1e-5


def test_the_example_is_answered_correctly(plain):
    assert (plain.hand.side, plain.object.name) == (TRUTH["side"], TRUTH["object"])
    assert from_wrist(plain.hand.joints) < 0.015
    assert np.linalg.norm(plain.object.translation - TRUTH["translation"]) < 0.04
    assert np.trace(plain.object.rotation.T @ TRUTH["rotation"]) > 1 + 2 * np.cos(np.radians(12))
    assert plain.contact.in_contact and plain.contact.max_penetration < 0.005


def test_a_mirrored_image_gives_a_left_hand_wound_outward(predictor, plain):
    hand = predictor.predict(IMAGE[:, ::-1], intrinsics=TRUTH["intrinsics"]).hand
    assert hand.side == "left"
    assert from_wrist(hand.joints * [-1, 1, 1]) < 0.02
    assert all(trimesh.Trimesh(h.vertices - h.joints[0], h.faces).volume > 0 for h in (hand, plain.hand))


def test_a_small_subject_is_found_and_a_box_limits_the_search(predictor, plain):
    frame = np.pad(IMAGE, ((500, 100), (900, 200), (0, 0)), constant_values=40)
    intrinsics = (FOCAL, FOCAL, MIDDLE + 900, MIDDLE + 500)
    assert from_wrist(predictor.predict(frame, intrinsics=intrinsics).hand.joints) < 0.02
    boxed = predictor.predict(frame, intrinsics=intrinsics, box=(900, 500, 1284, 884))
    np.testing.assert_allclose(boxed.hand.joints, plain.hand.joints, atol=1e-4)
    assert predictor.predict(frame, box=(0, 0, 400, 400)).hand is None


@pytest.mark.slow
def test_a_large_jpeg_is_answered_in_its_own_pixels(predictor, plain):
    data, middle = encode(Image.fromarray(IMAGE).resize((3840, 3840)), "JPEG", quality=95), 10 * MIDDLE + 4.5
    intrinsics = (10 * FOCAL, 10 * FOCAL, middle, middle)
    for box in (None, (1, 1, 3839, 3839)):
        result = predictor.predict(data, intrinsics=intrinsics, box=box)
        assert (result.camera.width, result.object.name) == (3840, plain.object.name)
        assert np.abs(result.hand.joints_2d / 10 - plain.hand.joints_2d).mean() < 4
    with server_thread(predictor) as client:
        client.wait_until_ready()
        assert load_image(client.post("/predict?format=png", content=data).content).shape == (3840, 3840, 3)


@pytest.mark.parametrize(("radius", "levels"), [(32, 0), (64, 1), (190, 1)])
def test_a_crop_of_a_reduced_jpeg_shows_the_same_place_in_the_same_detail(radius, levels):
    data = encode(Image.fromarray(np.tile(IMAGE, (1, 9, 1))), "JPEG", quality=95)
    photo, circle = load_photo(data, reduced=True), Circle(np.array([2111.0, 190.0]), radius)
    ours, exact = (Picture(image, TRUTH["intrinsics"]).square(circle, 64) for image in (photo, load_image(data)))
    assert photo.halvings == 1 and np.abs(ours.astype(int) - exact).mean() <= levels


@pytest.mark.parametrize("shape", [(1, 1), (2, 3000), (300, 200)])
def test_nothing_is_seen_in_a_blank_image_unless_it_is_named(predictor, shape):
    blank = np.full((*shape, 3), 128, np.uint8)
    nothing, named = predictor.predict(blank), predictor.predict(blank, hand="left", object="mug")
    assert (nothing.hand, nothing.object, nothing.contact) == (None, None, None)
    assert (named.hand.side, named.object.name) == ("left", "025_mug")
    assert np.isfinite([*named.hand.vertices, *named.object.vertices]).all()


@pytest.mark.parametrize("intrinsics", [(90, 90, 191, 191), (1e6, 1e6, 0, 0), (6e5, 6e4, -1e5, 1e5)])
def test_an_absurd_camera_still_gives_numbers(predictor, intrinsics):
    result = predictor.predict(IMAGE, intrinsics=intrinsics, hand="right", object="mug", wrist_depth=0.5)
    assert np.isfinite([*result.hand.vertices, *result.object.vertices]).all()
    assert np.isfinite(result.hand.joints_2d).all()


def test_wrist_depth_is_kept_and_none_leaves_the_object_out(predictor):
    assert predictor.predict(IMAGE, wrist_depth=0.61).hand.joints[0, 2] == pytest.approx(0.61)
    alone = predictor.predict(IMAGE, object="none", wrist_depth=0.61)
    assert (alone.object, alone.contact, alone.hand.joints[0, 2]) == (None, None, pytest.approx(0.61))


@pytest.mark.parametrize("depth", [0.3, 1.5])
def test_a_far_off_wrist_depth_leaves_the_hand_on_its_pixels(predictor, depth):
    free, told = (predictor.predict(IMAGE, wrist_depth=value).hand.joints_2d for value in (None, depth))
    assert np.linalg.norm(told - free, axis=1).mean() < 0.03 * len(IMAGE)


def test_an_object_far_behind_the_hand_is_not_pulled_into_it(predictor, plain):
    """Only the object's distance is changed: to the network, the hand still looks as if it held it."""

    class Moved:
        name, device, precision, lane = "onnx", "cpu", "float32", None

        def __init__(self, factor):
            self.factor, self.real = factor, shipped_backend()

        def run(self, requests):
            pairs = zip(requests, self.real.run(requests), strict=True)
            return [o | {"translation": o["translation"] * self.factor} if g == "object" else o for (g, _), o in pairs]

    far, near = (Predictor(backend=Moved(factor)).predict(IMAGE, intrinsics=TRUTH["intrinsics"]) for factor in (2, 0.6))
    assert far.object.name is None and not near.contact.in_contact
    for result in (far, near):
        assert result.hand.joints[0, 2] == pytest.approx(plain.hand.joints[0, 2], rel=0.15)
    child = Predictor(backend=Moved(0.6)).predict(IMAGE, intrinsics=TRUTH["intrinsics"], wrist_depth=0.6 * JOINTS[0, 2])
    assert child.contact.in_contact
    assert child.object.translation[2] == pytest.approx(0.6 * plain.object.translation[2], rel=0.1)


@pytest.mark.slow
def test_a_batch_and_the_other_backend_give_the_same_result(predictor, plain):
    batch = predictor.predict([np.rot90(IMAGE), 0 * IMAGE, IMAGE], intrinsics=TRUTH["intrinsics"])
    for other in (batch[2], Predictor(backend="torch").predict(IMAGE, intrinsics=TRUTH["intrinsics"])):
        np.testing.assert_allclose(other.hand.vertices, plain.hand.vertices, atol=2e-4)
        np.testing.assert_allclose(other.object.vertices, plain.object.vertices, atol=2e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("missing", "backend"), [("torch", "onnx"), ("onnxruntime", "torch")])
def test_either_runtime_alone_serves_and_the_fallback_is_logged(missing, backend):
    code = f"""
import sys
class Hide:
    def find_spec(self, name, *_):
        if name == {missing!r}: raise ModuleNotFoundError(name)
sys.meta_path.insert(0, Hide())
import handhold_app.cli, handhold
p = handhold.Predictor(); p.warm_up(); print(p.backend)"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert result.stdout.strip() == backend
    assert ("Falling back to PyTorch" in result.stderr) == (backend == "torch")


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        (WEIGHTS_FILE, b"cut off", f"checksum of {WEIGHTS_FILE}"),
        ("hand.onnx", None, "hand.onnx"),
        (MANIFEST_FILE, None, MANIFEST_FILE),
        (MANIFEST_FILE, b"[]", "Cannot read"),
        (MANIFEST_FILE, b'{"format": 3}', "Upgrade"),
    ],
)
def test_a_damaged_bundle_is_a_clear_error(tmp_path, file, content, message):
    folder = shutil.copytree(shipped_folder(), tmp_path / "bundle")
    (folder / file).write_bytes(content) if content else (folder / file).unlink()
    with pytest.raises(ModelError, match=message):
        Predictor(folder)


def test_the_shipped_folder_holds_only_the_bundle_and_is_small():
    names = {path.name for path in shipped_folder().iterdir()}
    assert names == {*Bundle.open(shipped_folder()).manifest.files, MANIFEST_FILE, "README.md", "large"}
    assert sum((shipped_folder() / name).stat().st_size for name in names) < 30e6


@needs("curl")
@pytest.mark.slow
def test_the_readmes_examples(predictor, tmp_path, monkeypatch):
    readme = (ROOT / "README.md").read_text()
    monkeypatch.chdir(tmp_path)
    Path("app").symlink_to(ROOT / "app")
    Image.fromarray(IMAGE).save("crop.jpg")
    names = {}
    exec(re.search(r"```python\n(.*?)```", readme, re.DOTALL)[1], names)
    assert names["result"].contact.in_contact
    with server_thread(predictor) as server:
        server.wait_until_ready()
        lines = [
            line.replace("localhost:8000", f"127.0.0.1:{server.port}") for line in re.findall(r"^curl .*", readme, re.M)
        ]
        printed = [subprocess.run(line, shell=True, capture_output=True, check=True).stdout for line in lines]
    assert json.loads(printed[0])["object"]["name"] == TRUTH["object"]
    assert set(trimesh.load("grasp.glb").graph.nodes_geometry) == {"hand", "object"}


@pytest.mark.slow
def test_a_command_whose_extra_is_missing_names_it(tmp_path):
    code = "import sys; sys.modules['safetensors'] = None; import handhold_app.__main__"
    options = [f"--{name}={tmp_path}" for name in ("scans", "backgrounds", "hand-photos", "mediapipe", "output")]
    result = subprocess.run([sys.executable, "-c", code, "build-material", *options], capture_output=True, text=True)
    assert result.returncode == 1
    assert result.stderr.startswith("error: this command needs safetensors") and "`assets` extra" in result.stderr
