import pickle
import struct

import numpy as np
import pytest
import scipy.sparse
import trimesh

from handhold.errors import ModelError
from handhold.mano import load_mano_faces
from support import SHARED
from support.grasps import HAND

REFERENCE = SHARED / "hand/mano_order_right.obj"


def python2_pickle(faces):
    """What Python 2 writes for a dictionary with a chumpy object and a uint32 array: its strings are bytes."""
    data = faces.astype("<u4").tobytes()
    return (
        b"\x80\x02}(U\tshapedirscchumpy.reordering\nSelect\n)\x81}U\x0b_dirty_varsc__builtin__\nset\n]\x85Rsb"
        b"U\x01fcnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b\x87R"
        b"(K\x01M\x02\x06K\x03\x86cnumpy\ndtype\nU\x02u4K\x00K\x01\x87R(K\x03U\x01<NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xff"
        b"K\x00tb\x89T" + struct.pack("<I", len(data)) + data + b"tbu."
    )


def test_a_python_2_pickle_is_read_without_chumpy(tmp_path):
    (tmp_path / "MANO_RIGHT.pkl").write_bytes(python2_pickle(HAND.faces))
    assert np.array_equal(load_mano_faces(tmp_path / "MANO_RIGHT.pkl"), HAND.faces)


@pytest.mark.parametrize("protocol", range(6))
@pytest.mark.parametrize("order", "CF")
def test_pickles_are_read_and_their_code_is_not_run(tmp_path, protocol, order):
    class Touch:
        def __reduce__(self):
            return open, (str(tmp_path / "touched"), "w")

    model = {"J_regressor": scipy.sparse.eye(3).tocsc(), "x": Touch(), "f": HAND.faces.astype(np.uint32, order=order)}
    (tmp_path / "mano.pkl").write_bytes(pickle.dumps(model, protocol))
    assert np.array_equal(load_mano_faces(tmp_path / "mano.pkl"), HAND.faces)
    assert not (tmp_path / "touched").exists()


@pytest.mark.parametrize("suffix", ["obj", "ply", "glb", "off", "npz"])
def test_meshes_keep_their_order(tmp_path, suffix):
    path = tmp_path / f"hand.{suffix}"
    if suffix == "npz":
        np.savez(path, f=HAND.faces)
    else:
        trimesh.Trimesh(HAND.vertices, HAND.faces, process=False).export(path)
    assert np.array_equal(load_mano_faces(path), HAND.faces)


@pytest.mark.skipif(not REFERENCE.exists(), reason="needs ../shared/hand/mano_order_right.obj")
def test_a_mesh_in_manos_own_topology_is_accepted():
    assert np.array_equal(load_mano_faces(REFERENCE), trimesh.load_mesh(REFERENCE, process=False).faces)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("missing.pkl", None),
        ("empty.pkl", b""),
        ("list.pkl", pickle.dumps([1])),
        ("cut.pkl", python2_pickle(HAND.faces)[:5000]),
        ("repeated.pkl", python2_pickle(HAND.faces[[0, *range(1537)]])),
        ("beyond.pkl", python2_pickle(HAND.faces + 1)),
        ("triangle.obj", b"f 1 2 3"),
        ("notes.txt", b"words"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_anything_else_is_a_model_error(tmp_path, name, content):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(ModelError, match=name):
        load_mano_faces(tmp_path / name)
