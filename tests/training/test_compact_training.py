"""`handhold train` and `handhold export` for the compact network."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from handhold import ModelError, Predictor
from handhold.bundle.manifest import WEIGHTS_FILE, Bundle, shipped_folder
from handhold.export.compact import export
from handhold.modeling import checkpoint
from handhold.modeling.compact.network import GEOMETRY, load_network
from handhold.modeling.layers.graph import neighbour_table, sum_neighbours
from handhold.modeling.layers.mobile import MobileEncoder
from handhold.modeling.weights import LEAST_PACKED
from handhold.synthetic.scenes.layout import lay_out
from handhold.synthetic.scenes.library import Library
from handhold.synthetic.scenes.raster import cell_places, on_plane
from handhold.synthetic.scenes.render import render
from handhold.training.compact import batches
from handhold.training.compact.losses import CompactLosses
from handhold.training.compact.trainer import rebase
from handhold.training.runs import keep_meshes, load_meshes
from support.commands import handhold, log_of
from support.dataset_trees import HAND
from support.example import EXAMPLE


def arguments(material, output, steps, *more):
    options = ["--steps", steps, "--batch-size", 4, "--variety", 8, "--save-seconds", 0, "--device", "cpu", *more]
    return ["train", "--material", material, "-o", output, *options]


@pytest.fixture(scope="module")
def library(material):
    return Library(material, torch.device("cpu"), 8)


@pytest.fixture(scope="module")
def scenes(library):
    torch.manual_seed(0)
    return render(library, lay_out(library, 12, (0.7, 0.0, 0.3)))


def with_dots(scenes, points):
    """In black, but for a white dot on each scene's point (B, 3)."""
    size = scenes.image.shape[-1]
    offsets = cell_places(size, points.device) - (on_plane(points) / scenes.tan[:, None])[:, None, None]
    dots = 255 * (-offsets.square().sum(3) * (size / 8) ** 2).exp()
    return replace(scenes, image=dots[:, None].expand(-1, 3, -1, -1).byte())


def assert_dots_lie_on(batch, points):
    weights = (batch.image.mean(1) - 0.1).clamp(min=0)[..., None]
    dots = (weights * cell_places(batch.image.shape[-1], points.device)).sum((1, 2)) / weights.sum((1, 2))
    expected = on_plane(points) / batch.tan[:, None]
    inside = (expected.abs().amax(1) < 0.8) & dots.isfinite().all(1)
    assert inside.sum() >= 6
    torch.testing.assert_close(dots[inside], expected[inside], atol=0.03, rtol=0)


def chirality(points):
    """The sign of the volume that a hand's mesh encloses, which a mirror swaps."""
    vertices = points[:, 21:] - points[:, 21:].mean(1, keepdim=True)
    return torch.linalg.det(vertices[:, torch.tensor(HAND.faces).long()]).sum(1).sign()


def test_labels_follow_the_pixels_into_crops_that_show_right_hands_unless_they_say_so(scenes, library):
    torch.manual_seed(0)
    hands = batches.hand_crops(with_dots(scenes, scenes.joints[:, 17]), batches.hand_aims(scenes, 4, 0.4))
    assert_dots_lie_on(hands, hands.points[:, 17])
    assert scenes.left.any() and not scenes.left.all() and hands.right[:4].all() and not hands.right.all()
    right = chirality(torch.tensor(np.vstack([np.zeros((21, 3)), HAND.vertices]))[None])
    assert torch.equal(chirality(hands.points) == right, hands.right)
    things = batches.object_batch(with_dots(scenes, scenes.translation[:, 0]), library)
    assert_dots_lie_on(things, things.translation)
    torch.testing.assert_close(torch.linalg.det(things.rotation), torch.ones(12))


@torch.no_grad()
def test_the_logged_error_is_in_millimetres(scenes):
    torch.manual_seed(0)
    network, batch = load_network(shipped_folder() / WEIGHTS_FILE), batches.hand_batch(scenes[:2], 2)
    model = CompactLosses(network, torch.tensor(HAND.faces).long(), ablation=False)
    points = batch.points.clone()
    points[:, :21] = network.grasp.regressor @ model.hand(batch)[1].vertices
    points[:, 1:21, 0] += 0.021  # metres, on all joints but the wrist
    assert model.hand(batch._replace(points=points))[0]["hand_mm"].item() == pytest.approx(20, abs=0.2)


@pytest.mark.slow
def test_a_seed_repeats_a_run_from_the_pretrained_encoders(material, tmp_path):
    for name in ("first", "second"):
        handhold(*arguments(material, tmp_path / name, 1))
    (first,), (second,) = log_of(tmp_path / "first"), log_of(tmp_path / "second")
    assert first | {"seconds": 0} == pytest.approx(second | {"seconds": 0}, rel=1e-3)
    assert first["samples"] == 4 and (tmp_path / "first/preview_0000001.jpg").is_file()


@pytest.mark.slow
def test_every_stage_learns_and_two_exports_agree_and_serve(material, tmp_path):
    hand, templates = load_meshes(shipped_folder())
    templates["025_mug"] = replace(templates["025_mug"], vertices=1.1 * templates["025_mug"].vertices)
    keep_meshes(tmp_path / "meshes", replace(hand, vertices=1.1 * hand.vertices), templates)
    options = ["--start-from", shipped_folder(), "--rate", 0.05, "--ablation"]
    handhold(*arguments(material, tmp_path / "run", 1, *options, "--meshes", tmp_path / "meshes"))
    with pytest.raises(ModelError, match="other meshes"):
        handhold(*arguments(material, tmp_path / "run", 2, *options, "--meshes", shipped_folder()))
    handhold("export", tmp_path / "run", "-o", tmp_path / "bundle")
    handhold("export", tmp_path / "run", "-o", tmp_path / "again")
    assert Bundle.open(tmp_path / "again").manifest == Bundle.open(tmp_path / "bundle").manifest
    exported_hand, exported = load_meshes(tmp_path / "bundle")
    np.testing.assert_allclose(exported_hand.vertices, 1.1 * hand.vertices)
    np.testing.assert_allclose(exported["025_mug"].vertices, templates["025_mug"].vertices)
    before, after = (checkpoint.load(folder / WEIGHTS_FILE)[0] for folder in (shipped_folder(), tmp_path / "bundle"))
    changed = {name for name in before if name.endswith("weight") and not torch.equal(before[name], after[name])}
    changed = {name for name in changed if before[name].numel() < LEAST_PACKED}  # packing alone may change the others
    for part in ("locator.encoder", "hand.lixels", "object.mask", "refiner.hand.attention", "refiner.object.middle.1"):
        assert any(part in name for name in changed), part
    assert not any("encoder.stages.0" in name for name in changed)
    assert Predictor(tmp_path / "bundle").predict(EXAMPLE).object.name == "006_mustard_bottle"


@pytest.mark.slow
def test_fine_tuning_the_hand_changes_only_its_heads_and_the_refinement(material, tmp_path):
    options = ["--start-from", shipped_folder(), "--minutes", 0.01, "--variety", 8, "--hand-only"]
    handhold("train", "--material", material, "-o", tmp_path, *options)
    before, after = (checkpoint.load(folder / WEIGHTS_FILE)[0] for folder in (shipped_folder(), tmp_path))
    before = checkpoint.halved(before)  # as a run stores them
    assert after.keys() == {name for name in before if name.startswith("network.")}
    changed = {name for name in after if not name.endswith(GEOMETRY) and not torch.equal(before[name], after[name])}
    assert "hand" in {name.split(".")[1] for name in changed} <= {"hand", "grasp"}
    assert not any("encoder.stages" in name for name in changed)


def test_untrained_weights_are_not_exported(tmp_path):
    checkpoint.save(tmp_path / WEIGHTS_FILE, {"network.x": torch.zeros(1)}, checkpoint.Progress())
    with pytest.raises(ModelError, match="untrained"):
        export(tmp_path, shipped_folder(), tmp_path / "bundle")
    assert not (tmp_path / "bundle").exists()


def test_rebasing_keeps_an_encoders_function(material):
    torch.manual_seed(0)
    encoder, images = MobileEncoder(24, 64).eval(), torch.rand(2, 3, 96, 96)
    encoder.load_state_dict(load_file(material / "hand_encoder.safetensors"))
    before = encoder(images)[1]
    rebase(encoder, images)
    assert before.std() > 0.01
    torch.testing.assert_close(encoder(images)[1], before, atol=0.01, rtol=0.01)
    torch.testing.assert_close(encoder.top[0].conv.weight.flatten(1).norm(dim=1), torch.ones(1152))


def test_the_neighbour_sum_and_its_gradient():
    table = neighbour_table(torch.tensor([[0, 1, 2], [2, 1, 3]]), 4)[None]
    nodes = torch.tensor([1.0, 10, 100, 1000], dtype=torch.float64).view(1, 4, 1).requires_grad_()
    assert sum_neighbours(nodes, table).flatten().tolist() == [110, 1101, 1011, 110]
    assert torch.autograd.gradcheck(lambda values: sum_neighbours(values, table), [nodes])
