import importlib.util
import json
from dataclasses import replace
from zipfile import ZipFile

import numpy as np
import pytest
import trimesh
from PIL import Image
from scipy.spatial.transform import Rotation
from typer.testing import CliRunner

from handhold import Predictor
from handhold.bundle.templates import Template
from handhold.datasets import open_dataset
from handhold.datasets.frames import Frame
from handhold.evaluation import metrics
from handhold.evaluation.protocol import predict_frames
from handhold.evaluation.scoring import Scorer
from handhold.formats import to_dict
from handhold.geometry.contact import Surface
from handhold.results import Camera, Hand, HeldObject, ModelInfo, Prediction
from handhold_app.cli import app
from support import SHARED
from support.dataset_trees import (
    HAND,
    INTRINSICS,
    MANO_JOINTS,
    NAME,
    ROTATION,
    TEMPLATES,
    truth,
    write_dexycb,
    write_ho3d,
    write_mano,
)

VERTICES, JOINTS, TRANSLATION = truth(0)
FRAME = Frame("a", None, INTRINSICS, "right", NAME, ROTATION, TRANSLATION, JOINTS[0], JOINTS, VERTICES)
EMPTY = Prediction(ModelInfo("known", "1"), Camera(640, 480, INTRINSICS, False), None, None, None)


@pytest.fixture(scope="module")
def scorer():
    return Scorer(TEMPLATES)


def answer(move=lambda points: points, turn=(0, 0, 0), shift=(0, 0, 0), name=NAME):
    """The truth, with the hand's points moved, and the object turned in its own frame and shifted."""
    rotation, translation = ROTATION @ Rotation.from_rotvec(turn).as_matrix(), TRANSLATION + shift
    hand = Hand("right", 1, move(JOINTS), None, None, None, move(VERTICES), HAND.faces, "open")
    held = HeldObject(name, 1, rotation, translation, TEMPLATES[name].vertices @ rotation.T + translation, None)
    return replace(EMPTY, hand=hand, object=held)


def run(*arguments):
    return CliRunner().invoke(app, ["evaluate", *map(str, arguments)], catch_exceptions=False).stdout


def test_a_shifted_hand_is_wrong_only_until_it_is_aligned(scorer):
    scores = scorer(FRAME, answer(lambda points: points + np.array([0.012, 0, 0.016])))
    for part in ("joint", "mesh"):
        assert scores[f"{part}_error"] == pytest.approx(20)
        assert scores[f"{part}_auc"] == pytest.approx(0.6, abs=0.006)
        assert scores[f"{part}_error_wrist"] == pytest.approx(0, abs=1e-6)
        assert scores[f"{part}_auc_wrist"] == pytest.approx(1, abs=0.006)
    assert scores["f5"] < scores["f15"] < scores["f5_wrist"] == 1
    assert (scores["wrist"], scores["object_add"]) == pytest.approx((20, 0))


def test_procrustes_undoes_a_turn_and_a_scaling_but_not_a_mirror(scorer):
    turn = Rotation.from_rotvec([0.5, 1, 0])
    scores = scorer(FRAME, answer(lambda points: 1.3 * turn.apply(points)))
    assert scores["joint_error_wrist"] > 50
    assert (scores["joint_error_pa"], scores["mesh_error_pa"]) == pytest.approx((0, 0), abs=1e-6)
    assert scorer(FRAME, answer(lambda points: points * (-1, 1, 1)))["mesh_error_pa"] > 3


def test_f_scores_and_add_s_look_each_way():
    line = np.outer(np.arange(4), [0.01, 0, 0])
    assert metrics.f_scores(line[:2], line, (0.005, 0.015)) == pytest.approx([2 / 3, 6 / 7])
    assert metrics.f_scores(line + 1, line, (0.005,)) == [0]
    assert (metrics.add_s(line[:2], line), metrics.add_s(line, line[:2])) == pytest.approx((0.0075, 0))


def test_a_shifted_object_is_wrong_by_the_shift(scorer):
    near, far = (scorer(FRAME, answer(shift=(0, gap, 0))) for gap in (0.01, 0.03))
    for name in ("add", "corners", "camera_corners", "mssd", "mssd_published"):
        assert near[f"object_{name}"] == pytest.approx(10)
    assert 0 < near["object_add_s"] < 10
    assert (near["object_add_10"], far["object_add_10"]) == (1, 0)


def test_mssd_forgives_only_symmetries(scorer):
    flipped = scorer(FRAME, answer(turn=(0, 0, np.pi)))
    radii = np.linalg.norm(TEMPLATES[NAME].vertices[:, :2], axis=1)
    assert flipped["object_add"] == pytest.approx(2000 * radii.mean(), rel=1e-5)
    assert flipped["object_mssd_published"] == pytest.approx(0, abs=1e-6)
    can, drill = (
        scorer(replace(FRAME, object=name), answer(turn=(0, 0, np.pi / 2), name=name))
        for name in ("002_master_chef_can", "035_power_drill")
    )
    assert can["object_mssd"] < 5 and can["object_mssd_published"] > 65
    reach = np.linalg.norm(TEMPLATES["035_power_drill"].vertices[:, :2], axis=1).max()
    assert drill["object_mssd"] == drill["object_mssd_published"] == pytest.approx(1000 * 2**0.5 * reach, rel=1e-5)


def test_a_miss_counts_as_the_cap_and_has_no_other_error(scorer):
    assert scorer(FRAME, EMPTY) == {
        "hand_found": 0,
        "object_named": 0,
        "joints_aligned": 30,
        "joints_from_wrist": 80,
        "wrist": 200,
        "add_s": 100,
        "add_s_from_wrist": 100,
    }


def test_penetration_is_the_mean_depth_over_all_vertices_read_from_a_grid():
    cube = trimesh.creation.box([0.1, 0.1, 0.1])
    surface, centre = Surface(Template("cube", cube.vertices, cube.faces)), np.array([0.1, 0, 0.5])

    def depth(*heights):
        points = centre + np.outer(heights, [0, 0, 1])
        return metrics.grid_penetration(points, cube.vertices + centre, surface, np.eye(3), centre)

    assert depth(0.04, 0.03, 0.058, 0.3) == pytest.approx((0.01 + 0.02) / 4)
    assert depth(0.058, -0.3) == 0
    assert 0 < depth(0.0505) < 0.001  # just outside, next to a node that is inside


def test_ho3d_gives_tables_json_a_sheet_and_the_challenges_zip(tmp_path):
    root, output = write_ho3d(tmp_path / "ho3d", frames=3), tmp_path / "out"
    text = run(root, "-o", output)
    assert all(row in text for row in (f"{NAME} (3)", "ArtiBoost", "Keypoint Transformer", "0.581", "compact, here"))
    results = json.loads((output / "results.json").read_text())
    assert (results["dataset"], results["given"], results["objects"][NAME]["frames"]) == ("ho3d_v2", "all", 3)
    assert {"object_mssd_published", "pd", "cp"} <= results["all"]["means"].keys()
    assert "joint_error" not in results["all"]["means"]
    assert Image.open(output / "sheet.jpg").size == (3 * 256, 2 * (36 + 2 * 256))
    joints, vertices = map(np.array, json.loads(ZipFile(output / "pred.zip").read("pred.json")))
    first = predict_frames(Predictor(), [open_dataset(root, "test", None, TEMPLATES)[0]], "all")[0].hand
    np.testing.assert_allclose(joints[0], first.joints[MANO_JOINTS] * (1, -1, -1), atol=1e-4)
    np.testing.assert_allclose(vertices[0], first.vertices * (1, -1, -1), atol=1e-4)
    np.testing.assert_allclose(joints[:, 0, 2], [-0.72, -0.71, -0.7], atol=1e-4)


def test_dexycb_with_mano_gives_mesh_errors(tmp_path):
    text = run(write_dexycb(tmp_path / "dexycb"), "--mano", write_mano(tmp_path / "mano.pkl"), "-o", tmp_path / "out")
    assert "12.7" in text and "ArtiBoost" not in text
    counts = json.loads((tmp_path / "out/results.json").read_text())["all"]["counts"]
    assert counts["mesh_error"] == counts["f15_pa"] == counts["object_camera_corners"] == 2


@pytest.mark.skipif(not SHARED.is_dir(), reason="needs the photographs and score.py in ../shared")
@pytest.mark.parametrize("hints", [False, True])
def test_it_agrees_with_the_scoring_script(tmp_path, hints):
    specification = importlib.util.spec_from_file_location("score", SHARED / "tools/score.py")
    script, predictor = importlib.util.module_from_spec(specification), Predictor()
    specification.loader.exec_module(script)

    def predict(photo, label):
        told = {"object": label["object"] or "none", "hand": label["side"]} if hints else {}
        return to_dict(predictor.predict(photo, intrinsics=label["intrinsics"], **told))

    sets = {"dexycb": 30, "ho3d": 30, "bare_hands": 40, "no_hand": 3}
    for name, stride in sets.items():
        lines = (SHARED / "photos" / name / "labels.jsonl").read_text().splitlines()[::stride]
        labels = [label | {"image": str(SHARED / "photos" / name / label["image"])} for label in map(json.loads, lines)]
        (tmp_path / name).mkdir()
        (tmp_path / name / "labels.jsonl").write_text("\n".join(map(json.dumps, labels)))
    run(tmp_path, "-o", tmp_path / "out", "--scans", SHARED / "ycb", "--given", "names" if hints else "nothing")
    compared = set()
    for name in sets:
        ours = json.loads((tmp_path / "out" / name / "results.json").read_text())["all"]["means"]
        for metric, value in script.score_folder(tmp_path / name, predict).items():
            if metric in ours:
                assert ours[metric] == pytest.approx(value, abs=0.02), (name, metric)
                compared.add(metric)
    assert len(compared) == 8
