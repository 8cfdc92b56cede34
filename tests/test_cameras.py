"""Which camera a picture gets: the given one, its EXIF tags', or a guess."""

import io

import numpy as np
import pytest
from PIL import ExifTags, Image
from PIL.TiffImagePlugin import IFDRational

from handhold.cameras import assumed_intrinsics, choose_camera
from handhold.errors import InputError
from handhold.images import Photo, load_photo
from support.serving import encode

PHONE = {"FocalLengthIn35mmFilm": 26}
RECORDED = {"ExifImageWidth": 4032, "ExifImageHeight": 3024}
FULL_FRAME = {"FocalLength": 50.0, "FocalPlaneXResolution": 6000 / 36 * 25.4, "FocalPlaneResolutionUnit": 2}


def tagged(size, tags, format="JPEG", orientation=1):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    exif[ExifTags.IFD.Exif] = {ExifTags.Base[name]: value for name, value in tags.items()}
    return encode(Image.new("RGB", size), format, exif=exif.tobytes())


def camera_of(source, given=None):
    return choose_camera(load_photo(source, reduced=True), given)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "AVIF", "TIFF"])
def test_the_equivalent_focal_length_refers_to_the_diagonal(format):
    data = tagged((80, 60), PHONE, format)
    for source in (data, Image.open(io.BytesIO(data))):
        camera = camera_of(source)
        assert (camera.source, camera.assumed) == ("exif", True)
        assert camera.intrinsics == pytest.approx((60.09, 60.09, 39.5, 29.5), abs=0.01)


@pytest.mark.parametrize(
    ("size", "orientation", "intrinsics"),
    [
        ((820, 615), 1, (616, 616, 409.5, 307)),
        ((820, 615), 6, (616, 616, 307, 409.5)),
        ((615, 820), 1, (616, 616, 307, 409.5)),
        ((3200, 2400), 1, (2403.7, 2403.7, 1599.5, 1199.5)),
    ],
    ids=["resized", "turned by its tag", "turned by an editor", "decoded at half size"],
)
def test_turning_and_resizing_keep_the_lens(size, orientation, intrinsics):
    camera = camera_of(tagged(size, PHONE | RECORDED, orientation=orientation))
    assert camera.intrinsics == pytest.approx(intrinsics, abs=0.1)


def test_the_sensors_pitch_stands_in_for_the_equivalent():
    camera = camera_of(tagged((72, 48), FULL_FRAME | {"ExifImageWidth": 6000, "ExifImageHeight": 4000}))
    assert (camera.source, camera.intrinsics[0]) == ("exif", pytest.approx(100))


@pytest.mark.parametrize(
    ("size", "tags"),
    [
        pytest.param((90, 60), PHONE | RECORDED, id="cropped to another camera's shape"),
        pytest.param((70, 60), PHONE, id="cropped, with no recorded size"),
        pytest.param((60, 60), PHONE | {"ExifImageWidth": 60, "ExifImageHeight": 60}, id="the size was updated"),
        pytest.param((72, 48), FULL_FRAME | {"ExifImageWidth": 72, "ExifImageHeight": 48}, id="a stale pitch"),
        pytest.param((80, 60), {"FocalLength": 4.2}, id="an unknown sensor"),
        pytest.param((80, 60), {"FocalLengthIn35mmFilm": 0}, id="unknown"),
        pytest.param((80, 60), {"FocalLengthIn35mmFilm": 65535}, id="no lens"),
        pytest.param((80, 60), {"FocalLengthIn35mmFilm": "wide"}, id="text"),
        pytest.param((80, 60), RECORDED | {"FocalPlaneXResolution": IFDRational(1, 0)}, id="a division by zero"),
        pytest.param((80, 60), {}, id="no tags"),
    ],
)
def test_tags_that_do_not_describe_the_picture_leave_the_guess(size, tags):
    camera = camera_of(tagged(size, tags))
    assert (camera.source, camera.assumed, camera.intrinsics) == ("guess", True, assumed_intrinsics(*size))


def test_given_intrinsics_overrule_the_tags():
    camera = camera_of(tagged((80, 60), PHONE), (90, 91, 40, 30))
    assert (camera.source, camera.assumed, camera.intrinsics) == ("given", False, (90, 91, 40, 30))


@pytest.mark.parametrize(
    ("size", "intrinsics", "cause"),
    [
        ((640, 480), (1.2, 1.6, 0.5, 0.5), "shares of the image's size"),
        ((300, 300), (26, 26, 150, 150), "millimetres"),
        ((256, 256), (50, 50, 128, 128), "millimetres"),
        ((4000, 3000), (600, 600, 320, 240), "smaller image"),
        ((256, 256), (600, 600, -5000, 128), "centre"),
    ],
)
def test_intrinsics_that_cannot_be_pixels_are_refused_with_the_cause(size, intrinsics, cause):
    with pytest.raises(InputError, match=cause) as caught:
        choose_camera(Photo(np.empty((*size[::-1], 3), np.uint8)), intrinsics)
    assert (caught.value.code, caught.value.field) == ("invalid_option", "intrinsics")


@pytest.mark.parametrize(
    "intrinsics",
    [(3000, 3000, -1700, -1200), (60_000, 60_000, 4000, -2500), (1500, 1500, 2016, 1512), (75, 75, 127.5, 127.5)],
    ids=["a phone's corner", "a telephoto's crop", "an ultra-wide's corner", "a whole 135° lens"],
)
def test_any_crop_of_a_real_camera_is_valid(intrinsics):
    assert choose_camera(Photo(np.empty((256, 256, 3), np.uint8)), intrinsics).intrinsics == intrinsics
