"""The import against what the authors' model computes from seeded weights: see paper-checkpoint/README.md."""

import json
import shutil
import subprocess
import sys
import zlib

import numpy as np
import pytest
import torch
from scipy.ndimage import center_of_mass
from typer.testing import CliRunner

from handhold import ModelError, Predictor
from handhold.attention import AttentionProbe
from handhold.bundle.manifest import WEIGHTS_FILE
from handhold.modeling.paper.network import load_paper_network
from handhold.pipeline.crops import Picture
from handhold.pipeline.paper import crop_matrix, squared
from handhold.training.paper.released import read_checkpoint, read_templates
from handhold.video import Tracker
from handhold_app.cli import app
from support import ROOT
from support.example import EXAMPLE, IMAGE
from support.serving import encode, server_thread

pytestmark = pytest.mark.slow  # nearly all need the full-size network
STAND_IN = ROOT / "tests/paper-checkpoint"
EXPECTED = dict(np.load(STAND_IN / "expected.npz"))
NAMES = ["006_mustard_bottle", "blob"]  # the shipped model knows only the first


@pytest.fixture(scope="module")
def state():
    small, state = np.load(STAND_IN / "small_tensors.npz"), {}
    for key, entry in json.loads((STAND_IN / "tensors.json").read_text()).items():
        if "scale" in entry:
            value = (np.random.default_rng(zlib.crc32(key.encode())).random(entry["shape"]) * 2 - 1) * entry["scale"]
        else:
            value = small[key]
        state[key] = torch.from_numpy(value.astype(entry["dtype"]))
    return state


@pytest.fixture(scope="module")
def objects(tmp_path_factory):
    folder = tmp_path_factory.mktemp("objects")
    for name, vertices, faces in zip(NAMES, EXPECTED["template_vertices"], EXPECTED["template_faces"], strict=True):
        lines = [f"v {x} {y} {z} 0.5 0.5 0.5" for x, y, z in vertices] + ["vt 0 0", "vt 0 1"]
        lines += [f"f {a}/1 {b}/2 {c}/{1 + a % 2}" for a, b, c in faces + 1]
        (folder / name).mkdir()
        (folder / name / "textured_simple_2000.obj").write_text("\n".join(lines))
    return folder


@pytest.fixture(scope="module")
def bundle(state, objects, tmp_path_factory):
    folder = tmp_path_factory.mktemp("import")
    saved = {"network": state | {"module.removed_layer.weight": torch.ones(3)}, "epoch": 24, "optimizer": {"state": {}}}
    torch.save(saved, folder / "snapshot.pth.tar")
    arguments = ["import", folder / "snapshot.pth.tar", "--objects", objects, "-o", folder / "bundle"]
    assert CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).exit_code == 0
    yield folder / "bundle"
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def predictor(bundle):
    return Predictor(bundle)


def crop(case):
    return EXPECTED["crop_bgr"][case, ..., ::-1].copy()


def told(case):
    intrinsics = [*EXPECTED["focal"][case].tolist(), *EXPECTED["principal_point"][case].tolist()]
    return {
        "box": "0,0,256,256",
        "intrinsics": ",".join(map(str, intrinsics)),
        "wrist_depth": float(EXPECTED["wrist"][case, 2]),
        "object": NAMES[EXPECTED["object_index"][case]],
        "hand": "right",
    }


def served_object(case):
    """The authors' object, had they been given the wrist that serving uses: on their wrist joint's ray."""
    joint, wrist = EXPECTED["hand_joints"][case, 0], EXPECTED["wrist"][case]
    return EXPECTED["object_vertices"][case] - wrist + joint * wrist[2] / joint[2]


def worst_mm(points, expected):
    return 1000 * np.linalg.norm(np.array(points) - expected, axis=-1).max()


@torch.no_grad()
def test_every_stage_matches(bundle):
    network = load_paper_network(bundle / WEIGHTS_FILE)
    image, hand, held = network.encode(torch.tensor(np.stack([crop(i) for i in range(3)])).permute(0, 3, 1, 2) / 255)
    outputs = network.decode(image, hand, held, torch.tensor(EXPECTED["object_index"]))
    stages = {
        "hand_encoder_mean": (hand.layer4.mean((2, 3)), 1e-4),
        "object_encoder_mean": (held.layer4.mean((2, 3)), 1e-4),
        "rough_joints": (network.joint_head(hand.layer4)[0], 1e-3),
        "rough_hand": (outputs.rough_hand, 1e-3),
        "rough_object": (outputs.rough_object, 1e-3),
        "mask_logits_every_8th": (network.mask_head(held)[..., ::8, ::8], 1e-4),
        "hand_offsets": (outputs.offsets, 1e-4),
        "object_votes": (outputs.votes, 1e-5),
    }
    for name, (ours, tolerance) in stages.items():
        np.testing.assert_allclose(ours, EXPECTED[name], atol=tolerance, rtol=0, err_msg=name)
    posed = EXPECTED["template_vertices"][EXPECTED["object_index"]] @ outputs.rotation.mT.numpy()
    posed += (outputs.translation.numpy() + EXPECTED["wrist"])[:, None]
    assert worst_mm(posed, EXPECTED["object_vertices"]) < 0.05


@pytest.mark.parametrize("backend", ["onnx", "torch"])
def test_answers_over_http_are_the_authors(bundle, predictor, state, backend):
    with server_thread(predictor if backend == "onnx" else Predictor(bundle, backend)) as client:
        client.wait_until_ready()
        assert client.get("/ready").json()["backend"] == backend
        for case in range(3):
            answer = client.post("/predict", content=encode(crop(case)), params=told(case)).json()
            errors = [
                worst_mm(answer["hand"]["vertices"], EXPECTED["hand_vertices"][case]),
                worst_mm(answer["hand"]["joints"], EXPECTED["hand_joints"][case]),
                worst_mm(answer["object"]["vertices"], served_object(case)),
            ]
            assert max(errors) < 0.05
    assert answer["hand"]["topology"] == "mano"
    assert answer["hand"]["faces"] == state["module.human_model_layer.th_faces"].tolist()


def test_a_box_in_a_larger_image_is_the_same_crop(predictor):
    frame = np.full((400, 500, 3), 200, np.uint8)
    frame[60:316, 100:356] = crop(0)
    camera = {"intrinsics": [*EXPECTED["focal"][0], *EXPECTED["principal_point"][0] + (100, 60)]}
    answer = predictor.predict(frame, **told(0) | camera | {"box": (100, 60, 356, 316)})
    assert worst_mm(answer.hand.vertices, EXPECTED["hand_vertices"][0]) < 0.05


@pytest.mark.parametrize(
    ("box", "expected"),
    [
        ([[100, 50], [300, 350]], [[100, 50], [500, 350]]),
        ([[100, 50], [500, 60]], [[100, 50], [500, 350]]),
        ([[500, 300], [620, 450]], [[439.5, 300], [639.5, 450]]),
        ([[-20, 10], [5, 20]], [[-0.5, 10], [159.5, 130]]),
    ],
)
def test_square_pixels_are_cropped_and_squeezed_as_the_authors_do(box, expected):
    pixels = np.zeros((480, 640, 3), np.uint8)
    u, v = (np.mean(expected, 0) + 20).astype(int)
    pixels[v - 3 : v + 4, u - 3 : u + 4] = 255
    picture = Picture(pixels, (615, 615, 310, 250))
    box = squared(np.array(box), picture)
    np.testing.assert_allclose(box, expected)
    matrix = crop_matrix(box, picture, mirrored=False)
    assert matrix[0, 0] / matrix[1, 1] == pytest.approx(0.75)
    spot = center_of_mass(picture.through(matrix, np.eye(3), 256)[..., 0])[::-1]
    np.testing.assert_allclose(spot, matrix[:2] @ [(u - 310) / 615, (v - 250) / 615, 1], atol=0.15)


def test_a_left_hand_is_the_mirror_image_of_a_right_one(predictor):
    (fx, fy), (cx, cy) = EXPECTED["focal"][0], EXPECTED["principal_point"][0]
    left = predictor.predict(crop(0)[:, ::-1], **told(0) | {"hand": "left", "intrinsics": (fx, fy, 255 - cx, cy)})
    assert worst_mm(left.hand.vertices * (-1, 1, 1), EXPECTED["hand_vertices"][0]) < 0.05
    assert np.linalg.det(left.object.rotation) == pytest.approx(1, abs=1e-5)
    assert worst_mm(left.object.vertices.mean(0) * (-1, 1, 1), served_object(0).mean(0)) < 5


def test_the_shipped_model_supplies_the_depth(predictor):
    options = told(0) | {"wrist_depth": None}
    depth = Predictor().predict(crop(0), **options).hand.joints[0, 2]
    supplied, given = (predictor.predict(crop(0), **options | {"wrist_depth": value}) for value in (None, depth))
    assert worst_mm(supplied.object.vertices, given.object.vertices) < 0.01


@pytest.mark.parametrize(
    "options", [{"object": "blob"}, {"object": NAMES[0]}, {"hand": "left"}, {"hand": "right", "object": "none"}, {}]
)
def test_what_is_named_is_answered_and_the_rest_follows_the_shipped_model(predictor, options):
    ours = predictor.predict(crop(1), **options)
    shipped = Predictor().predict(crop(1), **{key: value for key, value in options.items() if value != "blob"})
    assert (ours.hand and ours.hand.side) == (shipped.hand and shipped.hand.side)
    name = options.get("object", shipped.object and shipped.object.name)
    assert (ours.object and ours.object.name) == (name if name in NAMES else None)


def test_an_imported_bundle_tracks(predictor):
    tracker = Tracker(predictor, object=next(iter(predictor.objects)))
    answers = [tracker.update(IMAGE, time) for time in (0, 0.3)]
    assert [(answer.hand.id, answer.object.id) for answer in answers] == [(1, 1)] * 2 and answers[1].contact


def test_the_attention_of_an_imported_bundle_can_be_fetched(bundle):
    attention = AttentionProbe(bundle).attend(crop(0), **told(0))
    assert worst_mm(attention.prediction.hand.vertices, EXPECTED["hand_vertices"][0]) < 0.05
    np.testing.assert_allclose(attention.hand_to_object.sum(1), np.ones(778), atol=1e-4)


def test_serving_an_imported_bundle_needs_no_torch(bundle):
    script = "import sys, handhold; handhold.Predictor(sys.argv[1]).warm_up(); print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script, bundle], text=True) == "False\n"


def test_missing_and_misshapen_tensors_are_named(state, objects, tmp_path):
    path, key = tmp_path / "snapshot.pth.tar", "module.gcn_a.a1.kh1.0.weight"
    torch.save({"network": {name: value for name, value in state.items() if name != key}}, path)
    with pytest.raises(ModelError, match=r"lacks 1 .*: gcn_a\.a1\.kh1\.0\.weight\.$"):
        read_checkpoint(path, read_templates(objects))
    torch.save({"network": state | {key: torch.zeros(64, 64, 1)}}, path)
    with pytest.raises(ModelError, match=r"gcn_a\.a1\.kh1\.0\.weight is not"):
        read_checkpoint(path, read_templates(objects))
    path.unlink()


def test_pickled_code_is_not_run(objects, tmp_path):
    class Touch:
        def __reduce__(self):
            return open, (str(tmp_path / "touched"), "w")

    torch.save({"network": {}, "epoch": Touch()}, tmp_path / "snapshot.pth.tar")
    with pytest.raises(ModelError, match="never run"):
        read_checkpoint(tmp_path / "snapshot.pth.tar", read_templates(objects))
    assert not (tmp_path / "touched").exists()


def test_a_wrong_template_folder_says_what_was_expected(tmp_path):
    with pytest.raises(ModelError, match=r"NAME/textured_simple_2000\.obj"):
        read_templates(tmp_path)
    (tmp_path / "cup").mkdir()
    (tmp_path / "cup/textured_simple_2000.obj").write_text("v 0 0 0\nv 0 0 1\nv 0 1 0\nf 1 2 3\n")
    with pytest.raises(ModelError, match="has 3 vertices"):
        read_templates(tmp_path)


def test_the_benchmark_races_eager_pytorch(bundle):
    arguments = ["bench", EXAMPLE, "--count", 1, "--model", bundle, "--part", "imported"]
    printed = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout
    assert "eager PyTorch | 1 |" in printed and "| A whole prediction, float32 | 1 |" in printed
