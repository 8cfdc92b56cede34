"""Training by epochs: the paper's network, and the compact one on data sets."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from scipy.ndimage import center_of_mass
from scipy.spatial import KDTree

from handhold import ModelError, Predictor
from handhold.bundle.manifest import WEIGHTS_FILE, shipped_folder
from handhold.datasets import open_dataset
from handhold.datasets.symmetries import published_turns
from handhold.errors import DataError
from handhold.evaluation.protocol import predict_frames
from handhold.geometry.transforms import MIRROR, mirrored_pose
from handhold.mano import ManoModel
from handhold.modeling import checkpoint
from handhold.modeling.checkpoint import CHECKPOINT_FILE
from handhold.modeling.layers.rotations import about_axis
from handhold.modeling.paper.network import load_paper_network
from handhold.pipeline.paper import from_lixels
from handhold.synthetic.scenes.layout import GRASP
from handhold.synthetic.scenes.parts import FIRST_THING
from handhold.training.compact.batches import as_scenes
from handhold.training.frames import GraspFrame, Meshes, Source
from handhold.training.loop import Step
from handhold.training.paper.batches import make_batch
from handhold.training.paper.losses import PaperLosses, corner_loss
from handhold.training.paper.trainer import PaperTrainer, new_network
from support.commands import handhold, log_of
from support.dataset_trees import HAND, NAME, TEMPLATES

CPU = torch.device("cpu")
NARROW = ["--config", "paper", "--width", 4, "--batch-size", 4, "--device", "cpu"]


@pytest.fixture(scope="module")
def grasp(root):
    return GraspFrame.of(
        open_dataset(root / "ho3d", "train", ManoModel.load(root / "mano.pkl"), TEMPLATES)[0], TEMPLATES
    )


@pytest.fixture(scope="module")
def overfitted(root):
    handhold(
        "train",
        *NARROW,
        *ho3d(root),
        "--overfit",
        4,
        "--epochs",
        8,
        "--rate",
        30,
        "--save-seconds",
        0,
        "-o",
        root / "run",
    )
    return root / "run"


def ho3d(root):
    return ["--data", root / "ho3d", "--mano", root / "mano.pkl"]


def dotted(grasp, side="right"):
    """The frame in black, but for a white dot on the middle knuckle."""
    fx, fy, cx, cy = grasp.frame.intrinsics
    x, y, z = grasp.points[9]
    rows, columns = np.mgrid[:480, :640]
    dot = 255 * np.exp(-((columns - fx * x / z - cx) ** 2 + (rows - fy * y / z - cy) ** 2) / 18)
    return replace(grasp, frame=replace(grasp.frame, image=np.dstack([dot] * 3).astype(np.uint8), side=side))


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("augment", [False, True])
def test_labels_follow_the_pixels_through_the_crop(grasp, augment, side):
    torch.manual_seed(0)
    batch = make_batch([dotted(grasp, side)] * 8, augment, CPU)
    for image, lixels, matrix, points in zip(batch.image, batch.lixels, batch.matrix, batch.points, strict=True):
        spot = center_of_mass((image[0] - image[0].min()).numpy())[::-1]
        np.testing.assert_allclose(spot, 4 * lixels[9, :2], atol=0.3)
        np.testing.assert_allclose(
            from_lixels(lixels[:799].numpy(), matrix.numpy(), points[0, 2].item()), points, atol=1e-5
        )
    assert (batch.matrix[:, 0, 0] / batch.matrix[:, 1, 1]).tolist() == pytest.approx([0.75] * 8)
    assert len(batch.lixels[:, 0, 0].unique()) == (8 if augment else 1)


@pytest.mark.parametrize("name", [NAME, "025_mug", "035_power_drill"])
def test_a_mirrored_pose_is_rigid_and_lies_on_the_mirror_image(grasp, name):
    template = TEMPLATES[name]
    rotation, translation = mirrored_pose(template, grasp.rotation, grasp.translation)
    assert np.linalg.det(rotation) == pytest.approx(1)
    image = (template.vertices @ grasp.rotation.T + grasp.translation) @ MIRROR
    assert KDTree(image).query(template.vertices @ rotation.T + translation)[0].mean() < 0.005
    np.testing.assert_allclose(mirrored_pose(template, rotation, translation)[0], grasp.rotation, atol=1e-6)


@pytest.mark.parametrize(("name", "expected"), [(NAME, 0.01), ("035_power_drill", 0.01 + 0.4 / 3)])
def test_the_corner_loss_forgives_the_published_symmetries(name, expected):
    corners = torch.cartesian_prod(*[torch.tensor([-0.1, 0.1])] * 3)[None]
    true_rotation = about_axis(0, torch.tensor([torch.pi / 2]))
    pose = true_rotation @ about_axis(2, torch.tensor(torch.pi)), torch.tensor([[0, 0.03, 0]])
    turns = torch.tensor(published_turns(name)).float()[None]
    assert corner_loss(corners, turns, pose, (true_rotation, torch.zeros(1, 3)))[0].item() == pytest.approx(
        expected, abs=1e-6
    )


def test_dexycbs_fingertips_are_its_own_in_scoring_and_ours_in_training(root, grasp):
    frame = open_dataset(root / "dexycb", "train", ManoModel.load(root / "mano.pkl"), TEMPLATES)[0]
    ours, tips = HAND.regressor @ frame.vertices, [4, 8, 12, 16, 20]
    theirs = frame.joints_as_labelled(ours, frame.vertices)
    np.testing.assert_array_equal(theirs[tips], frame.vertices[[745, 317, 444, 556, 673]])
    np.testing.assert_array_equal(np.delete(theirs, tips, 0), np.delete(ours, tips, 0))
    np.testing.assert_allclose(GraspFrame.of(replace(frame, joints=theirs), TEMPLATES).points[:21], ours, atol=1e-5)
    np.testing.assert_array_equal(grasp.frame.joints_as_labelled(ours, frame.vertices), ours)


@pytest.mark.parametrize(("fast", "expected"), [(True, torch.bfloat16), (False, torch.float32)])
def test_the_network_runs_in_bfloat16_only_where_that_is_fast(grasp, monkeypatch, fast, expected):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": fast})
    network, types = new_network(HAND, [TEMPLATES[NAME]], 4).eval(), []
    network.hand_encoder.conv1.register_forward_hook(lambda _, __, output: types.append(output.dtype))
    with torch.no_grad():
        PaperLosses(network, Meshes(HAND, [TEMPLATES[NAME]]))(make_batch([replace(grasp, number=0)], False, CPU))
    assert types == [expected]


def test_an_epoch_holds_every_frame_once_and_its_scenes(root):
    source = Source([root / "ho3d", root / "dexycb"], 5, ManoModel.load(root / "mano.pkl"), TEMPLATES, 0)
    (first, scenes), (second, _) = source.draw(0, 25), source.draw(25, 25)
    first, second = ([grasp.frame.name for grasp in epoch] for epoch in (first, second))
    assert (source.size, scenes, len(set(first))) == (25, 5, 8 + 12)
    assert first != second and sorted(first) == sorted(second)


@pytest.mark.slow
def test_the_full_network_starts_from_imagenet():
    from huggingface_hub import hf_hub_download

    try:
        published = load_file(hf_hub_download("timm/resnet50.a1_in1k", "model.safetensors"))
    except OSError as error:
        pytest.skip(f"needs the model hub: {error}")
    network = new_network(HAND, [TEMPLATES[NAME]], 64)
    for encoder in (network.hand_encoder, network.object_encoder):
        assert all(torch.equal(value, published[name]) for name, value in encoder.state_dict().items())


@pytest.mark.slow
def test_it_learns_and_every_layer_takes_part(overfitted):
    log, state = log_of(overfitted), load_file(overfitted / CHECKPOINT_FILE)
    for name in ("rough_joints", "rough_hand", "rough_object", "mask", "hand_mm", "object_mm"):
        assert log[-1][name] < log[0][name], name
    names = [name for name, _ in load_paper_network(overfitted / WEIGHTS_FILE).named_parameters()]
    assert {name.split(".")[2] for name in names if name.startswith("refiner")} == {
        "first",
        "attention",
        "middle",
        "last",
    }
    assert sum(name.endswith("convs.1.first.weight") for name in names) == 4
    assert all(state[f"adam.{i}.exp_avg"].any() for i, name in enumerate(names) if name.endswith("weight"))
    assert (overfitted / "preview_0000008.jpg").is_file()


@pytest.mark.slow
def test_a_run_exports_and_serves_what_it_was_trained_on(overfitted, tmp_path):
    handhold("export", overfitted, "-o", tmp_path)
    predictor, frame = Predictor(tmp_path), open_dataset(overfitted / "frames", "test", None, TEMPLATES)[0]
    (served,) = predict_frames(predictor, [frame], "all")
    batch = make_batch([GraspFrame.of(frame, TEMPLATES)], False, CPU)
    with torch.no_grad():
        network = load_paper_network(overfitted / WEIGHTS_FILE)
        found = network.decode(*network.encode(batch.image), batch.number)
    vertices = from_lixels((found.rough_hand + found.offsets)[0].numpy(), batch.matrix[0].numpy(), frame.wrist[2])
    assert (predictor.info.name, predictor.backend, served.hand.topology) == ("paper", "onnx", "open")
    np.testing.assert_allclose(served.hand.vertices, vertices, atol=1e-4)
    np.testing.assert_allclose(served.object.translation, frame.wrist + found.translation[0].numpy(), atol=1e-4)


@pytest.mark.slow
def test_a_resumed_run_on_a_mix_is_the_same_as_an_unbroken_one(root, material, tmp_path):
    mix = [*NARROW, *ho3d(root), "--scenes", 4, "--material", material, "--variety", 8]
    for run, steps in [("whole", 3), ("broken", 1), ("broken", 3)]:
        handhold("train", *mix, "--steps", steps, "-o", tmp_path / run)
    assert [line["samples"] for line in log_of(tmp_path / "broken")] == [4, 12]
    torch.testing.assert_close(*(load_file(tmp_path / run / CHECKPOINT_FILE) for run in ("whole", "broken")))


@pytest.mark.slow
def test_two_processes_average_their_gradients(root, tmp_path):
    arguments = [*NARROW, *ho3d(root), "--overfit", 8, "--steps", 1, "-o", tmp_path]
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    subprocess.run([*torchrun, "-m", "handhold_app", "train", *map(str, arguments)], check=True)
    assert [(line["steps"], line["samples"]) for line in log_of(tmp_path)] == [(1, 8)]

    mano, templates, moments = ManoModel.load(root / "mano.pkl"), list(TEMPLATES.values()), []
    source, hand = Source([root / "ho3d"], 0, mano, TEMPLATES, 0), replace(HAND, regressor=mano.regressor)
    source.keep_only(8, None)
    for half in range(2):
        torch.manual_seed(0)
        model = PaperLosses(new_network(hand, templates, 4), Meshes(hand, templates))
        trainer = PaperTrainer(model, source, None, 4, augment=False)
        trainer.learn(Step(half, 0.0, 1.0, np.random.default_rng(0)))
        moments.append(trainer.state()["adam.0.exp_avg"])
    together = load_file(tmp_path / CHECKPOINT_FILE)["adam.0.exp_avg"]
    assert (together - sum(moments) / 2).norm() < 0.2 * (together - moments[0]).norm()


def test_a_frame_becomes_a_scene_for_the_compact_network(grasp):
    centres = torch.tensor(TEMPLATES[NAME].vertices[:64]).expand(len(TEMPLATES), -1, -1)
    scene = as_scenes([dotted(grasp)], Meshes(HAND, list(TEMPLATES.values())), centres)

    def pixel(point):
        return ((point[:2] / point[2] / scene.tan[0] + 1) * 144 - 0.5).numpy()

    np.testing.assert_allclose(center_of_mass(scene.image[0, 0].numpy())[::-1], pixel(scene.joints[0, 9]), atol=0.3)
    assert (scene.kind.item(), scene.shape[0, 0].item(), bool((scene.visible > 0.01).all())) == (
        GRASP,
        grasp.number,
        True,
    )
    part, patch = scene.labels[0].numpy()
    largest = np.bincount(patch[part == FIRST_THING]).argmax()
    centre = scene.rotation[0, 0] @ centres[0, largest] + scene.translation[0, 0]
    assert np.hypot(*center_of_mass((part == FIRST_THING) & (patch == largest))[::-1] - pixel(centre)) < 40


@pytest.mark.slow
def test_the_compact_network_is_fine_tuned_on_a_data_set(root, material, tmp_path):
    mix = [*ho3d(root), "--scenes", 2, "--material", material, "--variety", 8]
    handhold("train", *mix, "--batch-size", 4, "--device", "cpu", "--steps", 1, "-o", tmp_path)
    (before, shipped), (after, tuned) = (checkpoint.load(run / WEIGHTS_FILE) for run in (shipped_folder(), tmp_path))
    assert tuned.samples == shipped.samples + 4
    assert 0 < (after["network.hand.whole.bias"] - before["network.hand.whole.bias"]).abs().max() < 2e-4


@pytest.mark.slow
def test_mistakes_are_explained(root, overfitted, tmp_path):
    with pytest.raises(DataError, match="--mano"):
        handhold("train", *NARROW, "--data", root / "ho3d", "-o", tmp_path)
    with pytest.raises(ModelError, match="not of the compact network"):
        handhold("train", *ho3d(root), "--start-from", overfitted, "-o", tmp_path)
    with pytest.raises(ModelError, match="another network"):
        handhold("train", "--config", "paper", "--width", 8, *ho3d(root), "-o", overfitted)
    assert "Only with" in handhold("train", "--epochs", 3, "-o", tmp_path, code=2)
