"""The renderer, the grasps, and the crops that training and serving cut."""

import numpy as np
import pytest
import torch

from handhold.bundle.manifest import OBJECTS_FILE, shipped_folder
from handhold.bundle.templates import load_templates
from handhold.geometry.contact import Surface
from handhold.pipeline.crops import Circle, Picture
from handhold.synthetic.scenes.grasps import Grasper, mirror_signs
from handhold.synthetic.scenes.layout import BARE, EMPTY, lay_out
from handhold.synthetic.scenes.library import Library
from handhold.synthetic.scenes.parts import FIRST_THING, HAND
from handhold.synthetic.scenes.poses import random_builds
from handhold.synthetic.scenes.raster import rasterize
from handhold.synthetic.scenes.render import SCENE_SIZE, render
from handhold.synthetic.scenes.rig import Build
from handhold.training.augmentation import view_grid, view_rotation


@pytest.fixture(scope="module")
def library(material):
    return Library(material, torch.device("cpu"), 8)


def scenes_of(library, mix, count=6):
    torch.manual_seed(1)
    return render(library, lay_out(library, count, mix))


def test_the_nearest_front_face_wins_and_weights_follow_perspective():
    corner = torch.tensor([[-0.5, -0.5], [-0.5, 8], [8, -0.5]])
    depths = torch.tensor([[1.0, 2, 4], [5, 5, 5], [0.5, 0.5, 0.5]])
    screen = torch.cat([torch.cat([corner, depth[:, None]], 1) for depth in depths])
    faces = torch.tensor([[3, 4, 5], [0, 1, 2], [8, 7, 6]])  # the nearest of them faces away
    covered, vertices, weights = rasterize(screen, faces, torch.ones(9, dtype=torch.long), 2, 8)
    assert covered.tolist() == [64 + 8 * y + x for y in range(8) for x in range(8) if x + y < 8]
    assert (torch.tensor([0, 1, 2]) == vertices.T).all()
    seen = weights.T @ (corner * depths[0, :, None]) / (weights.T @ depths[0])[:, None]
    torch.testing.assert_close(seen, torch.stack([covered % 8, covered // 8 - 8], 1).float(), atol=1e-4, rtol=0)


def test_grasps_touch_without_sinking_in(library):
    templates = list(load_templates(shipped_folder() / OBJECTS_FILE).values())
    grasps = library.grasps[library.grasps.shape < len(templates)]
    skin = library.rig.skin(grasps.angles, Build(grasps.blend, grasps.stretch), library.rig.mesh_indices)[0]
    hands = (skin * mirror_signs(grasps.left)) @ grasps.rotation.mT + grasps.translation[:, None]
    depths = np.array(
        [Surface(templates[n]).query(h.numpy())[0].min() for n, h in zip(grasps.shape, hands, strict=True)]
    )
    assert len(depths) >= 20 and 0 < grasps.left.sum() < len(depths)
    assert depths.max() < 0.003 and depths.min() > -0.007


def test_gestures_include_pinches_flat_hands_and_raised_thumbs(library):
    torch.manual_seed(0)
    rig, angles = library.rig, Grasper(library.rig).gestures(400)
    joints = rig.regressor @ rig.skin(angles, random_builds(len(angles), rig.vertices.device), rig.mesh_indices)[0]
    thumb, tips = joints[:, 4], joints[:, 8::4]
    reach, gaps = (tips - joints[:, :1]).norm(dim=2), (tips - thumb[:, None]).norm(dim=2).amin(1)
    fanned = (tips[:, 0, 0] - tips[:, 3, 0]).abs() - (joints[:, 5, 0] - joints[:, 17, 0]).abs()  # beyond the knuckles
    flat = (reach.amin(1) > 0.12) & (fanned < 0)
    raised = (reach.amax(1) < 0.09) & (gaps > 0.07)
    assert min((gaps < 0.02).float().mean(), flat.float().mean(), raised.float().mean()) > 0.04


def test_labels_lie_where_the_pixels_are(library):
    scenes = scenes_of(library, (1.0,))
    patches = library.shapes.patch_centres[scenes.shape[:, 0]] @ scenes.rotation[:, 0].mT + scenes.translation[:, :1]
    for row, (part, patch) in enumerate(scenes.labels.long()):
        focal = SCENE_SIZE / 2 / scenes.tan[row]

        def pixels(points, focal=focal):
            return points[:, :2] / points[:, 2:] * focal + (SCENE_SIZE - 1) / 2

        metres = scenes.joints[row, 0, 2] / focal
        hand, thing = (torch.nonzero(part == label).flip(1).float() for label in (HAND, FIRST_THING))
        assert len(hand) and len(thing)
        assert torch.cdist(hand, pixels(scenes.vertices[row])).amin(1).max() * metres < 0.015
        centres = patches[row][patch[part == FIRST_THING]]
        assert ((thing - pixels(centres)).norm(dim=1) * centres[:, 2] / focal).mean() < 0.012


def test_the_side_label_is_the_hands_handedness(library):
    scenes = scenes_of(library, (0.0,) * BARE + (1.0,), 12)
    wrist, thumb, index, little = scenes.joints[:, [0, 1, 5, 17]].unbind(1)
    palm_side = (torch.linalg.cross(index - wrist, little - wrist) * (thumb - wrist)).sum(1)
    assert 0 < scenes.left.sum() < 12
    assert ((palm_side < 0) == scenes.left).all()


def test_scenes_are_seeded_and_an_empty_one_has_no_hand(library):
    first, second = (scenes_of(library, (0.0,) * EMPTY + (1.0,)) for _ in range(2))
    assert torch.equal(first.image, second.image)
    assert not first.visible.any()


@pytest.mark.parametrize("seed", range(6))
def test_serving_cuts_the_crop_that_training_does(seed):
    rng = np.random.default_rng(seed)
    size, tan, mirrored = int(rng.choice([200, 1500])), 0.4, bool(seed % 2)
    centre, roll, focal = rng.uniform(-0.1, 0.1, 2), rng.uniform(-3, 3), size / 2 / tan
    ramp = np.stack([*np.meshgrid(*[(np.arange(size) + 0.5) / size * 255] * 2), np.zeros((size, size))], 2)
    ramp = ramp.round().astype(np.uint8)
    picture, negative = (Picture(p, (focal, focal, (size - 1) / 2, (size - 1) / 2)) for p in (ramp, 255 - ramp))
    circle = Circle(centre * focal + (size - 1) / 2, 0.15 * size)
    view = picture.view_of(circle, 1.2, np.array([-np.sin(roll), np.cos(roll)]), mirrored)
    rotation = view_rotation(torch.tensor(centre[None]).float(), torch.tensor([roll]), torch.tensor([mirrored]))
    np.testing.assert_allclose(view.rotation, rotation[0], atol=1e-5)
    grid = view_grid(rotation, torch.tensor([view.tan]), torch.tensor([tan]), 64)[0].numpy()
    places = (picture.crop(view, 64) / 2 - negative.crop(view, 64) / 2)[..., :2]  # their rounding cancels
    assert np.abs(places - grid * 127.5).mean() < 0.35
