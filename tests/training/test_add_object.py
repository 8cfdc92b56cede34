"""`handhold add-object`: the bundle that comes out. Accuracy takes too long."""

import shutil
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from typer.testing import CliRunner

from handhold import InputError, Predictor
from handhold.attention import AttentionProbe
from handhold.backends import open_backend
from handhold.bundle.manifest import Bundle, shipped_folder
from handhold.images import load_image
from handhold.pipeline.batching import run_together
from handhold.pipeline.compact import CompactEstimator
from handhold.pipeline.config import load_config
from handhold.pipeline.crops import Picture
from handhold.pipeline.estimates import Hints
from handhold.training.add_object import bundles
from handhold.training.add_object.bundles import REPORT_FILE, Addition, add_object
from handhold.training.add_object.material import write_material
from handhold_app.cli import app
from support.bricks import ORIGIN, brick, saved
from support.example import EXAMPLE
from support.grasps import HAND, TEMPLATES


def test_a_mesh_in_millimetres_is_caught(tmp_path):
    result = CliRunner().invoke(app, ["add-object", str(saved(brick(scale=1000), tmp_path / "brick.glb"))])
    assert isinstance(result.exception, InputError) and "--units mm if it is 10.0 cm" in str(result.exception)


@pytest.mark.parametrize(
    ("name", "message"), [("Mug", "taken"), ("none", "taken"), ("../a", "cannot name"), ("a", "empty")]
)
def test_a_bad_name_or_a_used_folder_is_refused_at_once(tmp_path, name, message):
    with pytest.raises(InputError, match=message):
        add_object(Addition(saved(brick(), tmp_path / "a.glb"), name, "m", 30), Bundle.open(shipped_folder()), tmp_path)


@pytest.mark.slow
def test_the_new_bundle_serves_the_object_in_its_own_frame_and_the_others_as_before(tmp_path, monkeypatch, caplog):
    caplog.set_level("INFO", bundles.__name__)
    monkeypatch.setattr(bundles, "VARIETY", 16)
    monkeypatch.setattr(bundles, "write_material", lambda a, b, others, *rest: write_material(a, b, others[:1], *rest))
    addition = Addition(saved(brick(), tmp_path / "brick.glb"), "000_brick", "m", minutes=0.03, grasps=30, held_out=3)
    report = add_object(addition, Bundle.open(shipped_folder()), tmp_path / "bundle")
    steps = [record.message[:3] for record in caplog.records if record.name == bundles.__name__]
    assert steps == [f"{step}/6" for step in range(1, 7)]
    assert "× 100 mm. Symmetries: 2, 2." in report and "| told the object |" in report
    assert (tmp_path / "bundle" / REPORT_FILE).read_text(encoding="utf-8") == report
    before, after, image = Predictor(), Predictor(tmp_path / "bundle"), EXAMPLE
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
    picture = Picture(load_image(EXAMPLE), (600, 600, 191.5, 191.5))
    estimator = CompactEstimator(HAND, templates, load_config(Bundle.open(shipped_folder())), added=1)
    held = run_together(backend, [estimator.estimate(picture, Hints())])[0][0].object
    assert (held and templates[held.number].name) == named
