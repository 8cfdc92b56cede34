"""`hand.mano`, as smplx reads it. MANO may not be passed on, so its files are stood in for by our own hand."""

import io
import pickle

import numpy as np
import pytest
import scipy.sparse
import smplx
import torch
from scipy.spatial.transform import Rotation

from handhold import ModelError, Predictor
from handhold.formats import from_dict, to_dict, to_npz
from handhold.geometry.hand_rig import served_rig
from handhold.geometry.skeleton import BONE_JOINTS, BONE_PARENTS, MANO_BONES
from handhold.pipeline.mano_fit import ManoFit
from support.example import IMAGE
from support.grasps import HAND, random_parameters
from support.shipped import shipped_backend


def write_stand_in(path, left=False, mirror_shapes=True):
    """Like MANO, it lies along x with its wrist 9 cm from the origin, and its fingers are bent a little."""
    rng, rig, mirror = np.random.default_rng(0), served_rig(), np.array([-1 if left else 1, 1, 1])
    flat = random_parameters(5)
    flat.pose[:] *= 0.2
    flat.pose[0], flat.shape[:], flat.wrist[:] = Rotation.from_euler("xz", [-90, 90], True).as_rotvec(), 1, [0.09, 0, 0]
    template = rig.vertices(flat)
    centred = template - template.mean(0)
    shapes = np.stack([0.06 * centred, *(centred @ rng.normal(0, 0.01, (3, 3)) for _ in range(9))], axis=2)
    model = {
        "v_template": template * mirror,
        "shapedirs": shapes * (mirror[:, None] if mirror_shapes else 1),
        "J_regressor": scipy.sparse.csc_matrix(HAND.regressor[np.take(BONE_JOINTS, MANO_BONES)].astype(float)),
        "weights": rig.weights,
        "kintree_table": np.array([[2**32 - 1, *BONE_PARENTS[1:]], range(16)]),
        "hands_components": np.eye(45),
        "hands_mean": np.full(45, 0.1),
        "f": HAND.faces[:, ::-1] if left else HAND.faces,
    }
    corrections = np.einsum("vb,bip->vip", rig.weights, rng.normal(0, 0.0004, (16, 3, 135)))
    signs = np.tile(np.outer(mirror, mirror).ravel(), 15)
    model["posedirs"] = corrections * mirror[:, None] * signs
    path.write_bytes(pickle.dumps(model, 2))
    return path


def mean_error(path, side, mano, vertices):
    layer = smplx.MANO(str(path), is_rhand=side == "right", use_pca=False, flat_hand_mean=True)
    posed = layer(**{name: torch.tensor(values, dtype=torch.float32)[None] for name, values in vars(mano).items()})
    return np.linalg.norm(posed.vertices[0].numpy() - vertices, axis=1).mean()


@pytest.mark.parametrize(("side", "left_file_is_beside"), [("right", False), ("left", False), ("left", True)])
def test_smplx_gives_the_mesh_back(tmp_path, side, left_file_is_beside):
    path = right = write_stand_in(tmp_path / "MANO_RIGHT.pkl")
    if left_file_is_beside:
        path = write_stand_in(tmp_path / "MANO_LEFT.pkl", left=True, mirror_shapes=False)
    elif side == "left":
        path = write_stand_in(tmp_path / "mirror_image.pkl", left=True)
    fit = ManoFit(right)
    for seed in range(4):
        vertices = served_rig().vertices(random_parameters(seed, side))
        assert mean_error(path, side, fit(vertices, side), vertices) < 0.003


@pytest.mark.slow
def test_a_model_file_adds_mano_to_every_format_and_a_mesh_does_not(tmp_path):
    path = write_stand_in(tmp_path / "MANO_RIGHT.pkl")
    prediction = from_dict(to_dict(Predictor(backend=shipped_backend(), mano=path).predict(IMAGE, max_hands=1)))
    hand = prediction.hand
    assert hand.side == "right" and mean_error(path, "right", hand.mano, hand.vertices) < 0.003
    assert np.allclose(np.load(io.BytesIO(to_npz(prediction)))["hand_mano_hand_pose"], hand.mano.hand_pose)
    np.savez(tmp_path / "faces.npz", f=HAND.faces)
    assert (
        "mano"
        not in to_dict(Predictor(backend=shipped_backend(), mano=tmp_path / "faces.npz").predict(IMAGE, max_hands=1))[
            "hand"
        ]
    )


def test_the_left_file_alone_is_refused(tmp_path):
    with pytest.raises(ModelError, match="is a left hand"):
        ManoFit(write_stand_in(tmp_path / "MANO_LEFT.pkl", left=True))
