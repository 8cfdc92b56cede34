"""Choose the camera of a picture: the one that is given, the one that its EXIF tags describe, or a guess."""

import math
from numbers import Real

from PIL.ExifTags import Base as Tag

from handhold.errors import InputError
from handhold.images import Photo
from handhold.lens import Distortion, lens_of
from handhold.options import Intrinsics
from handhold.results import Camera

MAX_RAY_ANGLE = 72.0  # degrees from the optical axis; the corners of the widest rectilinear lenses reach 68
MIN_LENS_REACH = 0.5  # of the way to the farthest corner; calibrations often fail in the corners, but no sooner
GUESSED_FOCAL = 1.2  # longer sides of the picture: a lens that spans 45°
WEBCAM_FOCAL = 600.0  # pixels; a picture too small for it is more likely a crop than a whole frame
FILM_DIAGONAL = math.hypot(36, 24)  # millimetres
EQUIVALENT_FOCAL_RANGE = (8.0, 2000.0)  # millimetres on that film
# Millimetres, from APS-C to medium format. Less means that an editor shrank the picture and kept the sensor's pitch.
SENSOR_DIAGONAL_RANGE = (25.0, 70.0)
SENSOR_ASPECTS = (4 / 3, 3 / 2, 16 / 9)
ASPECT_TOLERANCE = 0.015  # relative
_MILLIMETRES: dict[object, float] = {2: 25.4, 3: 10.0, 4: 1.0}  # in each of EXIF's resolution units


def choose_camera(photo: Photo, given: Intrinsics | None, distortion: Distortion | None = None) -> Camera:
    """The camera of the upright, full-size picture. Raises `InputError` if `given` cannot be in its pixels."""
    width, height = photo.size
    if given:
        _check_pixels(given, width, height)
        if distortion:
            _check_lens(distortion, given, width, height)
        return Camera(width, height, given, False, "given", distortion)
    if focal := _exif_focal(photo):
        return Camera(width, height, _centred(focal, width, height), True, "exif")
    return Camera(width, height, assumed_intrinsics(width, height), True, "guess")


def assumed_intrinsics(width: int, height: int) -> Intrinsics:
    """A guess: a 45° lens for a whole photograph, and a webcam's focal length for what may be a crop."""
    return _centred(max(GUESSED_FOCAL * max(width, height), WEBCAM_FOCAL), width, height)


def _centred(focal: float, width: int, height: int) -> Intrinsics:
    return focal, focal, (width - 1) / 2, (height - 1) / 2


def _widest_ray(intrinsics: Intrinsics, width: int, height: int) -> float:
    """Degrees between the optical axis and the farthest pixel. Cropping and resizing never make it larger."""
    fx, fy, cx, cy = intrinsics
    return math.degrees(math.atan(math.hypot(max(cx, width - 1 - cx) / fx, max(cy, height - 1 - cy) / fy)))


def _check_pixels(intrinsics: Intrinsics, width: int, height: int) -> None:
    angle = _widest_ray(intrinsics, width, height)
    if angle <= MAX_RAY_ANGLE:
        return
    fx, fy, cx, cy = intrinsics
    if 0 < cx < 1 and 0 < cy < 1:
        cause = f"They look like shares of the image's size: multiply fx and cx by {width}, and fy and cy by {height}."
    elif _widest_ray(_centred(min(fx, fy), width, height), width, height) > MAX_RAY_ANGLE:
        cause = (
            "The focal length is too short, as if it were in millimetres or for a smaller image. "
            f"Multiply a 35 mm equivalent by {math.hypot(width, height) / FILM_DIAGONAL:.3g}."
        )
    else:
        cause = "The centre cx,cy is too far away for this focal length. Check the order, which is fx,fy,cx,cy."
    raise InputError(
        "invalid_option",
        f"`intrinsics` {fx:g},{fy:g},{cx:g},{cy:g} cannot be in pixels of this {width}×{height} image: a corner would "
        f"lie {angle:.0f}° from the optical axis, and no pinhole camera sees past {MAX_RAY_ANGLE:g}°. {cause}",
        "intrinsics",
    )


def _check_lens(distortion: Distortion, intrinsics: Intrinsics, width: int, height: int) -> None:
    share = lens_of(distortion).reach / math.tan(math.radians(max(_widest_ray(intrinsics, width, height), 1)))
    if not MIN_LENS_REACH <= share < math.inf:
        raise InputError(
            "invalid_option",
            "`distortion` folds the picture back on itself before halfway to its corners, which no lens does. Check "
            "the order, which is k1,k2,p1,p2,k3,k4,k5,k6, and that it is not from a fisheye calibration.",
            "distortion",
        )


def _exif_focal(photo: Photo) -> float | None:
    """In pixels, if the tags give it and the picture still has the shape that the camera gave it.

    Editors keep the tags after a crop, and they then describe a frame that is gone. Turning and resizing do no harm,
    since the focal length is taken relative to the diagonal.
    """
    recorded = _number(photo, Tag.ExifImageWidth), _number(photo, Tag.ExifImageHeight)
    equivalent = _number(photo, Tag.FocalLengthIn35mmFilm) or _equivalent_from_sensor(photo, math.hypot(*recorded))
    uncropped = any(_has_aspect(photo.size, aspect) for aspect in SENSOR_ASPECTS) and (
        not all(recorded) or _has_aspect(photo.size, max(recorded) / min(recorded))
    )
    shortest, longest = EQUIVALENT_FOCAL_RANGE
    if uncropped and shortest <= equivalent <= longest:
        return equivalent * math.hypot(*photo.size) / FILM_DIAGONAL
    return None


def _equivalent_from_sensor(photo: Photo, recorded_diagonal: float) -> float:
    """The 35 mm equivalent for cameras that record the true focal length and the sensor's pitch instead, or 0."""
    unit = _MILLIMETRES.get(_number(photo, Tag.FocalPlaneResolutionUnit) or 2, 0.0)
    sensor_diagonal = unit * recorded_diagonal / (_number(photo, Tag.FocalPlaneXResolution) or math.inf)
    smallest, largest = SENSOR_DIAGONAL_RANGE
    if smallest <= sensor_diagonal <= largest:
        return _number(photo, Tag.FocalLength) * FILM_DIAGONAL / sensor_diagonal
    return 0.0


def _has_aspect(size: tuple[int, int], aspect: float) -> bool:
    return math.isclose(max(size) / min(size), aspect, rel_tol=ASPECT_TOLERANCE)


def _number(photo: Photo, tag: int) -> float:
    """A tag's positive value. As in EXIF itself, 0 stands for unknown."""
    value = photo.exif.get(tag)
    # Compared as it is: older releases of Pillow cannot make a float of the fraction 0/0.
    return float(value) if isinstance(value, Real) and value < math.inf and float(value) > 0 else 0.0
