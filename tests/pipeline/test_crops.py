"""Seeded properties of the virtual cameras, and of the tiles that cover a picture."""

import numpy as np
import pytest

from handhold.pipeline.config import DetectionConfig
from handhold.pipeline.crops import Circle, Picture
from handhold.pipeline.detection import Detector


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize(("centre_x", "distortion"), [(150, None), (-250, (-0.2, 0.05, 0.002, -0.001))])
def test_a_crop_shows_a_spot_where_its_view_says(seed, mirrored, centre_x, distortion):
    rng = np.random.default_rng(seed)
    centre, down = rng.uniform(80, 220, 2), rng.normal(size=2)
    down /= np.linalg.norm(down)
    x, y = np.rint(centre + 20 * down + 15 * np.array([down[1], -down[0]])).astype(int)  # below, and to the right
    pixels = np.zeros((300, 320, 3), np.uint8)
    pixels[y - 2 : y + 3, x - 2 : x + 3] = 255
    picture = Picture(pixels, (700, 720, centre_x, 140), distortion)
    view = picture.view_of(Circle(centre, 40), 1.25, down, mirrored)
    crop = picture.crop(view, 96)[..., 0].ravel()
    place = (np.average(np.indices((96, 96))[::-1].reshape(2, -1), 1, crop) + 0.5) / 48 - 1
    np.testing.assert_allclose(place, [-0.3 if mirrored else 0.3, 0.4], atol=0.06 if distortion else 0.03)
    np.testing.assert_allclose(picture.unproject(view, place[None])[0], [x, y], atol=0.2)


@pytest.mark.parametrize("seed", range(5))
def test_tiles_cover_every_pixel(seed):
    rng = np.random.default_rng(seed)
    size = rng.integers(100, 4000, 2)
    pixels = np.vstack([[0, 0], size - 1, rng.integers(0, size, (500, 2))])
    inside = [np.abs(pixels - tile.centre).max(1) < tile.radius for tile in Detector(DetectionConfig()).tiles(size)]
    assert np.any(inside, 0).all()


@pytest.mark.parametrize("seed", range(20))
def test_a_crop_is_the_same_whether_its_own_part_or_the_whole_picture_was_halved(seed):
    rng = np.random.default_rng(seed)
    pixels = rng.integers(0, 256, (601, 803, 3), np.uint8)
    fresh, halved = (Picture(pixels, (500, 500, 400, 300)) for _ in range(2))
    halved.square(halved.whole, 16)
    view = fresh.view_of(Circle(rng.uniform(-150, 900, 2), rng.uniform(30, 150)), 1, rng.normal(size=2), seed % 2)
    np.testing.assert_allclose(fresh.crop(view, 32), halved.crop(view, 32), atol=1)
