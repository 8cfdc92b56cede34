"""Small trees in the layouts of HO3D and DexYCB, and a file in MANO's format that holds handhold's own hand."""

import json
import pickle

import numpy as np
import scipy.sparse
from PIL import Image
from scipy.spatial.transform import Rotation

from handhold.bundle.hand_model import HandModel
from handhold.bundle.manifest import HAND_FILE, OBJECTS_FILE, shipped_folder
from handhold.bundle.templates import load_templates

HAND, TEMPLATES = HandModel.load(shipped_folder() / HAND_FILE), load_templates(shipped_folder() / OBJECTS_FILE)
MANO_JOINTS = [0, 5, 6, 7, 9, 10, 11, 17, 18, 19, 13, 14, 15, 1, 2, 3, 4, 8, 12, 16, 20]  # as places in our order
MANO_BONES = [0, 4, 5, 6, 7, 8, 9, 13, 14, 15, 10, 11, 12, 1, 2, 3]
OPENGL = np.diag([1.0, -1.0, -1.0])
INTRINSICS = (615.0, 614.0, 312.0, 241.0)
NAME, CAMERA = "006_mustard_bottle", "836212060125"
ROTATION = Rotation.from_rotvec([1.2, 0.3, -0.4]).as_matrix()
HAND_TURN = Rotation.from_rotvec([0.3, -0.2, 2.0])


class Chumpy:
    def __init__(self, **state):
        self.__dict__ = state


def write_mano(path):
    """As in the real file, the shape space is a chumpy selection and the regressor is sparse."""
    rng = np.random.default_rng(0)
    shapes = 0.001 * rng.normal(size=(778, 3, 20))
    chosen = np.arange(shapes.size).reshape(shapes.shape)[..., :10].ravel()
    model = {
        "v_template": HAND.vertices.astype(float),
        "shapedirs": Chumpy(a=Chumpy(x=shapes), idxs=chosen, preferred_shape=(778, 3, 10)),
        "posedirs": 0.0001 * rng.normal(size=(778, 3, 135)),
        "J_regressor": scipy.sparse.csc_matrix(HAND.regressor[MANO_JOINTS[:16]]),
        "weights": HAND.weights[:, MANO_BONES].astype(float),
        "hands_components": np.roll(np.eye(45), 1, 1),
        "hands_mean": np.full(45, 0.1),
        "f": HAND.faces,
    }
    path.write_bytes(pickle.dumps(model, 2))
    return path


def truth(number):
    """A flat hand whose middle fingertip touches the object: its vertices, its joints, and the object's place."""
    vertices = HAND_TURN.apply(HAND.vertices - HAND.regressor[0] @ HAND.vertices) + np.array([0.06, 0.02, 0.7])
    vertices += 0.01 * number
    joints = HAND.regressor @ vertices
    return vertices, joints, joints[12] - ROTATION @ TEMPLATES[NAME].vertices[0]


def _write_image(path, number):
    path.parent.mkdir(parents=True, exist_ok=True)
    coarse = np.random.default_rng(number).integers(0, 256, (12, 16, 3), np.uint8)
    Image.fromarray(coarse).resize((640, 480), Image.Resampling.NEAREST).save(path)


def write_ho3d(root, suffix=".png", frames=4, evaluation_labels=False):
    fx, fy, cx, cy = INTRINSICS
    for part, sequence in [("train", "SM2"), ("evaluation", "SM1")]:
        (root / part / sequence / "meta").mkdir(parents=True)
        (root / f"{part}.txt").write_text("".join(f"{sequence}/{n:04}\n" for n in reversed(range(frames))))
        for number in range(frames):
            _, joints, translation = truth(number)
            labels = {
                "camMat": np.array([[fx, 0, cx], [0, fy, cy], [0, 0, 1]], np.float32),
                "objName": NAME,
                "objRot": Rotation.from_matrix(OPENGL @ ROTATION).as_rotvec()[:, None].astype(np.float32),
                "objTrans": (OPENGL @ translation).astype(np.float32),
            }
            if part == "train":
                turn = (Rotation.from_matrix(OPENGL) * HAND_TURN).as_rotvec()
                labels |= {"handJoints3D": joints[MANO_JOINTS] @ OPENGL, "handPose": np.r_[turn, np.zeros(45)]}
                labels |= {
                    "handTrans": OPENGL @ joints[0] - HAND.regressor[0] @ HAND.vertices,
                    "handBeta": np.zeros(10),
                }
            else:
                places = joints[:, :2] / joints[:, 2:] * (fx, fy) + (cx, cy)
                labels |= {"handJoints3D": OPENGL @ joints[0], "handBoundingBox": [*places.min(0), *places.max(0)]}
            (root / part / sequence / "meta" / f"{number:04}.pkl").write_bytes(pickle.dumps(labels, 2))
            _write_image(root / part / sequence / "rgb" / f"{number:04}{suffix}", number)
    if evaluation_labels:
        listed = [truth(number) for number in reversed(range(frames))]
        (root / "evaluation_verts.json").write_text(json.dumps([(t[0] @ OPENGL).tolist() for t in listed]))
        (root / "evaluation_xyz.json").write_text(json.dumps([(t[1][MANO_JOINTS] @ OPENGL).tolist() for t in listed]))
    return root


def write_dexycb(root):
    """Two subjects with five sequences each, the second of a left hand. Only frames 0 and 4 pass the paper's filter."""
    fx, fy, cx, cy = INTRINSICS
    for folder in ("intrinsics", "mano_someone_right"):
        (root / "calibration" / folder).mkdir(parents=True)
    calibration = f"color:\n  fx: {fx}\n  fy: {fy}\n  ppx: {cx}\n  ppy: {cy}\nextrinsics: !!python/tuple\n- 1.0\n"
    (root / f"calibration/intrinsics/{CAMERA}_640x480.yml").write_text(calibration)
    (root / "calibration/mano_someone_right/mano.yml").write_text("betas:\n" + "- 0.0\n" * 10)
    for subject in ("20200709-subject-01", "20200820-subject-03"):
        for index in range(5):
            folder = root / subject / f"{subject[:8]}_14000{index}" / CAMERA
            folder.mkdir(parents=True)
            hands = f"mano_sides:\n- {'left' if index == 1 else 'right'}\nmano_calib:\n- someone_right\n"
            (folder.parent / "meta.yml").write_text(f"ycb_ids:\n- 2\n- 5\nycb_grasp_ind: 1\nnum_frames: 5\n{hands}")
            for number in range(5):
                vertices, joints, translation = truth(number)
                joints[4::4] = vertices[[745, 317, 444, 556, 673]]
                wrist = joints[0] - HAND.regressor[0] @ HAND.vertices
                if number == 1:  # no hand
                    joints = -np.ones((21, 3))
                elif number == 2:  # not touching
                    translation = translation + np.array([0, 0, 0.3])
                elif number == 3:  # partly out of view
                    joints, translation = (points + np.array([0.33, 0, 0]) for points in (joints, translation))
                poses = np.stack([np.eye(3, 4), np.c_[ROTATION, translation]])
                flat = np.r_[HAND_TURN.as_rotvec(), np.full(45, -0.1), wrist]
                np.savez(folder / f"labels_{number:06}.npz", joint_3d=joints[None], pose_y=poses, pose_m=flat[None])
                if number in (0, 4):
                    _write_image(folder / f"color_{number:06}.jpg", number)
    return root
