import numpy as np
import pytest
import trimesh
from scipy.spatial.transform import Rotation
from typer.testing import CliRunner

from handhold.bundle.templates import load_templates, save_templates
from handhold.errors import ModelError
from handhold_app.cli import app
from support import SHARED
from support.grasps import TEMPLATES, surface

SCANS = SHARED / "ycb"


@pytest.fixture
def objects():
    return pytest.importorskip("handhold.synthetic.assets.objects", reason="needs the assets extra")


def check_mesh(template):
    mesh = trimesh.Trimesh(template.vertices, template.faces)
    assert template.vertices.shape == mesh.vertices.shape == (1000, 3)
    assert template.vertices.dtype == np.float32
    assert mesh.is_volume and mesh.body_count == 1
    assert mesh.vertex_degree.max() <= 9
    assert mesh.edges_unique_length.std() < 0.4 * mesh.edges_unique_length.mean()
    return mesh


@pytest.mark.parametrize("name", TEMPLATES)
def test_shipped_templates_are_even_solids_that_their_symmetries_preserve(name):
    template = TEMPLATES[name]
    check_mesh(template)
    transforms = template.symmetry_transforms(steps=7)
    assert np.allclose(transforms[0], np.eye(4))
    for transform in transforms:
        distances, _ = surface(name).query(trimesh.transform_points(template.vertices, transform))
        assert np.abs(distances).mean() < 0.003  # the boxes are dented


def test_vessels_are_hollow_and_handles_open():
    assert len(TEMPLATES) == 21
    for name in ("024_bowl", "025_mug"):
        assert surface(name).query(np.zeros((1, 3)))[0][0] > 0.015
    for name, holes in {"025_mug": 1, "019_pitcher_base": 1, "037_scissors": 2}.items():
        assert len(TEMPLATES[name].faces) >= 1996 + 4 * holes


@pytest.mark.skipif(not SCANS.is_dir(), reason="needs the YCB scans in ../shared/ycb")
@pytest.mark.parametrize("name", TEMPLATES)
def test_shipped_templates_lie_on_their_scans(objects, name):
    for distances in objects.deviation(TEMPLATES[name], trimesh.load_mesh(SCANS / f"{name}.glb"), 1000):
        assert distances.mean() < 0.0005 and distances.max() < 0.006


def test_templates_survive_the_file_and_keep_their_order(tmp_path):
    save_templates(tmp_path / "objects", [TEMPLATES["025_mug"], TEMPLATES["024_bowl"]])
    loaded = load_templates(tmp_path / "objects")
    assert list(loaded) == ["025_mug", "024_bowl"]
    for name, template in loaded.items():
        assert np.array_equal(template.vertices, TEMPLATES[name].vertices)
        assert np.array_equal(template.faces, TEMPLATES[name].faces)
        assert template.symmetries == TEMPLATES[name].symmetries


@pytest.mark.parametrize("content", [b"", b"text", b"PK\x03\x04cut off"])
def test_a_damaged_file_is_a_model_error(tmp_path, content):
    (tmp_path / "objects.npz").write_bytes(content)
    with pytest.raises(ModelError, match=r"objects\.npz"):
        load_templates(tmp_path / "objects.npz")


@pytest.mark.slow
def test_a_tilted_box_with_a_gap_and_an_inner_shell_becomes_one_solid(objects):
    box = trimesh.creation.box((0.05, 0.05, 0.12)).subdivide().subdivide().subdivide()
    scan = trimesh.Trimesh(box.vertices, box.faces[2:]) + trimesh.creation.icosphere(1, 0.01)
    scan.vertices = Rotation.from_rotvec([0.3, 0.5, 0.2]).apply(np.array(scan.vertices)) + np.array([0.1, 0, 0])
    template = objects.make_template("box", scan)
    assert check_mesh(template).volume == pytest.approx(box.volume, rel=0.02)
    assert [symmetry["order"] for symmetry in template.symmetries] == [4, 2]
    assert len(template.symmetry_transforms()) == 8


@pytest.mark.slow
def test_the_command_builds_a_ring_with_its_hole_and_round_axis(objects, tmp_path):
    trimesh.creation.torus(0.04, 0.01).export(tmp_path / "ring.ply")
    result = CliRunner().invoke(app, ["build-objects", str(tmp_path), "-o", str(tmp_path / "out.npz")])
    assert result.exit_code == 0, result.output
    ring = load_templates(tmp_path / "out.npz")["ring"]
    assert check_mesh(ring).euler_number == 0
    assert ring.size == pytest.approx([0.1, 0.1, 0.02], abs=0.001)
    assert ring.symmetries[0]["order"] is None
    assert ring.symmetries[0]["axis"] == pytest.approx([0, 0, 1], abs=0.01)
