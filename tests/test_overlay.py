import io
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from grasps import CAMERA, grasp, make_object
from handhold.errors import InputError
from handhold.formats import draw_overlay, to_png
from handhold.formats.raster import rasterise
from handhold.results import Camera

IMAGE = np.full((240, 320, 3), 90, np.uint8)


@pytest.mark.parametrize("seed", range(5))
def test_the_rasteriser_agrees_with_casting_a_ray_through_each_pixel(seed):
    rng = np.random.default_rng(seed)
    camera = Camera(40, 30, (30, 30, 20, 15), False)
    triangles = rng.uniform([-1, -1, 0.5], [1, 1, 2], (12, 3, 3))
    raster = rasterise(camera.project(triangles), triangles[..., 2], camera.project(triangles), 40, 30)
    y, x = np.mgrid[:30, :40]
    rays = np.stack([(x - 20) / 30, (y - 15) / 30, np.ones_like(x)], axis=-1)
    weights = np.einsum("hwi,fij->hwfj", rays, np.linalg.inv(triangles))
    depths = np.where((weights > 0).all(axis=-1), 1 / weights.sum(axis=-1), np.inf)
    hit = np.isfinite(depths.min(axis=-1))
    assert np.array_equal(raster.face, np.where(hit, depths.argmin(axis=-1), -1))
    assert np.allclose(raster.depth, depths.min(axis=-1), rtol=1e-3)
    assert np.allclose(raster.values[hit], np.stack([x, y], axis=-1)[hit], atol=1e-2)


def test_a_hand_behind_the_object_leaves_no_trace():
    box = make_object("003_cracker_box", np.eye(3)[[1, 2, 0]], [0, 0, 0.3])
    both = replace(grasp(), object=box, contact=None)
    assert np.array_equal(draw_overlay(both, IMAGE), draw_overlay(replace(both, hand=None), IMAGE))


@pytest.mark.parametrize("zoom", [1, 8])
def test_a_hand_in_front_shows_its_skin_and_joints_where_they_project(zoom):
    camera = Camera(320 * zoom, 240 * zoom, tuple(zoom * value for value in CAMERA.intrinsics), False)
    prediction = grasp(camera=camera)
    overlay = draw_overlay(prediction, np.full((camera.height, camera.width, 3), 90, np.uint8)).astype(int)

    def colour_at(point):
        x, y = np.rint(camera.project(point)).astype(int)
        return overlay[y, x]

    joints = prediction.hand.joints
    assert colour_at(joints[10]) == pytest.approx([70, 220, 100], abs=20)
    skin = colour_at((joints[5] + joints[9]) * 0.45 + joints[0] * 0.1)
    bottle = colour_at(prediction.object.translation + np.array([-0.055, 0, 0]))
    assert skin.min() > 150 and np.ptp(skin) < 20 and bottle[2] > bottle[0] + 50
    assert overlay[0, 0].tolist() == [90, 90, 90]


@pytest.mark.parametrize("wrist", [(5, 0, 0.5), (0, 0, -1)])
def test_meshes_out_of_view_leave_the_image_alone(wrist):
    assert np.array_equal(draw_overlay(grasp(wrist=wrist), IMAGE), IMAGE)


@pytest.mark.parametrize("seed", range(20))
def test_meshes_across_the_images_edge_or_the_lens_can_be_drawn(seed):
    wrist = np.random.default_rng(seed).uniform([-0.15, -0.1, -0.03], [0.15, 0.2, 0.2])
    assert draw_overlay(grasp(wrist=wrist), IMAGE).shape == IMAGE.shape


def test_the_png_is_the_overlay_and_the_input_is_untouched():
    decoded = np.asarray(Image.open(io.BytesIO(to_png(grasp(), IMAGE))))
    assert np.array_equal(decoded, draw_overlay(grasp(), IMAGE))
    assert (decoded != 90).any() and (IMAGE == 90).all()


def test_an_image_of_another_size_is_refused():
    with pytest.raises(InputError, match="320×240"):
        draw_overlay(grasp(), IMAGE[:100])
