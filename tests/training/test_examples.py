"""Photographs as scenes, the changes made to them, and the batches that the hand's and the shape's networks see."""

from dataclasses import replace

import cv2
import numpy as np
import pytest
import torch

from handhold.synthetic.scenes import parts
from handhold.synthetic.scenes.layout import GRASP, PHOTO, UNPOSED, lay_out
from handhold.synthetic.scenes.library import Library
from handhold.synthetic.scenes.raster import cell_places, on_plane
from handhold.synthetic.scenes.render import render
from handhold.training.augmentation import cut_labels, hand_circle, view_grid
from handhold.training.compact.batches import Aims, hand_crops
from handhold.training.everyday.examples import Photographs
from handhold.training.everyday.labels import FIRST_HAND, NO_JOINTS, HandLabel, LabelledPicture
from handhold.training.everyday.photo_scenes import MARGIN, SIZE, hand_free_scenes, hand_scenes
from handhold.training.everyday.shapes import ShapeBatches
from handhold.training.everyday.variation import varied

CPU = torch.device("cpu")


def photographed(folder, rng, posed=True):
    """A left hand off the picture's axis, in black but for a white dot on its index fingertip."""
    hand = HandLabel.of_joints(rng.uniform(-50, 50, (21, 2)) + rng.uniform(120, 280, 2), 0.0)
    pixels, labels = np.zeros((400, 500, 3), np.uint8), np.zeros((400, 500), np.uint8)
    cv2.circle(pixels, (16 * hand.joints[8]).round().astype(int).tolist(), 48, (255, 255, 255), -1, cv2.LINE_AA, 4)
    cv2.circle(labels, hand.circle.centre.astype(int).tolist(), int(hand.circle.radius), (FIRST_HAND,), -1)
    hands = [hand if posed else replace(hand, joints=NO_JOINTS, right=np.nan)]
    LabelledPicture(pixels, labels, hands).save(path := folder / "tools" / f"{posed}.safetensors")
    return path


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("mirrored", [False, True])
def test_a_photographed_joint_stays_on_its_pixels_in_a_crop(seed, mirrored, tmp_path):
    torch.manual_seed(seed)
    hands = hand_scenes(tmp_path, [photographed(tmp_path, np.random.default_rng(seed))], ["tools"], [], CPU)
    batch = hand_crops(hands.scenes, Aims.at(hands.scenes.joints, torch.tensor([mirrored])).jittered(0.03, 0.5))
    weights = (batch.image[0].mean(0) - 0.2).clamp(min=0)[..., None]
    dot = (weights * cell_places(len(weights), CPU)).sum((0, 1)) / weights.sum()
    torch.testing.assert_close(dot, on_plane(batch.points[0, 8]) / batch.tan[0], atol=0.015, rtol=0)
    assert (hands.scenes.kind.item(), hands.held.item(), batch.right.item()) == (PHOTO, 1, mirrored)
    assert batch.posed.item() and not batch.solid.item()


def test_a_hand_without_joints_keeps_its_circle_and_direction_and_teaches_no_pose(tmp_path):
    paths = [photographed(tmp_path, np.random.default_rng(0), posed) for posed in (True, False)]
    hands = hand_scenes(tmp_path, paths, [], [], CPU)
    centre, radius, direction = hand_circle(hands.scenes.joints)
    assert (centre / radius[:, None]).abs().max() < 0.05 and direction[0] @ direction[1] > 0.99
    torch.testing.assert_close(MARGIN * radius, hands.scenes.tan, rtol=0.05, atol=0)
    batch = hand_crops(hands.scenes, Aims.at(hands.scenes.joints, hands.scenes.left))
    assert hands.scenes.kind[1] == UNPOSED and batch.present.all() and batch.posed.tolist() == [True, False]
    assert hands.held.isnan().all()


def test_a_mistake_of_the_detectors_that_lies_on_a_hand_is_not_taught_as_none(tmp_path):
    path = photographed(tmp_path, np.random.default_rng(1))
    (hand,) = LabelledPicture.load(path).hands
    corner = replace(hand, circle=replace(hand.circle, centre=np.array([450.0, 350.0]), radius=30.0))
    few, many = (hand_free_scenes([path], lambda _, p=p: [(0.9, p)] * 3 + [(0.9, corner)], CPU) for p in (hand, corner))
    assert len(many.weights) - len(few.weights) == 3 and not few.held.any()


@pytest.fixture(scope="module")
def library(material):
    return Library(material, CPU, 8)


@pytest.fixture(scope="module")
def grasps(library):
    torch.manual_seed(0)
    return render(library, lay_out(library, 12, (1.0,), widest=1.5), SIZE)


def test_variation_changes_most_pictures_but_moves_nothing(grasps):
    """The donors are black and show nothing, so whatever is bright must still lie where the hand is."""
    torch.manual_seed(0)
    hand = (grasps.labels[:, :1] == parts.HAND).expand(-1, 3, -1, -1)
    scenes = replace(grasps, image=(200 * hand).byte())
    blank = replace(grasps, image=0 * grasps.image, labels=0 * grasps.labels)
    changed = varied(scenes, lambda n: blank[:n], lambda n: blank[:n], None).image
    near = torch.nn.functional.max_pool2d(hand.float(), 21, 1, 10) > 0
    assert (changed != scenes.image).flatten(1).any(1).sum() >= 8 and torch.equal(scenes.image, (200 * hand).byte())
    assert changed[~near].max() < 40 and changed[hand].float().mean() > 100


def test_a_rendered_things_outline_covers_what_shows_of_it_and_its_middle_lies_inside_it(library, grasps, tmp_path):
    hands = hand_scenes(tmp_path, [photographed(tmp_path, np.random.default_rng(0))], [], ["tools"], CPU)
    batches = ShapeBatches(library, Photographs(hands, hands), 96)
    batch = batches.crops(grasps, torch.ones(12), Aims.at(grasps.joints, grasps.left), error=0)
    shown = (
        cut_labels(grasps.labels[:, :1], view_grid(batch.view, batch.tan, grasps.tan, 48))[:, 0] == parts.FIRST_THING
    )
    assert (grasps.kind == GRASP).all() and batch.outlined.all() and batch.outline[shown].mean() > 0.97
    depth = (grasps.joints @ batch.view.mT)[..., 2].mean(1)[:, None, None]
    middles, known = depth * (1 + batch.tan[:, None, None] * batch.solid[:, 0]), batch.solid[:, 2] > 0
    near, far = (end[:, None, None] for end in batch.surface[..., 2].aminmax(dim=1))
    assert known.any() and ((middles > near - 1e-4) & (middles < far + 1e-4))[known].all()
