"""The thresholds travel in the bundle, and are read from it."""

import json
from dataclasses import asdict

import numpy as np
import pytest

from handhold import ModelError
from handhold.bundle.manifest import CONFIG_FILE, Bundle, shipped_folder
from handhold.modeling.registry import model_spec
from handhold.pipeline.config import HandConfig, PipelineConfig, load_config
from handhold.pipeline.hand import joint_confidence
from handhold.predictor import Predictor
from support.example import IMAGE
from support.shipped import shipped_backend

SHIPPED = Bundle.open(shipped_folder())
STORED = json.loads((SHIPPED.folder / CONFIG_FILE).read_text())


def bundle_with(folder, name, content):
    """The shipped bundle, with the file `name` in place of its configuration."""
    files = [file for file in SHIPPED.manifest.files if file != CONFIG_FILE]
    for file in files:
        (folder / file).symlink_to(SHIPPED.folder / file)
    (folder / name).write_text(json.dumps(content))
    return Bundle.seal(folder, SHIPPED.manifest.name, 1, [*files, name])


def test_the_shipped_bundle_states_every_threshold():
    assert asdict(load_config(SHIPPED)) == STORED


def test_a_bundle_with_only_a_calibration_gets_the_default_thresholds(tmp_path):
    bundle = bundle_with(tmp_path, CONFIG_FILE, {"calibration": STORED["calibration"]})
    assert load_config(bundle) == PipelineConfig(load_config(SHIPPED).calibration)


def test_a_threshold_in_the_bundle_decides_the_answer(tmp_path):
    bundle_with(tmp_path, CONFIG_FILE, STORED | {"hand": {"min_rank": 1000}})
    backend = shipped_backend()
    assert Predictor(backend=backend).predict(IMAGE).hand
    assert Predictor(tmp_path, backend).predict(IMAGE).hand is None


@pytest.mark.parametrize(
    ("change", "named"),
    [({"hand": {"min_rnak": 1}}, "min_rnak"), ({"hand": {"min_rank": "1"}}, "hand.min_rank"), ({"foot": {}}, "foot")],
)
def test_a_faulty_configuration_is_an_error_that_names_the_fault(tmp_path, change, named):
    with pytest.raises(ModelError, match=named):
        load_config(bundle_with(tmp_path, CONFIG_FILE, STORED | change))


def test_an_unknown_model_is_an_error_that_lists_the_known_ones():
    with pytest.raises(ModelError, match=r"'huge'.*compact"):
        model_spec("huge")


def test_joint_confidence_is_the_chance_of_an_error_under_two_centimetres():
    errors = np.random.default_rng(0).exponential([0.005, 0.02, 0.08], (20_000, 3))
    np.testing.assert_allclose(
        joint_confidence(errors.mean(0) / HandConfig.photograph_error, HandConfig()), (errors < 0.02).mean(0), atol=0.01
    )
