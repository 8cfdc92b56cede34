"""Depth images as sensors' programs save them."""

import io
import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from handhold.arrays import Floats
from handhold.errors import InputError

MAX_PIXELS = 2**24  # more than any depth sensor has; it bounds the memory of decoding
FORMATS = ("PNG", "TIFF", "PPM")  # those that hold more than 8 bits
INTEGER_SCALE = 0.001  # metres for each unit: sensors write millimetres
MEDIAN_RANGE = (0.05, 50.0)  # metres; outside it, the unit is wrong
ASPECT_TOLERANCE = 0.01  # relative; a smaller depth image's sides are rounded
SAMPLE_PIXELS = 2**14  # about how many are looked at to check the unit
_REMEDY = "Send a 16-bit PNG or PGM, a TIFF of integers or floats, or a .npy file, with one channel."


@dataclass(frozen=True)
class DepthImage:
    """Each pixel's z, aligned with a picture of `picture_size` (width and height). It may have fewer pixels."""

    samples: NDArray[Any]  # (H, W), as they were given
    scale: float  # metres for each unit
    picture_size: tuple[int, int]

    def at(self, pixels: Floats) -> Floats:
        """Metres (N,) at the picture's `pixels` (N, 2). NaN in a hole and outside.

        The nearest sample is taken, since a mean across an edge would be a surface that is not there.
        """
        size = self.samples.shape[::-1]
        places = np.floor((pixels + 0.5) * size / self.picture_size)
        columns, rows = places.clip(0, np.subtract(size, 1)).astype(int).T
        metres = self.samples[rows, columns].astype(float) * self.scale
        is_known = ((places >= 0) & (places < size)).all(1) & (metres > 0) & np.isfinite(metres)
        return np.asarray(np.where(is_known, metres, np.nan))


def load_depth(source: object, scale: float | None, picture_size: tuple[int, int]) -> DepthImage:
    """From a path, a file's bytes, an array or a PIL image. Raises `InputError` unless it suits the picture."""
    samples = read_samples(source)
    (height, width), (picture_width, picture_height) = samples.shape, picture_size
    if not math.isclose(width / height, picture_width / picture_height, rel_tol=ASPECT_TOLERANCE):
        raise _invalid(
            f"The depth image is {width}×{height}, which is not the shape of the {picture_width}×{picture_height} "
            "picture. Align it with the colour camera first, as the sensor's own software can."
        )
    if samples.dtype.itemsize == 1 and scale is None:
        raise _invalid(f"The depth image has 8 bits, so it is probably a preview. {_REMEDY} Or give `depth_scale`.")
    scale = scale or (1.0 if samples.dtype.kind == "f" else INTEGER_SCALE)
    some = samples.flat[:: 1 + samples.size // SAMPLE_PIXELS].astype(float)
    known = some[(some > 0) & np.isfinite(some)]
    if len(known) and not MEDIAN_RANGE[0] <= (median := scale * np.median(known)) <= MEDIAN_RANGE[1]:
        message = f"At {scale:g} m for each unit, the median depth is {median:.3g} m. Give the right `depth_scale`."
        raise InputError("invalid_option", message, "depth_scale")
    if width > picture_width:  # A server budgets memory by the picture's pixels, and finer depth is of no use.
        rows = (np.arange(picture_height) + 0.5) * height / picture_height
        columns = (np.arange(picture_width) + 0.5) * width / picture_width
        samples = samples[np.ix_(rows.astype(int), columns.astype(int))]
    return DepthImage(samples, scale, picture_size)


def one_depth_each(depths: object, count: int) -> list[object]:
    """The option `depth` of a list of `count` images, as a list."""
    if depths is None:
        return [None] * count
    if not isinstance(depths, list) or len(depths) != count:
        raise _invalid(f"For a list of {count} images, `depth` must be a list of as many depth images.")
    return depths


def read_samples(source: object) -> NDArray[Any]:
    """The numbers (H, W), in their own unit and type."""
    if isinstance(source, str | os.PathLike):
        path = Path(source)
        try:
            source = path.read_bytes()
        except OSError as error:
            raise InputError("unreadable_file", f"Cannot read {path}: {error.strerror}.", "depth") from error
    try:
        samples = _decode(bytes(source)) if isinstance(source, bytes | bytearray | memoryview) else np.asarray(source)
    except InputError:
        raise
    except Exception as error:  # The readers answer damaged files with a dozen unrelated exception types.
        raise _invalid(f"The depth image is damaged, or in a format that cannot be read. {_REMEDY}") from error
    if samples.ndim == 3 and samples.shape[2] == 1:
        samples = samples[..., 0]
    if samples.ndim != 2 or not samples.size or samples.dtype.kind not in "uif":
        raise _invalid(f"The depth image has {samples.dtype} samples of shape {samples.shape}. {_REMEDY}")
    _check_count(samples.size)
    return samples


def _decode(data: bytes) -> NDArray[Any]:
    """The size is checked in the header, before any memory is spent."""
    file = io.BytesIO(data)
    if data.startswith(np.lib.format.MAGIC_PREFIX):
        np.lib.format.read_magic(file)
        _check_count(math.prod(np.lib.format.read_array_header_1_0(file)[0]))
        return np.asarray(np.load(io.BytesIO(data)))
    with Image.open(file, formats=FORMATS) as image:
        _check_count(image.width * image.height)
        return np.asarray(image)


def _check_count(pixels: int) -> None:
    if pixels > MAX_PIXELS:
        message = f"The depth image has more than {MAX_PIXELS // 10**6} megapixels. It may be smaller than the picture."
        raise InputError("too_many_pixels", message, "depth")


def _invalid(message: str) -> InputError:
    return InputError("invalid_option", message, "depth")
