import cv2
import numpy as np
import pytest

from handhold import InputError, Predictor
from handhold.datasets.frames import Frame
from handhold.evaluation.ablations.cameras import WIDE_LENS, through_wide_lens
from handhold.formats import from_dict, to_dict
from handhold.lens import lens_of
from handhold.results import Camera
from support.example import IMAGE, TRUTH
from support.shipped import shipped_backend

LENSES = [(0.1, -0.05, 0.003, -0.002), WIDE_LENS, (0.5, -2.7, 0.0006, -0.0002, 1.6, 0.4, -2.5, 1.5)]
PLACES = np.random.default_rng(0).uniform(-0.6, 0.6, (200, 2))


@pytest.fixture(scope="module")
def predictor():
    return Predictor(backend=shipped_backend())


@pytest.mark.parametrize("distortion", LENSES)
def test_the_lens_is_opencvs_and_can_be_undone(distortion):
    points, matrix = np.c_[PLACES, np.ones(200)] / 2, np.array([[600.0, 0, 320], [0, 610, 240], [0, 0, 1]])
    expected = cv2.projectPoints(points, np.zeros(3), np.zeros(3), matrix, np.array(distortion))[0][:, 0]
    camera = Camera(640, 480, (600, 610, 320, 240), False, "given", distortion)
    np.testing.assert_allclose(camera.project(points), expected, atol=1e-6)
    lens = lens_of(distortion)
    np.testing.assert_allclose(lens.undistort(lens.distort(PLACES)), PLACES, atol=1e-5)


def test_rays_beyond_the_polynomials_turn_stay_outside_the_picture():
    lens, rays = lens_of((-0.3, 0, 0, 0)), np.linspace([0, 0], [4, 3], 100)
    assert (np.diff(lens.distort(rays), axis=0) > 0).all()
    np.testing.assert_allclose(lens.undistort(lens.distort(rays)), rays, atol=1e-4)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"distortion": "0.1,0,0,0"}, "needs the `intrinsics`"),
        ({"distortion": "0.1,0,0", "intrinsics": TRUTH["intrinsics"]}, "4, 5 or 8"),
        ({"distortion": [0.1] * 14, "intrinsics": TRUTH["intrinsics"]}, "4, 5 or 8"),
        ({"distortion": "-300,0,0,0", "intrinsics": TRUTH["intrinsics"]}, "folds the picture"),
        ({"distortion": "1e308,1e308,0,0", "intrinsics": TRUTH["intrinsics"]}, "4, 5 or 8"),
    ],
)
def test_impossible_coefficients_are_refused(predictor, options, cause):
    with pytest.raises(InputError, match=cause) as caught:
        predictor.prepare(IMAGE, **options)
    assert caught.value.field == "distortion"


def test_a_grasp_seen_through_a_wide_lens_is_placed_as_without_it(predictor):
    plain = predictor.predict(IMAGE, intrinsics=TRUTH["intrinsics"])
    wide = through_wide_lens(Frame("", IMAGE, TRUTH["intrinsics"], joints=plain.hand.joints), 0)
    told = from_dict(to_dict(predictor.predict(wide.image, intrinsics=wide.intrinsics, distortion=WIDE_LENS)))
    untold = predictor.predict(wide.image, intrinsics=wide.intrinsics)
    error, error_untold = (np.linalg.norm(each.hand.joints - wide.joints, axis=1).mean() for each in (told, untold))
    assert error < 0.02 and error_untold > 0.05
    assert told.camera.distortion == WIDE_LENS and "distortion" not in to_dict(untold)["camera"]
    assert np.abs(told.hand.joints_2d - told.camera.project(wide.joints)).mean() < 4
