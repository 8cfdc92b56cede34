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
from handhold.bundle.manifest import Bundle, added_weights, shipped_folder
from handhold.images import load_image
from handhold.modeling import checkpoint
from handhold.modeling.compact.network import load_added
from handhold.pipeline.batching import run_together
from handhold.pipeline.compact import CompactEstimator
from handhold.pipeline.config import load_config
from handhold.pipeline.crops import Picture
from handhold.pipeline.estimates import Hints
from handhold.synthetic.assets.objects import make_template
from handhold.training.add_object import bundles
from handhold.training.add_object.bundles import REPORT_FILE, WORK_FOLDER, Addition, add_object
from handhold_app.cli import app
from support.bricks import ORIGIN, brick, saved
from support.example import EXAMPLE
from support.grasps import HAND, TEMPLATES
from support.shipped import shipped_backend


def test_a_mesh_in_millimetres_is_caught(tmp_path):
    result = CliRunner().invoke(app, ["add-object", str(saved(brick(scale=1000), tmp_path / "brick.glb"))])
    assert isinstance(result.exception, InputError) and "--units mm if it is 10.0 cm" in str(result.exception)


@pytest.mark.parametrize(
    ("name", "message"),
    [("Mug", "taken"), ("none", "taken"), ("unknown", "taken"), ("../a", "cannot name"), ("a", "empty")],
)
def test_a_bad_name_or_a_used_folder_is_refused_at_once(tmp_path, name, message):
    with pytest.raises(InputError, match=message):
        add_object(Addition(saved(brick(), tmp_path / "a.glb"), name, "m", 30), Bundle.open(shipped_folder()), tmp_path)


def interrupt(*_):
    raise KeyboardInterrupt


@pytest.mark.slow
def test_a_resumed_run_serves_the_object_in_its_own_frame_and_the_others_as_before(tmp_path, monkeypatch, caplog):
    caplog.set_level("INFO", bundles.__name__)
    base, output = Bundle.open(shipped_folder()), tmp_path / "bundle"
    addition = Addition(saved(brick(), tmp_path / "a.glb"), "000_brick", "m", 0.01, views=24, variety=6, held_out=2)
    template = make_template(addition.name, brick())
    monkeypatch.setattr(bundles, "make_template", lambda *_: template)  # once is enough for both runs
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(bundles, "write_bundle", interrupt)
        add_object(addition, base, output)
    with pytest.raises(InputError, match="unfinished run with another scan or other options"):
        add_object(replace(addition, name="other"), base, output)
    trained = checkpoint.load(output / WORK_FOLDER / "heads.safetensors")[0]
    caplog.clear()
    report = add_object(addition, base, output)

    steps = [record.message for record in caplog.records if record.name == bundles.__name__]
    assert [step[:3] for step in steps] == [f"{step}/6" for step in range(1, 7)] and "Resuming" in steps[3]
    assert load_added(output / added_weights(1)).heads.search.votes[1].bias.equal(trained["search.votes.1.bias"])
    assert "× 100 mm. Symmetries: 2, 2." in report and "| told the object |" in report
    assert (output / REPORT_FILE).read_text(encoding="utf-8") == report and not (output / WORK_FOLDER).exists()
    before, after, probe = Predictor(backend=shipped_backend()), Predictor(output), AttentionProbe(output)
    assert list(after.objects) == [*before.objects, "000_brick"] and after.info.version != before.info.version
    np.testing.assert_allclose(after.objects["000_brick"].centre, ORIGIN, atol=0.001)
    old, new = (predictor.predict(EXAMPLE) for predictor in (before, after))
    np.testing.assert_array_equal(new.object.vertices, old.object.vertices)
    told, attention = after.predict(EXAMPLE, object="brick"), probe.attend(EXAMPLE, object="brick")
    assert told.object.name == attention.prediction.object.name == "000_brick"
    assert np.isfinite(told.object.vertices).all() and told.object.confidence < 0.5
    np.testing.assert_allclose(attention.hand_to_object.sum(1), np.ones(778), atol=1e-4)
    shutil.rmtree(output)


@pytest.mark.parametrize(
    ("odds", "distances", "named"),
    [(50, (1, 1), "006_mustard_bottle"), (1e4, (1, 1), "twin"), (50, (2, 1), "twin"), (0.1, (2, 1), None)],
    ids=["fairly sure", "very sure", "the YCB object's size does not fit", "neither fits"],
)
def test_an_object_with_its_own_stage_overrules_a_sure_ycb_name_only_with_good_reason(odds, distances, named):
    """Release 0.1 added such ones. This is the example's bottle, whose stage answers at the given odds."""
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
    held = run_together(backend, [estimator.estimate(picture, Hints(unnamed_objects=False))])[0][0].object
    assert (held and held.template.name) == named
