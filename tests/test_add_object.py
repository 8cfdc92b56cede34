"""`handhold add-object`: reading scans as users save them, and the bundle that comes out. Accuracy takes too long."""

import shutil
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import trimesh
from PIL import Image
from typer.testing import CliRunner

from grasps import HAND, TEMPLATES
from handhold import InputError, Predictor
from handhold.attention import AttentionProbe
from handhold.backends import open_backend
from handhold.bundle.manifest import Bundle, shipped_folder
from handhold.bundle.templates import Template
from handhold.images import load_image
from handhold.pipeline.batching import run_together
from handhold.pipeline.compact import CompactEstimator
from handhold.pipeline.crops import Picture
from handhold.pipeline.estimates import Hints
from handhold.synthetic.scenes.textures import SIZE
from handhold.training.add_object import bundles
from handhold.training.add_object.bundles import REPORT_FILE, Addition, add_object
from handhold.training.add_object.material import write_material
from handhold.training.add_object.scan import painted, read_scan
from handhold_app.application import WEB
from handhold_app.cli import app

ORIGIN = np.array([0.4, -0.2, 0.1])  # scanners seldom centre what they save
RED, BLUE = (220, 20, 20), (20, 20, 220)


def brick(kind="texture", scale=1.0):
    """Red where z is low, and blue where it is high."""
    mesh = trimesh.creation.box([0.04, 0.06, 0.1]).subdivide().subdivide().subdivide()
    if kind == "texture":
        image = Image.fromarray(np.repeat([[BLUE] * 8, [RED] * 8], 32, axis=0).astype(np.uint8))
        uv = np.c_[np.full(len(mesh.vertices), 0.5), 0.5 + 9 * mesh.vertices[:, 2]]
        mesh.visual = trimesh.visual.TextureVisuals(uv, image=image)
    elif kind == "vertex":
        mesh.visual.vertex_colors = np.where(mesh.vertices[:, 2:] < 0, RED, BLUE).astype(np.uint8)
    elif kind == "face":
        mesh.visual.face_colors = np.where(mesh.triangles_center[:, 2:] < 0, RED, BLUE).astype(np.uint8)
    return mesh.apply_translation(ORIGIN).apply_scale(scale)


def saved(mesh, path):
    mesh.export(path)
    return path


@pytest.mark.parametrize(
    ("kind", "suffix"),
    [("texture", "glb"), ("texture", "obj"), ("vertex", "glb"), ("vertex", "obj"), ("vertex", "ply"), ("face", "ply")],
)
def test_every_kind_of_colour_lands_in_its_place(tmp_path, kind, suffix):
    scan = read_scan(saved(brick(kind, 1000), tmp_path / f"brick.{suffix}"), "mm")
    np.testing.assert_allclose(scan.bounds.mean(0), ORIGIN, atol=1e-6)
    shape = brick(None)
    mesh, uv, texture = painted(Template("brick", shape.vertices, shape.faces), scan)
    columns, rows = (uv[mesh.faces].mean(1) * SIZE).astype(int).T
    heights = mesh.triangles_center[:, 2] - ORIGIN[2]
    colours = np.array(texture)[rows, columns].astype(int)
    assert np.abs(colours[heights < -0.02] - RED).max() < 5
    assert np.abs(colours[heights > 0.02] - BLUE).max() < 5


def test_a_scene_of_moved_parts_is_read_as_one_mesh(tmp_path):
    scene = trimesh.Scene()
    for height, colour in [(-0.025, RED), (0.025, BLUE)]:
        part = trimesh.creation.box([0.04, 0.06, 0.05])
        part.visual = trimesh.visual.TextureVisuals(
            material=trimesh.visual.material.PBRMaterial(baseColorFactor=colour)
        )
        scene.add_geometry(
            part, transform=trimesh.transformations.translation_matrix(ORIGIN + np.array([0, 0, height]))
        )
    scan, shape = read_scan(saved(scene, tmp_path / "parts.glb"), "m"), brick(None)
    mesh, uv, texture = painted(Template("brick", shape.vertices, shape.faces), scan)
    columns, rows = (uv[mesh.faces].mean(1) * SIZE).astype(int).T
    assert np.array_equal(np.array(texture)[rows, columns].argmax(1) == 0, mesh.triangles_center[:, 2] < ORIGIN[2])


def test_a_mesh_in_millimetres_is_caught(tmp_path):
    result = CliRunner().invoke(app, ["add-object", str(saved(brick(scale=1000), tmp_path / "brick.glb"))])
    assert isinstance(result.exception, InputError) and "--units mm if it is 10.0 cm" in str(result.exception)


@pytest.mark.parametrize("lost", ["*.png", "*.mtl"])
def test_an_obj_without_its_texture_is_refused(tmp_path, lost):
    path = saved(brick(), tmp_path / "brick.obj")
    next(tmp_path.glob(lost)).unlink()
    with pytest.raises(InputError, match="no colours"):
        read_scan(path, "m")


def test_what_is_not_a_coloured_surface_is_refused(tmp_path):
    (tmp_path / "cut.glb").write_bytes(b"glTF")
    cloud = saved(trimesh.PointCloud(brick().vertices), tmp_path / "cloud.ply")
    plain = saved(brick(None), tmp_path / "plain.ply")
    for path, message in [(tmp_path / "cut.glb", "Cannot read"), (cloud, "point cloud"), (plain, "no colours")]:
        with pytest.raises(InputError, match=message):
            read_scan(path, "m")


@pytest.mark.parametrize(
    ("name", "message"), [("Mug", "taken"), ("none", "taken"), ("../a", "cannot name"), ("a", "empty")]
)
def test_a_bad_name_or_a_used_folder_is_refused_at_once(tmp_path, name, message):
    with pytest.raises(InputError, match=message):
        add_object(Addition(saved(brick(), tmp_path / "a.glb"), name, "m", 30), Bundle.open(shipped_folder()), tmp_path)


def test_the_new_bundle_serves_the_object_in_its_own_frame_and_the_others_as_before(tmp_path, monkeypatch):
    monkeypatch.setattr(bundles, "VARIETY", 16)
    monkeypatch.setattr(bundles, "write_material", lambda a, b, others, *rest: write_material(a, b, others[:1], *rest))
    addition = Addition(saved(brick(), tmp_path / "brick.glb"), "000_brick", "m", minutes=0.1, grasps=30, held_out=3)
    report = add_object(addition, Bundle.open(shipped_folder()), tmp_path / "bundle")
    assert "× 100 mm. Symmetries: 2, 2." in report and "| told the object |" in report
    assert (tmp_path / "bundle" / REPORT_FILE).read_text(encoding="utf-8") == report
    before, after, image = Predictor(), Predictor(tmp_path / "bundle"), WEB / "example.jpg"
    assert list(after.objects) == [*before.objects, "000_brick"] and after.info.version != before.info.version
    np.testing.assert_allclose(after.objects["000_brick"].centre, ORIGIN, atol=0.001)
    old, new = (predictor.predict(image, object="mustard_bottle") for predictor in (before, after))
    np.testing.assert_array_equal(new.object.vertices, old.object.vertices)
    told, fallback = (p.predict(image, object="brick") for p in (after, Predictor(tmp_path / "bundle", "torch")))
    centres = [result.camera.project(result.object.vertices.mean(0)[None]) for result in (told, old)]
    assert told.object.name == "000_brick" and np.linalg.norm(centres[0] - centres[1]) < 0.2 * told.camera.width
    np.testing.assert_allclose(fallback.object.vertices, told.object.vertices, atol=5e-4)
    attention = AttentionProbe(tmp_path / "bundle").attend(image, object="brick")
    np.testing.assert_allclose(attention.hand_to_object.sum(1), np.ones(778), atol=1e-4)
    shutil.rmtree(tmp_path / "bundle")


@pytest.mark.parametrize(
    ("odds", "distances", "named"),
    [(50, (1, 1), "006_mustard_bottle"), (1e4, (1, 1), "twin"), (50, (2, 1), "twin"), (0.1, (2, 1), None)],
    ids=["fairly sure", "very sure", "the YCB object's size does not fit", "neither fits"],
)
def test_an_added_object_overrules_a_sure_ycb_name_only_with_good_reason(odds, distances, named):
    """The added object is the example's own bottle. Its stage answers as the shipped one does, at the given odds."""
    real, templates = open_backend(Bundle.open(shipped_folder()), "onnx", "cpu"), list(TEMPLATES.values())
    templates.append(replace(TEMPLATES["006_mustard_bottle"], name="twin"))

    def answer(graph, inputs):
        if not graph.startswith("object"):
            return real.run([(graph.removesuffix("_1"), inputs)])[0]
        added, (outputs,) = graph != "object", real.run([("object", inputs | {"prior": np.zeros(21, np.float32)})])
        names = np.log([odds, 1]) if added else outputs["names"]
        return outputs | {"names": names, "translation": outputs["translation"] * distances[added]}

    backend = SimpleNamespace(run=lambda requests: [answer(*request) for request in requests])
    picture = Picture(load_image(WEB / "example.jpg"), (600, 600, 191.5, 191.5))
    held = run_together(backend, [CompactEstimator(HAND, templates, added=1).estimate(picture, Hints())])[0].object
    assert (held and templates[held.number].name) == named
