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
from handhold.datasets.frames import BoxedHand, BoxLabels, Frame
from handhold.evaluation import metrics
from handhold.evaluation.protocol import predict_frames
from handhold.evaluation.scoring import Scorer
from handhold.evaluation.tracking import MainHand, lag, steadiness
from handhold.formats import to_dict
from handhold.geometry.contact import Surface
from handhold.results import Camera, Contact, Hand, HeldObject, Interaction, ModelInfo, Prediction
from handhold_app.cli import app
from support import SHARED
from support.clips import record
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
from support.example import EXAMPLE, IMAGE, PLACES, SIDE, TRUTH
from support.serving import encode

VERTICES, JOINTS, TRANSLATION = truth(0)
FRAME = Frame("a", None, INTRINSICS, "right", NAME, ROTATION, TRANSLATION, JOINTS[0], JOINTS, VERTICES)
EMPTY = Prediction(ModelInfo("known", "1"), Camera(640, 480, INTRINSICS, False), None, None, None)
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="needs the photographs and scripts in ../shared")


@pytest.fixture(scope="module")
def scorer():
    return Scorer(TEMPLATES)


def answer(move=lambda points: points, turn=(0, 0, 0), shift=(0, 0, 0), name=NAME):
    """The truth, with the hand's points moved, and the object turned in its own frame and shifted."""
    rotation, translation = ROTATION @ Rotation.from_rotvec(turn).as_matrix(), TRANSLATION + shift
    hand = Hand("right", 1, move(JOINTS), None, None, None, move(VERTICES), HAND.faces, "open")
    template = TEMPLATES[name]
    held = HeldObject(name, 1, rotation, translation, template.vertices @ rotation.T + translation, template.faces)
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


def test_mssd_turns_an_object_about_its_own_axis_and_not_about_the_origin(scorer):
    pairs = [(name, move) for name, template in TEMPLATES.items() for move in template.symmetry_transforms()]
    name, move = max(pairs, key=lambda pair: np.linalg.norm(pair[1][:3, 3]))
    assert np.linalg.norm(move[:3, 3]) > 0.002
    twin = answer(turn=Rotation.from_matrix(move[:3, :3]).as_rotvec(), shift=ROTATION @ move[:3, 3], name=name)
    assert scorer(replace(FRAME, object=name), twin)["object_mssd"] == pytest.approx(0, abs=0.01)


def test_penetration_is_reported_in_millimetres():
    cube = trimesh.creation.box([0.1, 0.1, 0.1])
    held = HeldObject("cube", 1, np.eye(3), np.zeros(3), cube.vertices, cube.faces)
    hand = replace(answer().hand, vertices=np.array([[0, 0, 0.04]]))
    contact = Contact(True, 0.005, 0, 0.01, 0.01, 0, np.zeros(1, int), {})
    scorer = Scorer({"cube": Template("cube", cube.vertices, cube.faces)})
    scores = scorer(Frame("a", None, INTRINSICS), replace(EMPTY, hand=hand, object=held, contact=contact))
    assert [scores[name] for name in ("pd", "pd_exact", "max_penetration", "cp")] == pytest.approx([10, 10, 10, 1])


def test_only_round_objects_may_turn_freely_from_the_wrist(scorer):
    def error(name):
        return scorer(replace(FRAME, object=name), answer(turn=(0, 0, np.pi / 2), name=name))["mssd_from_wrist"]

    assert error("002_master_chef_can") < 3 and error(NAME) > 50


def test_a_surface_is_scored_from_the_wrist_whatever_its_name(scorer):
    def error(prediction):
        return scorer(FRAME, replace(prediction, object=replace(prediction.object, name=None)))["surface_from_wrist"]

    shift = np.array([0, 0.03, 0])
    assert error(answer(lambda points: points + shift, shift=shift)) == pytest.approx(0, abs=0.01)
    assert 8 < error(answer(shift=shift)) < 30


def test_contact_counts_only_if_it_is_shallow(scorer):
    def scores(touching, depth):
        contact = Contact(True, 0.005, 0, depth, 0, 0, np.zeros(1, int), {})
        return scorer.headline(replace(FRAME, touching=touching), replace(answer(), contact=contact))

    assert (scores(True, 0.009)["contact_found"], scores(True, 0.011)["contact_found"]) == (1, 0)
    assert (scores(False, 0.009)["false_contact"], scores(False, 0.009)["max_penetration"]) == pytest.approx((1, 9))


def test_everyday_hands_are_matched_one_to_one(scorer):
    def hand(x):
        return replace(answer().hand, joints_2d=np.linspace((x, 0), (x + 100, 100), 21))

    def label(x, **known):
        return BoxedHand(np.array([x, 0, x + 100, 100]), **known)

    joints = hand(0).joints_2d + np.repeat([9, 11, np.nan], 7)[:, None] * [1, 0]
    hands = [label(0, side="left", joints_2d=joints, holding=False), label(10), label(200, hard=True), label(460)]
    others = [Interaction(hand(x), None, None) for x in (200, 400)]  # the last overlaps its label by only 0.25
    prediction = replace(answer(), hand=hand(0), others=others)
    assert scorer(replace(FRAME, boxes=BoxLabels(hands)), prediction) == {
        "hands_found": [1, 0, 0],
        "false_hands": [0, 0, 1],
        "side_right": [0],
        "joints_near": [0.5],
        "false_held": [0],
        "false_names": [1],
    }
    assert scorer(replace(FRAME, boxes=BoxLabels([], shows_known_object=True)), prediction) == {"false_hands": [1]}
    assert "false_hands" not in scorer(replace(FRAME, boxes=BoxLabels(hands, complete=False)), prediction)


def test_a_miss_counts_as_the_cap_and_has_no_other_error(scorer):
    assert scorer(FRAME, EMPTY) == {
        "hand_found": 0,
        "object_named": 0,
        "side_right": 0,
        "mssd_from_wrist": 150,
        "surface_from_wrist": 60,
        "joints_aligned": 30,
        "joints_from_wrist": 80,
        "wrist": 200,
        "pose_right": 0,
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


@pytest.mark.slow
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


@pytest.mark.slow
def test_dexycb_with_mano_gives_mesh_errors(tmp_path):
    text = run(write_dexycb(tmp_path / "dexycb"), "--mano", write_mano(tmp_path / "mano.pkl"), "-o", tmp_path / "out")
    assert "12.7" in text and "ArtiBoost" not in text
    counts = json.loads((tmp_path / "out/results.json").read_text())["all"]["counts"]
    assert counts["mesh_error"] == counts["f15_pa"] == counts["object_camera_corners"] == 2


@pytest.mark.slow
def test_a_folder_of_folders_gets_one_table_and_sides_are_asked_in_a_mirror_too(tmp_path):
    joints = {"joints": TRUTH["joints"], "intrinsics": TRUTH["intrinsics"], "side": TRUTH["side"]}
    box = [*PLACES.min(0), *PLACES.max(0)]
    for name, label in {"grasps": joints, "everyday": {"hands": [{"box": box, "side": TRUTH["side"]}]}}.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "labels.jsonl").write_text(json.dumps(label | {"image": str(EXAMPLE)}))
    text = run(tmp_path, "-o", tmp_path / "out")
    for row in ("|  | everyday | grasps |", "| `hands_found` | 1.000 | – |", "| `side_right` | 1.000 | 1.000 |"):
        assert row in text
    assert json.loads((tmp_path / "out/grasps/results.json").read_text())["all"]["counts"]["side_right"] == 2


def test_steadiness_counts_jitter_in_mm_and_never_across_a_gap():
    shaking = [answer(lambda points, x=x: points + np.array([x, 0, 0])) for x in (0, 0.001, 0, 0.001)]
    left = replace(shaking[0], hand=replace(answer(lambda points: points + 1).hand, side="left"))
    frames = [MainHand.of(one) for one in (*shaking, EMPTY, left)]
    assert steadiness(frames, frames) == [6, 5, 1, 2, 1, "0", "2.0", "0.0"]
    assert steadiness(frames[4:5], frames[4:5]) == [1, 0, 0, 0, 0, "–", "–", "–"]


def test_lag_is_measured_in_frames():
    def wave(delay):
        return np.sin((np.arange(60) - delay) / 5)[:, None, None] * np.ones((21, 3))

    assert lag(wave(1.5), wave(0)) == pytest.approx(1.5)


@pytest.mark.slow
def test_a_video_is_scored_with_and_without_tracking(tmp_path):
    frames = [np.roll(IMAGE, step, 1)[: SIDE // 2 * 2, : SIDE // 2 * 2] for step in (0, 5) * 4]
    *_, alone, live, whole = (line.split(" | ") for line in run(record(tmp_path / "clip.mp4", frames)).splitlines())
    assert live[:6] == ["| Live, 10 a second", "8", "8", "1", "1", "1"] and whole[1:6] == live[1:6]
    assert max(float(live[7]), float(whole[7])) < float(alone[7])


@pytest.mark.slow
def test_crops_that_move_with_the_hand_are_scored_as_one_video(tmp_path):
    fx, fy, cx, cy = TRUTH["intrinsics"]
    with (tmp_path / "labels.jsonl").open("w") as file:
        for number, cut in [(9, 0), (10, 8), (12, 16)]:
            (tmp_path / f"clip_{number}.png").write_bytes(encode(IMAGE[cut:, cut:]))
            label = {"image": f"clip_{number}.png", "intrinsics": [fx, fy, cx - cut, cy - cut]}
            print(json.dumps(TRUTH | label), file=file)
    printed = run(tmp_path, "--sequences")
    (row,) = (line for line in printed.splitlines() if line.startswith("| `joints_from_wrist`"))
    alone, live, whole = map(float, row.split("|")[2:5])
    assert "| 3 frames |" in printed and max(live, whole) < alone + 5


def script_and_sample(name, source, strides, folder):
    """An independent scoring script, and a part of each of its sets in `folder`."""
    specification = importlib.util.spec_from_file_location(name, SHARED / f"tools/{name}.py")
    script = importlib.util.module_from_spec(specification)
    specification.loader.exec_module(script)
    for subset, stride in strides.items():
        lines = (SHARED / source / subset / "labels.jsonl").read_text().splitlines()[::stride]
        labels = [label | {"image": str(SHARED / source / subset / label["image"])} for label in map(json.loads, lines)]
        (folder / subset).mkdir()
        (folder / subset / "labels.jsonl").write_text("\n".join(map(json.dumps, labels)))
    return script


def assert_same_figures(script, predict, folder):
    """Returns the metrics that were compared."""
    compared = set()
    for path in folder.glob("out/*/results.json"):
        ours = json.loads(path.read_text())["all"]["means"]
        theirs = script.score_folder(folder / path.parent.name, predict)
        del theirs["photos"]
        assert {name: ours[name] for name in theirs} == pytest.approx(theirs, abs=0.002, rel=0.001), path
        compared.update(theirs)
    return compared


@pytest.mark.slow
@needs_shared
def test_it_agrees_with_the_script_for_grasps(tmp_path):
    strides = {"dexycb": 30, "ho3d": 40, "bare_hands": 50, "no_hand": 4, "reaching": 6}
    script, predictor = script_and_sample("score", "photos", strides, tmp_path), Predictor()

    def predict(photo, label):
        told = {"object": label["object"] or "none", "hand": label["side"]}
        return to_dict(predictor.predict(photo, intrinsics=label["intrinsics"], **told))

    run(tmp_path, "-o", tmp_path / "out", "--scans", SHARED / "ycb", "--given", "names")
    assert len(assert_same_figures(script, predict, tmp_path)) == 13


@pytest.mark.slow
@needs_shared
def test_it_agrees_with_the_script_for_everyday_photographs(tmp_path):
    strides = {"people": 6, "no_hands": 30, "freihand": 40, "gestures": 40}
    script, predictor = script_and_sample("score_everyday", "everyday", strides, tmp_path), Predictor()
    run(tmp_path, "-o", tmp_path / "out")
    assert len(assert_same_figures(script, lambda photo: to_dict(predictor.predict(photo)), tmp_path)) == 7
