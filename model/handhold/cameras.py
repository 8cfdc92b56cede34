"""Choose the camera of a picture."""

from handhold.images import Photo
from handhold.options import Intrinsics
from handhold.results import Camera


def assumed_intrinsics(width: int, height: int) -> Intrinsics:
    """A guess: a 45° lens for a whole photograph, and a webcam's focal length for what may be a crop."""
    focal = max(1.2 * max(width, height), 600.0)
    return focal, focal, (width - 1) / 2, (height - 1) / 2


def choose_camera(photo: Photo, given: Intrinsics | None) -> Camera:
    width, height = photo.size
    if given:
        return Camera(width, height, given, False, "given")
    return Camera(width, height, assumed_intrinsics(width, height), True, "guess")
