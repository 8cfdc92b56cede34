"""Images as people have them, turned into upright 8-bit RGB."""

import io
import math
import os
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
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
BAND_PIXELS = 2**19  # a larger image is converted in bands of this size, so that the copies on the way stay small
REDUCED_SIDE = 1600  # the least that is left of a reduced JPEG's longer side
PLAIN_JPEG_BYTES = 2**18  # in a larger file, the search for tags would take longer than it saves
QUICK_PIXELS = 800 * 600  # of a JPEG that is decoded in a millisecond or two
SAMPLE_BITS = (8, 10, 12, 14, 16)  # what cameras put into 16-bit samples, often without scaling it up
SAME_COLOUR_LEVELS = 2  # of 255; the many variants of the sRGB profile differ by this much, and need no conversion
# A closed list: some of Pillow's other readers start programs (EPS) or are seldom audited.
FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "HEIF", "TIFF", "BMP", "GIF", "PPM")
_METADATA_MARKER = re.compile(b"\xff[\xe1\xe2]")  # JPEG's segments for EXIF and XMP, and for colour profiles
_SCAN_MARKER = b"\xff\xda"
_FLIPS: dict[object, int] = {2: 1, 3: -1, 4: 0, 6: 1, 7: -1, 8: 0}  # OpenCV's flip code for each EXIF orientation

pi_heif.register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)
if Image.MAX_IMAGE_PIXELS:  # Or Pillow would warn of an attack on a picture that is within our limit.
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)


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
    a colour profile is applied, and an animation gives its first frame. 16-bit samples are taken to have the fewest of
    `SAMPLE_BITS` that hold them all. The result may be read-only, or the very array that was passed in.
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
        return _from_plain_jpeg(data) or _from_pil(_open(data), data, reduced)
    raise InputError(
        "unsupported_image", f"Pass a path, bytes, a NumPy array or a PIL image, not {type(source).__name__}.", "image"
    )


def is_quick_to_decode(data: bytes) -> bool:
    """Whether the file surely takes no more than a millisecond or two. One with many scans could take seconds."""
    return _plain_jpeg_pixels(data) <= QUICK_PIXELS and data.count(_SCAN_MARKER) == 1


def check_byte_count(count: int) -> None:
    """Refuse a file of `count` bytes if it is over the limit."""
    if count > MAX_BYTES:
        raise InputError(
            "too_many_bytes", f"The image is larger than {MAX_BYTES // 2**20} MB. Crop it or save it as JPEG.", "image"
        )


def row_bands(height: int, width: int) -> list[slice]:
    """The rows of an image, in bands of about `BAND_PIXELS`."""
    rows = max(1, BAND_PIXELS // width)
    return [slice(top, min(top + rows, height)) for top in range(0, height, rows)]


def swap_red_and_blue(pixels: NDArray[Any]) -> NDArray[Any]:
    """Change (H, W, 3) or (H, W, 4) between our order of colours and OpenCV's, in place."""
    for rows in row_bands(*pixels.shape[:2]):
        pixels[rows] = cv2.cvtColor(pixels[rows], cv2.COLOR_RGB2BGR if pixels.shape[2] == 3 else cv2.COLOR_RGBA2BGRA)
    return pixels


def _in_bands(convert: Callable[[slice], NDArray[Any]], height: int, width: int) -> NDArray[Any]:
    """The whole image, of which `convert` gives some rows."""
    first_rows, *other_rows = row_bands(height, width)
    first = convert(first_rows)
    if not other_rows:
        return first
    whole = np.empty((height, *first.shape[1:]), first.dtype)
    whole[first_rows] = first
    for rows in other_rows:
        whole[rows] = convert(rows)
    return whole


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


def _plain_jpeg_pixels(data: bytes) -> float:
    """Those of a small JPEG without tags or a colour profile, as a video's frames are. Infinite for any other file."""
    if len(data) > PLAIN_JPEG_BYTES or not data.startswith(b"\xff\xd8\xff") or _METADATA_MARKER.search(data):
        return math.inf
    try:
        height, width, colours, _ = simplejpeg.decode_jpeg_header(data)
    except (ValueError, KeyError):
        return math.inf
    is_plain = colours in ("YCbCr", "Gray") and max(width, height) < 2 * REDUCED_SIDE  # a larger one may be reduced
    return int(width * height) if is_plain else math.inf


def _from_plain_jpeg(data: bytes) -> Photo | None:
    """None unless it is one, and sound. Pillow would take as long to read its header as it takes to decode it."""
    if 0 < _plain_jpeg_pixels(data) <= MAX_PIXELS:
        with suppress(ValueError):  # The general way names the fault, or forgives it.
            return Photo(np.asarray(simplejpeg.decode_jpeg(data, strict=True)))
    return None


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
        elif data and image.format in ("PNG", "TIFF", "PPM") and image.mode in ("RGB", "RGBA"):
            samples = _decode_lower_bytes(image, data)
        if samples is None:
            samples, halvings = _decode_with_pillow(image), 0
        orientation = image.getexif().get(ExifTags.Base.Orientation)  # Only now: decoding a TIFF applies and drops it.
    except MemoryError:
        raise
    except Exception as error:
        raise _damaged() from error
    exif = _exif(image)
    if data:
        image.close()  # Frees Pillow's copy of the pixels before another is made.
    samples = _in_srgb(_from_array(samples), image.info.get("icc_profile"))
    return Photo(_upright(samples, orientation), halvings, data if halvings else b"", exif)


def _decode_with_pillow(image: Image.Image) -> NDArray[Any]:
    """The samples as 8-bit RGB, or as grey of more bits."""

    def band(rows: slice) -> NDArray[Any]:
        samples = np.asarray(_in_plain_mode(image.crop((0, rows.start, image.width, rows.stop))))
        if image.mode == "I":  # How Pillow holds 16-bit PGM and signed TIFF.
            return samples.clip(0, 65535).astype(np.uint16)
        return _opaque_rgb(samples) if samples.ndim == 3 else samples

    image.load()  # This may turn a TIFF, and so change its size.
    return _in_bands(band, image.height, image.width)


def _exif(image: Image.Image) -> Mapping[int, object]:
    try:
        return image.getexif().get_ifd(ExifTags.IFD.Exif)
    except Exception:  # Broken tags raise nearly anything, and the pixels are still good.
        return {}


def _decode_lower_bytes(image: Image.Image, data: bytes) -> NDArray[Any] | None:
    """Pillow keeps only the upper byte of 16-bit colour. If that is nearly empty, the picture is in the lower one.

    The whole 16-bit samples in that case, and otherwise None.
    """
    if any(np.max(image.getchannel(colour).getextrema()) > 2 ** (SAMPLE_BITS[-2] - 8) for colour in "RGB"):
        return None
    whole = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED)
    if whole is None or whole.dtype != np.uint16:
        return None
    return swap_red_and_blue(whole)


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


def _in_srgb(pixels: Pixels, profile: object) -> Pixels:
    """Phones save in Display P3 and editors in Adobe RGB or ProPhoto, whose numbers look faded if taken as sRGB."""
    transform = _transform_to_srgb(profile) if isinstance(profile, bytes) else None
    if transform is None:
        return pixels
    return _in_bands(lambda rows: np.asarray(transform.apply(Image.fromarray(pixels[rows]))), *pixels.shape[:2])


@lru_cache(maxsize=4)
def _transform_to_srgb(profile: bytes) -> ImageCms.ImageCmsTransform | None:
    """None if the ICC profile is sRGB already, is not for RGB, or is broken, for the pixels are still good then."""
    try:
        transform = ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), "RGB", "RGB")
    except ImageCms.PyCMSError:
        return None
    colours = np.mgrid[0:256:51, 0:256:51, 0:256:51].reshape(3, 1, -1).T
    converted = np.asarray(transform.apply(Image.fromarray(colours.astype(np.uint8))))
    return transform if np.abs(converted - colours).max() > SAME_COLOUR_LEVELS else None


def _upright(pixels: Pixels, orientation: object) -> Pixels:
    transposed = cv2.transpose(pixels) if orientation in (5, 6, 7, 8) else None
    if transposed is not None:
        pixels = np.asarray(transposed)
    flip = _FLIPS.get(orientation)
    return pixels if flip is None else np.asarray(cv2.flip(pixels, flip, dst=transposed))  # in place, if it is a copy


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
    height, width, channels = array.shape
    _check_size(width, height)
    if array.dtype == np.uint8 and channels == 3:
        return np.ascontiguousarray(array)
    to_bytes = _byte_converter(array)
    return _in_bands(lambda rows: _opaque_rgb(to_bytes(array[rows])), height, width)


def _opaque_rgb(pixels: Pixels) -> Pixels:
    """Grey (H, W, 1), RGB or RGBA as RGB, on white."""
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


def _byte_converter(array: NDArray[Any]) -> Callable[[NDArray[Any]], Pixels]:
    """What turns any rows of `array` into 8 bits. It is chosen from the whole, so that all rows are scaled alike."""
    if array.dtype == np.uint8:
        return lambda band: band
    if array.dtype.kind == "u" and array.dtype.itemsize == 2:
        colour_bits = _bits_used(array[..., :3])
        bits = [colour_bits] * 3 + [max(colour_bits, _bits_used(array[..., 3:]))]  # alpha may fill all 16 on its own
        shifts = np.array(bits[: array.shape[2]], np.uint8) - 8
        return lambda band: np.asarray(band >> shifts, np.uint8)
    if array.dtype.kind == "f" and array.min() >= 0 and array.max() <= 1:
        return lambda band: np.asarray(band * 255 + 0.5, np.uint8)
    message = f"These {array.dtype} samples cannot be read. Use uint8, uint16, or floats from 0 to 1."
    raise InputError("unsupported_image", message, "image")
