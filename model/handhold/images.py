"""Images as people have them, turned into upright 8-bit RGB."""

import io
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

import cv2
import numpy as np
import pi_heif
import simplejpeg
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageCms, UnidentifiedImageError

from handhold.arrays import Pixels
from handhold.errors import InputError

ImageSource: TypeAlias = str | os.PathLike[str] | bytes | bytearray | memoryview | NDArray[Any] | Image.Image

MAX_BYTES = 32 * 2**20
MAX_PIXELS = 100_000_000
REDUCED_SIDE = 1600  # the least that is left of a reduced JPEG's longer side
SAMPLE_BITS = (8, 10, 12, 14, 16)  # what cameras put into 16-bit samples, often without scaling it up
# A closed list: some of Pillow's other readers start programs (EPS) or are seldom audited.
FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "HEIF", "TIFF", "BMP", "GIF", "PPM")
_FLIPS: dict[object, int] = {2: 1, 3: -1, 4: 0, 6: 1, 7: -1, 8: 0}  # OpenCV's flip code for each EXIF orientation

pi_heif.register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)


@dataclass(frozen=True)
class Photo:
    """An upright image. `pixels` are (H, W, 3) RGB, with both sides halved `halvings` times."""

    pixels: Pixels
    halvings: int = 0
    file: bytes = field(default=b"", repr=False)  # kept if `pixels` are not all there is
    exif: Mapping[int, object] = field(default_factory=dict, repr=False)  # the tags of the Exif IFD

    @property
    def size(self) -> tuple[int, int]:
        """The full width and height."""
        return self.pixels.shape[1] << self.halvings, self.pixels.shape[0] << self.halvings

    def full(self) -> Pixels:
        return load_image(self.file) if self.halvings else self.pixels


def load_image(source: ImageSource) -> Pixels:
    """The (H, W, 3) RGB pixels of a path, a file's bytes, an array or a PIL image, after its EXIF rotation.

    Arrays are grey, RGB or RGBA, channels last: uint8, uint16, or floats from 0 to 1. Transparent parts become white,
    and an animation gives its first frame. 16-bit samples are taken to have the fewest of `SAMPLE_BITS` that hold
    them all. The result may be read-only, or the very array that was passed in.
    """
    return load_photo(source, reduced=False).pixels


def load_photo(source: ImageSource, reduced: bool) -> Photo:
    """As `load_image`. With `reduced`, a large JPEG is decoded at a fraction of its size, which is much quicker."""
    if isinstance(source, np.ndarray):
        return Photo(_from_array(source))
    if isinstance(source, Image.Image):
        return _from_pil(source)
    if isinstance(source, str | os.PathLike):
        source = _read(Path(source))
    if isinstance(source, bytes | bytearray | memoryview):
        data = bytes(source)
        return _from_pil(_open(data), data, reduced)
    raise InputError(
        "unsupported_image", f"Pass a path, bytes, a NumPy array or a PIL image, not {type(source).__name__}.", "image"
    )


def check_byte_count(count: int) -> None:
    """Refuse a file of `count` bytes if it is over the limit."""
    if count > MAX_BYTES:
        raise InputError(
            "too_many_bytes", f"The image is larger than {MAX_BYTES // 2**20} MB. Crop it or save it as JPEG.", "image"
        )


def _check_size(width: int, height: int) -> None:
    if width * height == 0:
        raise InputError("empty_image", f"The image is {width}×{height}. Send one that has pixels.", "image")
    if width * height > MAX_PIXELS:
        raise _too_many_pixels()


def _too_many_pixels() -> InputError:
    message = f"The image has more than {MAX_PIXELS // 10**6} megapixels. Crop it or scale it down."
    return InputError("too_many_pixels", message, "image")


def _damaged() -> InputError:
    return InputError("damaged_image", "The image is damaged or cut off. Send the whole file again.", "image")


def _read(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError("unreadable_file", f"Cannot read {path}: {error.strerror}.", "image") from error


def _open(data: bytes) -> Image.Image:
    """Read the header only."""
    if not data:
        raise InputError("empty_image", "The image is empty. Send the bytes of an image file.", "image")
    check_byte_count(len(data))
    try:
        return Image.open(io.BytesIO(data), formats=FORMATS)
    except Image.DecompressionBombError as error:
        raise _too_many_pixels() from error
    except UnidentifiedImageError as error:
        if _has_known_signature(data):
            raise _damaged() from error
        message = "This is not an image that can be read. Send JPEG, PNG, WebP, AVIF, HEIC, TIFF or BMP."
        raise InputError("unsupported_image", message, "image") from error
    except Exception as error:  # The readers answer bad headers with a dozen unrelated exception types.
        raise _damaged() from error


def _has_known_signature(data: bytes) -> bool:
    return any(accepts and accepts(data[:16]) is True for _, accepts in (Image.OPEN[name] for name in FORMATS))


def _from_pil(image: Image.Image, data: bytes = b"", reduced: bool = False) -> Photo:
    """`data` is the file that `image` has just been opened from, if that is at hand."""
    _check_size(*image.size)
    samples, halvings = None, 0
    try:
        if data and image.format in ("JPEG", "MPO") and image.mode != "CMYK":
            halvings = _halvings(image) if reduced else 0
            samples = _decode_jpeg(data, image.width >> halvings, image.height >> halvings)
        if samples is None:
            samples, halvings = np.asarray(_in_plain_mode(image)), 0
            if data and image.format in ("PNG", "TIFF", "PPM") and image.mode in ("RGB", "RGBA"):
                samples = _with_lower_bytes(samples, data)
        orientation = image.getexif().get(ExifTags.Base.Orientation)  # Only now: decoding a TIFF applies and drops it.
    except MemoryError:
        raise
    except Exception as error:
        raise _damaged() from error
    if image.mode == "I":  # How Pillow holds 16-bit PGM and signed TIFF.
        samples = samples.clip(0, 65535).astype(np.uint16)
    return Photo(_upright(_from_array(samples), orientation), halvings, data if halvings else b"", _exif(image))


def _exif(image: Image.Image) -> Mapping[int, object]:
    try:
        return image.getexif().get_ifd(ExifTags.IFD.Exif)
    except Exception:  # Broken tags raise nearly anything, and the pixels are still good.
        return {}


def _with_lower_bytes(upper: Pixels, data: bytes) -> NDArray[Any]:
    """Pillow keeps only the upper byte of 16-bit colour. If that is nearly empty, the picture is in the lower one."""
    if upper[..., :3].max() > 2 ** (SAMPLE_BITS[-2] - 8):
        return upper
    whole = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED)
    if whole is None or whole.dtype != np.uint16:
        return upper
    return whole[..., [2, 1, 0, 3][: whole.shape[2]]]


def _halvings(jpeg: Image.Image) -> int:
    """Only exact ones, so that no pixel moves. A progressive file gains too little to risk decoding it twice."""
    exact = (count for count in (2, 1) if not (jpeg.width % 2**count or jpeg.height % 2**count))
    enough = (count for count in exact if max(jpeg.size) >> count >= REDUCED_SIDE and min(jpeg.size) >> count >= 8)
    return 0 if jpeg.info.get("progressive") else next(enough, 0)


def _decode_jpeg(data: bytes, width: int, height: int) -> NDArray[Any] | None:
    """Decode strictly, for Pillow turns a cut-off JPEG half grey if zeros or an end marker follow the cut.

    None if the file only has one of the harmless quirks that cameras write, which Pillow forgives.
    """
    try:
        return np.asarray(simplejpeg.decode_jpeg(data, min_width=width, min_height=height, strict=True))
    except ValueError as error:
        if "premature end" in str(error).lower():
            raise
        return None


def _upright(pixels: Pixels, orientation: object) -> Pixels:
    if orientation in (5, 6, 7, 8):
        pixels = np.asarray(cv2.transpose(pixels))
    flip = _FLIPS.get(orientation)
    return pixels if flip is None else np.asarray(cv2.flip(pixels, flip))


def _in_plain_mode(image: Image.Image) -> Image.Image:
    """The image as RGB, RGBA, or grey of any depth."""
    if image.mode.startswith(("I", "F")):  # Pillow's own conversion would clip these to white.
        return image
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        srgb = ImageCms.createProfile("sRGB")
        return ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB") or image
    mode = "RGBA" if image.has_transparency_data else "RGB"
    return image if image.mode == mode else image.convert(mode)


def _from_array(array: NDArray[Any]) -> Pixels:
    if array.ndim == 2:
        array = array[..., None]
    if array.ndim != 3 or array.shape[2] not in (1, 3, 4):
        message = f"An array of shape {array.shape} is not an image. Pass (H, W), (H, W, 3) or (H, W, 4)."
        raise InputError("unsupported_image", message, "image")
    _check_size(array.shape[1], array.shape[0])
    pixels = _to_bytes(array)
    if pixels.shape[2] == 1:
        return pixels.repeat(3, axis=2)
    if pixels.shape[2] == 4:
        layer = Image.fromarray(pixels)
        canvas = Image.new("RGB", layer.size, "white")
        canvas.paste(layer, mask=layer)
        return np.asarray(canvas)
    return np.ascontiguousarray(pixels)


def _bits_used(samples: NDArray[Any]) -> int:
    largest = int(samples.max(initial=0))
    return next(bits for bits in SAMPLE_BITS if largest < 2**bits)


def _to_bytes(array: NDArray[Any]) -> Pixels:
    if array.dtype == np.uint8:
        return array
    if array.dtype.kind == "u" and array.dtype.itemsize == 2:
        colour_bits = _bits_used(array[..., :3])
        bits = [colour_bits] * 3 + [max(colour_bits, _bits_used(array[..., 3:]))]  # alpha may fill all 16 on its own
        return np.asarray(array >> (np.array(bits[: array.shape[2]], np.uint8) - 8), np.uint8)
    if array.dtype.kind == "f" and array.min() >= 0 and array.max() <= 1:
        return np.asarray(array * 255 + 0.5, np.uint8)
    message = f"These {array.dtype} samples cannot be read. Use uint8, uint16, or floats from 0 to 1."
    raise InputError("unsupported_image", message, "image")
