import io
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from handhold import images
from handhold.errors import InputError
from handhold.formats import draw_overlay, from_dict, overlay, to_dict, to_png
from handhold.geometry.raster import rasterise
from handhold.results import Camera
from support.grasps import CAMERA, PALM_TO_CAMERA, grasp, make_object
from support.several_hands import empty_handed, joined, sharing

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


def test_a_large_overlay_is_drawn_in_bands_with_one_copy_of_the_image(monkeypatch):
    monkeypatch.setattr(overlay, "LARGEST_LAYER", 64)
    close_up = replace(grasp(), camera=replace(CAMERA, width=1500, height=1500, intrinsics=(5000, 5000, 750, 750)))
    image = np.full((1500, 1500, 3), (200, 90, 10), np.uint8)
    monkeypatch.setattr(images, "BAND_PIXELS", image.size)
    whole = draw_overlay(close_up, image)
    monkeypatch.setattr(images, "BAND_PIXELS", 50_000)
    tracemalloc.start()
    try:
        png = to_png(close_up, image)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 1.5 * image.nbytes and (whole != image).mean() > 0.2
    # OpenCV 4 rounds positions to 1/32 of the layer's pixel, and may round them differently in a band.
    assert np.abs(np.asarray(Image.open(io.BytesIO(png)), np.int16) - whole).max() <= 8


def test_a_hand_behind_the_object_leaves_no_trace():
    box = make_object("003_cracker_box", np.eye(3)[[1, 2, 0]], [0, 0, 0.3])
    both = replace(grasp(), object=box, contact=None)
    assert np.array_equal(draw_overlay(both, IMAGE), draw_overlay(replace(both, hand=None), IMAGE))


def test_a_hand_behind_another_hands_object_leaves_no_trace():
    box = make_object("003_cracker_box", np.eye(3)[[1, 2, 0]], [0, 0, 0.3])
    holder = replace(grasp(wrist=(0.05, 0.09, 0.2)), object=box, contact=None)
    assert np.array_equal(draw_overlay(joined(empty_handed(grasp()), holder), IMAGE), draw_overlay(holder, IMAGE))


def test_a_hand_hides_the_skin_and_bones_of_one_close_behind_it_whichever_is_the_main_one():
    near, far = empty_handed(grasp()), empty_handed(grasp(wrist=(0.011, 0.11, 0.575)))
    alone, both = draw_overlay(near, IMAGE), draw_overlay(joined(near, far), IMAGE)
    x, y = np.rint(CAMERA.project(near.hand.joints[[0, 5, 9, 13]].mean(0))).astype(int)
    back_of_hand = np.s_[y - 12 : y + 12, x - 12 : x + 12]
    assert np.array_equal(both[back_of_hand], alone[back_of_hand]) and (both != alone).any(2).sum() > 500
    assert np.array_equal(draw_overlay(joined(far, near), IMAGE)[back_of_hand], alone[back_of_hand])


def test_small_hands_far_apart_are_each_as_sharp_as_alone():
    camera = Camera(2000, 400, (400.0, 400.0, 1000.0, 200.0), False)
    left, right = (grasp(wrist=(x, 0.09, 0.55), camera=camera) for x in (-1.0, 1.0))
    image = np.full((400, 2000, 3), 90, np.uint8)
    both = draw_overlay(joined(left, right), image)
    assert np.array_equal(both, draw_overlay(right, draw_overlay(left, image)))
    assert all((half != 90).any() for half in np.hsplit(both, 2))


def test_an_object_in_two_hands_is_drawn_once():
    shared = sharing(grasp(), grasp(wrist=(0.06, 0.09, 0.55), side="left"))
    once = replace(shared, others=[replace(shared.others[0], object=None)])
    assert np.array_equal(draw_overlay(shared, IMAGE), draw_overlay(once, IMAGE))


def test_a_further_hands_contact_is_red():
    bare, touching = empty_handed(grasp(wrist=(-0.12, 0.09, 0.55))), replace(grasp(PALM_TO_CAMERA), object=None)
    red, green, blue = draw_overlay(joined(bare, touching), IMAGE).astype(int).transpose(2, 0, 1)
    assert ((red > green + 80) & (np.abs(blue - green) < 25)).sum() > 100


def test_a_prediction_without_meshes_leaves_the_image_alone():
    assert np.array_equal(draw_overlay(from_dict(to_dict(grasp(), mesh=False)), IMAGE), IMAGE)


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
