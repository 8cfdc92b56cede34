import json
import pickle
import shutil

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from handhold.datasets import open_dataset
from handhold.datasets.boxes import given_box
from handhold.datasets.photos import write_photos
from handhold.errors import DataError, ModelError
from handhold.mano import ManoModel
from handhold.pickles import load_arrays
from support import SHARED
from support.dataset_trees import (
    CAMERA,
    HAND,
    INTRINSICS,
    NAME,
    ROTATION,
    TEMPLATES,
    truth,
    write_dexycb,
    write_ho3d,
    write_mano,
)

needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="needs the original label files in ../shared")


@pytest.fixture
def mano(tmp_path):
    return ManoModel.load(write_mano(tmp_path / "MANO_RIGHT.pkl"))


def assert_true_labels(frame, number, tips=(744, 333, 444, 555, 672)):
    vertices, joints, translation = truth(number)
    joints[4::4] = vertices[list(tips)]
    assert (frame.side, frame.object, frame.intrinsics, frame.image.shape) == ("right", NAME, INTRINSICS, (480, 640, 3))
    labels = [frame.vertices, frame.joints, frame.wrist, frame.rotation, frame.translation]
    for label, expected in zip(labels, [vertices, joints, joints[0], ROTATION, translation], strict=True):
        np.testing.assert_allclose(label, expected, atol=1e-5)


def test_mano_bends_a_finger_about_its_joint_and_changes_shape(mano):
    mano = ManoModel(**vars(mano) | {"posedirs": 0 * mano.posedirs})
    pose, turn, joints = np.zeros((16, 3)), Rotation.from_rotvec([0.8, 0.1, 0]), HAND.regressor @ HAND.vertices
    pose[2] = turn.as_rotvec()  # the index finger's middle joint, our sixth
    bent = mano.regressor @ mano.mesh(pose.ravel(), np.zeros(10), np.zeros(3))
    np.testing.assert_allclose(bent[8], joints[6] + turn.apply(joints[8] - joints[6]), atol=1e-4)
    np.testing.assert_allclose(bent[[4, 12, 16, 20]], joints[[4, 12, 16, 20]], atol=1e-4)
    shaped = mano.mesh(np.zeros(48), 2 * np.eye(10)[3], np.ones(3))
    shapes = 0.001 * np.random.default_rng(0).normal(size=(778, 3, 20))
    np.testing.assert_allclose(shaped, HAND.vertices + 2 * shapes[..., 3] + 1, atol=1e-6)


def test_mano_corrects_for_the_pose_in_row_order(mano):
    corrections = np.zeros((778, 3, 135))
    corrections[:, 0, 9 + 1] = 0.01  # the second finger joint's matrix, row 0 and column 1
    pose = np.zeros((16, 3))
    pose[2, 2] = np.pi / 2
    moved = ManoModel(**vars(mano) | {"posedirs": corrections}).mesh(pose.ravel(), np.zeros(10), np.zeros(3))
    np.testing.assert_allclose(moved[672] - HAND.vertices[672], [-0.01, 0, 0], atol=1e-6)


@pytest.mark.parametrize(("suffix", "kind"), [(".png", "ho3d_v2"), (".jpg", "ho3d_v3")])
def test_ho3d_frames_come_in_our_conventions_and_the_lists_order(tmp_path, mano, suffix, kind):
    root = write_ho3d(tmp_path / "ho3d", suffix, evaluation_labels=True)
    for split, sequence in [("train", "SM2"), ("test", "SM1")]:
        dataset = open_dataset(root, split, mano, TEMPLATES)
        assert (dataset.kind, len(dataset), dataset[0].name) == (kind, 4, f"{sequence}/0003")
        assert_true_labels(dataset[0], 3)


def test_ho3d_evaluation_frames_give_the_wrist_and_a_box(tmp_path):
    frame = open_dataset(write_ho3d(tmp_path, frames=1), "test", None, TEMPLATES)[0]
    assert frame.joints is None and frame.vertices is None
    np.testing.assert_allclose(frame.wrist, truth(0)[1][0])
    x0, y0, x1, y1 = given_box(frame, TEMPLATES[NAME])
    assert (x1 - x0) / (y1 - y0) == pytest.approx(4 / 3, abs=0.02)
    assert (frame.hand_box >= (x0 - 1, y0 - 1)).all() and (frame.hand_box <= (x1, y1)).all()


def test_dexycb_is_split_and_filtered_as_in_the_paper(tmp_path, mano):
    root = write_dexycb(tmp_path / "dexycb")

    def names(split):
        return [read().name for read in open_dataset(root, split, None, TEMPLATES).readers]

    def expected(subject, sequences):
        return [f"{subject}/{subject[:8]}_14000{s}/{CAMERA}/00000{n}" for s in sequences for n in (0, 4)]

    first, third = "20200709-subject-01", "20200820-subject-03"
    assert names("train") == expected(first, (0, 2, 3)) + expected(third, (0, 2, 3))
    assert (names("val"), names("test")) == (expected(first, [4]), expected(third, [4]))
    assert_true_labels(open_dataset(root, "test", mano, TEMPLATES)[1], 4, (745, 317, 444, 556, 673))


def test_a_folder_of_photos_keeps_every_label(tmp_path, mano):
    frame = open_dataset(write_ho3d(tmp_path / "ho3d", frames=1), "train", mano, TEMPLATES)[0]
    write_photos(tmp_path / "photos", [frame])
    copy = open_dataset(tmp_path / "photos", "test", None, TEMPLATES)[0]
    assert_true_labels(copy, 0)
    assert np.array_equal(copy.image, frame.image)


def test_faults_name_the_file_and_what_was_expected(tmp_path):
    with pytest.raises(DataError, match=r"HO3D \(train\.txt.*DexYCB \(calibration/.*labels\.jsonl"):
        open_dataset(tmp_path, "test", None, TEMPLATES)
    ho3d, dexycb = write_ho3d(tmp_path / "ho3d", frames=1), write_dexycb(tmp_path / "dexycb")
    (ho3d / "train/SM2/meta/0000.pkl").write_bytes(b"damaged")
    with pytest.raises(DataError, match=r"0000\.pkl as HO3D's labels"):
        open_dataset(ho3d, "train", None, TEMPLATES)[0]
    shutil.rmtree(ho3d / "evaluation")
    with pytest.raises(DataError, match=r"SM1/rgb/0000\.png nor \.jpg"):
        open_dataset(ho3d, "test", None, TEMPLATES)
    shutil.rmtree(dexycb / "calibration/intrinsics")
    with pytest.raises(DataError, match=f"{CAMERA}_640x480.yml as a camera's calibration"):
        open_dataset(dexycb, "test", None, TEMPLATES)
    with pytest.raises(ModelError, match=r"as MANO_RIGHT\.pkl"):
        ManoModel.load(ho3d / "train.txt")
    (tmp_path / "labels.jsonl").write_text(json.dumps({"image": "a.jpg"}))
    with pytest.raises(DataError, match="`intrinsics`, at line 1"):
        open_dataset(tmp_path, "test", None, TEMPLATES)


def test_code_in_a_label_file_is_not_run(tmp_path):
    class Touch:
        def __reduce__(self):
            return open, (str(tmp_path / "touched"), "w")

    root = write_ho3d(tmp_path / "ho3d", frames=1)
    (root / "train/SM2/meta/0000.pkl").write_bytes(pickle.dumps({"camMat": Touch()}))
    with pytest.raises(DataError, match="not an array"):
        open_dataset(root, "train", None, TEMPLATES)[0]
    assert not (tmp_path / "touched").exists()


@needs_shared
def test_an_original_ho3d_frame(tmp_path):
    root, original = write_ho3d(tmp_path, frames=1), SHARED / "formats/ho3d"
    shutil.copyfile(original / "0000.pkl", root / "evaluation/SM1/meta/0000.pkl")
    frame = open_dataset(root, "test", None, TEMPLATES)[0]
    with (original / "0000.pkl").open("rb") as file:
        rest, posed = load_arrays(file, ["objCorners3DRest", "objCorners3D"]).values()
    np.testing.assert_allclose(rest @ frame.rotation.T + frame.translation, posed * (1, -1, -1), atol=1e-5)
    np.testing.assert_allclose(TEMPLATES[frame.object].corners, rest, atol=0.015)
    wrist = frame.wrist[:2] / frame.wrist[2] * frame.intrinsics[:2] + frame.intrinsics[2:]
    assert (frame.hand_box[0] <= wrist).all() and (wrist <= frame.hand_box[1]).all()


@needs_shared
def test_an_original_dexycb_frame(tmp_path):
    """Its hand is partly out of view, so it is dropped until the object is moved to the hand and both into view."""
    root, original = write_dexycb(tmp_path), SHARED / "formats/dexycb"
    shutil.copyfile(original / f"{CAMERA}_640x480.yml", root / f"calibration/intrinsics/{CAMERA}_640x480.yml")
    (path,) = root.glob("*-03/*4/*/labels_000000.npz")
    shutil.copyfile(original / "labels_000000.npz", path)
    (frame,) = (read() for read in open_dataset(root, "test", None, TEMPLATES).readers)
    assert frame.name.endswith("4")
    labels = dict(np.load(path))
    joints = labels["joint_3d"][0]
    projected = joints[:, :2] / joints[:, 2:] * frame.intrinsics[:2] + frame.intrinsics[2:]
    np.testing.assert_allclose(projected, labels["joint_2d"][0], atol=0.01)
    joints -= (-0.5, 0.2, 0)
    labels["pose_y"][1, :, 3] = joints[8] - labels["pose_y"][1, :, :3] @ TEMPLATES[NAME].vertices[0]
    np.savez(path, **labels)
    assert np.array_equal(open_dataset(root, "test", None, TEMPLATES)[0].joints, joints)
