import io
import struct
import tracemalloc
import zlib

import cv2
import numpy as np
import pillow_heif
import pytest
from PIL import ExifTags, Image, ImageCms

from handhold import images
from handhold.errors import InputError
from handhold.images import MAX_BYTES, load_image, load_photo
from support.serving import encode

Y, X = np.mgrid[:48, :64]
PHOTO = np.stack([X * 4, Y * 5, 255 - X * 2 - Y * 2], axis=2).astype(np.uint8)  # Smooth, and like none of its turns.
GREY = PHOTO[..., 0]
IMAGE = Image.fromarray(PHOTO)

# How a camera stores the upright picture under each EXIF orientation.
STORED = {
    1: PHOTO,
    2: PHOTO[:, ::-1],
    3: PHOTO[::-1, ::-1],
    4: PHOTO[::-1],
    5: PHOTO.transpose(1, 0, 2),
    6: np.rot90(PHOTO),
    7: PHOTO[::-1, ::-1].transpose(1, 0, 2),
    8: np.rot90(PHOTO, -1),
}


def heic(image, exif=None):
    file, heif = io.BytesIO(), pillow_heif.from_pillow(image)
    heif.info["exif"] = exif
    heif.save(file, quality=95)
    return file.getvalue()


def orientation(value):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = value
    return exif.tobytes()


def code(source):
    with pytest.raises(InputError) as caught:
        load_image(source)
    assert caught.value.field == "image"
    return caught.value.code


def assert_looks_like(pixels, expected, levels):
    assert (pixels.shape, pixels.dtype) == (expected.shape, np.uint8)
    assert np.abs(pixels.astype(int) - expected).mean() <= levels


PALETTED = IMAGE.quantize()
FILES = {  # Each with the mean difference that its compression is allowed.
    "png": (encode(IMAGE), 0),
    "png with alpha": (encode(IMAGE.convert("RGBA")), 0),
    "png of 16 bits": (cv2.imencode(".png", PHOTO[..., ::-1] * np.uint16(257))[1].tobytes(), 0),
    "png with a palette": (encode(PALETTED), 0),
    "jpeg": (encode(IMAGE, "JPEG", quality=95), 2),
    "progressive jpeg": (encode(IMAGE, "JPEG", quality=95, progressive=True), 2),
    "cmyk jpeg": (encode(IMAGE.convert("CMYK"), "JPEG", quality=95), 2),
    "jpeg with broken exif": (encode(IMAGE, "JPEG", quality=95, exif=b"Exif\0\0not a tiff header"), 2),
    "webp": (encode(IMAGE, "WEBP", quality=95), 2),
    "lossless webp": (encode(IMAGE, "WEBP", lossless=True), 0),
    "avif": (encode(IMAGE, "AVIF", quality=95), 2),
    "heic": (heic(IMAGE), 2),
    "tiff": (encode(IMAGE, "TIFF"), 0),
    "lzw tiff": (encode(IMAGE, "TIFF", compression="tiff_lzw"), 0),
    "tiff of 16 bits": (cv2.imencode(".tiff", PHOTO[..., ::-1] * np.uint16(257))[1].tobytes(), 0),
    "bmp": (encode(IMAGE, "BMP"), 0),
    "gif": (encode(IMAGE, "GIF"), 4),
    "ppm": (encode(IMAGE, "PPM"), 0),
}


@pytest.mark.parametrize("name", FILES)
def test_each_format_gives_the_picture(name):
    data, levels = FILES[name]
    own_colours = np.reshape(PALETTED.getpalette(), (-1, 3))[np.array(PALETTED)]
    assert_looks_like(load_image(data), own_colours if "palette" in name else PHOTO, levels)


@pytest.mark.filterwarnings("ignore::UserWarning:PIL")
@pytest.mark.parametrize("name", FILES)
def test_a_cut_off_file_is_an_error(name):
    data, _ = FILES[name]
    for length in np.linspace(20, len(data) - 30, 12, dtype=int):  # The last bytes may be a trailer, with no pixels.
        assert code(data[:length]) == "damaged_image"


@pytest.mark.parametrize("name", ["jpeg", "progressive jpeg"])
@pytest.mark.parametrize("tail", [b"\xff\xd9", bytes(5000)], ids=["an end marker", "zeros"])
def test_a_cut_off_jpeg_is_an_error_whatever_follows_the_cut(name, tail):
    data, _ = FILES[name]
    assert code(data[:-20] + tail) == "damaged_image"


def test_harmless_quirks_of_cameras_are_forgiven():
    data, _ = FILES["jpeg"]
    padded, with_video = data.replace(b"\xff\xda", b"\0\0\xff\xda"), data + b"\0\0\0\x18ftypmp42"
    for quirky in (padded, with_video):
        assert np.array_equal(load_image(quirky), load_image(data))
    assert_looks_like(load_image(encode(GREY, "JPEG", quality=95)), np.dstack([GREY] * 3), 1)


@pytest.mark.parametrize("value", STORED)
@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "AVIF", "TIFF", "HEIC"])
def test_exif_orientation_is_applied_once(format, value):
    stored, exif = Image.fromarray(STORED[value]), orientation(value)
    quality = {} if format == "TIFF" else {"quality": 95}
    data = heic(stored, exif) if format == "HEIC" else encode(stored, format, exif=exif, **quality)
    assert_looks_like(load_image(data), PHOTO, 2)


@pytest.mark.parametrize("value", STORED)
def test_a_large_jpeg_is_decoded_at_half_size_and_upright(value):
    stored = cv2.resize(np.ascontiguousarray(STORED[value]), None, fx=50, fy=50)
    data = encode(Image.fromarray(stored), "JPEG", exif=orientation(value), quality=95)
    photo = load_photo(data, reduced=True)
    assert photo.size == (3200, 2400) and np.array_equal(photo.full(), load_image(data))
    assert_looks_like(photo.pixels, cv2.resize(PHOTO, (1600, 1200)), 2)


@pytest.mark.parametrize(
    ("size", "progressive", "halvings"),
    [
        ((3198, 40), False, 0),
        ((3201, 40), False, 0),
        ((3200, 40), True, 0),
        ((6400, 4), False, 0),
        ((6402, 40), False, 1),
        ((40, 6400), False, 2),
    ],
)
def test_a_reduced_jpeg_keeps_its_exact_size(size, progressive, halvings):
    photo = load_photo(encode(IMAGE.resize(size), "JPEG", progressive=progressive), reduced=True)
    assert (photo.size, photo.halvings) == (size, halvings)


def test_a_large_jpeg_that_is_cut_off_is_refused_when_it_is_first_decoded():
    data = encode(IMAGE.resize((3200, 400)), "JPEG")
    with pytest.raises(InputError, match="damaged"):
        load_photo(data[: len(data) // 2] + b"\xff\xd9", reduced=True)


def test_a_phone_jpeg_with_a_second_picture_gives_the_first():
    data = encode(IMAGE, "MPO", save_all=True, append_images=[Image.new("RGB", (8, 8))], quality=95)
    assert_looks_like(load_image(data), PHOTO, 2)


@pytest.mark.parametrize(
    "source",
    [
        encode(GREY),
        encode(Image.fromarray(GREY).convert("LA")),
        encode(GREY * np.uint16(257)),
        encode(GREY * np.uint16(257), "TIFF"),
        encode(GREY * np.uint16(257), "PPM"),
        encode(GREY / np.float32(255), "TIFF"),
        GREY,
        GREY[..., None],
    ],
    ids=["png", "with alpha", "16-bit png", "16-bit tiff", "16-bit pgm", "float tiff", "array", "one channel"],
)
def test_grey_of_any_depth_stays_grey(source):
    assert np.array_equal(load_image(source), np.dstack([GREY] * 3))


@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
def test_fewer_bits_in_sixteen_give_the_same_picture(bits):
    deep = PHOTO.astype(np.uint16) << (bits - 8)
    files = [cv2.imencode(suffix, deep[..., ::-1])[1].tobytes() for suffix in (".png", ".tiff", ".ppm")]
    for opaque in (2**bits - 1, 2**16 - 1):
        files.append(
            cv2.imencode(".png", np.dstack([deep[..., ::-1], np.full_like(deep[..., 0], opaque)]))[1].tobytes()
        )
    for source in (deep, *files):
        assert_looks_like(load_image(source), PHOTO, 0 if bits < 16 else 1)  # Pillow rounds a PPM's samples.
    assert np.array_equal(load_image(encode(deep[..., 0])), np.dstack([GREY] * 3))


def test_bands_give_the_same_pixels_as_the_whole(monkeypatch):
    deep = PHOTO[..., ::-1] * np.uint16(4)
    deep[:10] //= 8  # On their own, these rows would pass for 8 bits.
    sources = [data for data, _ in FILES.values()]
    sources += [deep, cv2.imencode(".png", deep)[1].tobytes(), encode(deep[..., 0]), np.dstack([PHOTO, GREY])]
    sources += [encode(np.dstack([PHOTO, GREY])), encode(PALETTED, transparency=3), PHOTO / 255]
    sources += [encode(STORED[6], "TIFF", exif=orientation(6))]
    whole = [load_image(source) for source in sources]
    monkeypatch.setattr(images, "BAND_PIXELS", 5 * 64)
    for source, expected in zip(sources, whole, strict=True):
        assert np.array_equal(load_image(source), expected)


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "L", "P"])
def test_a_large_png_is_not_copied_on_its_way_out_of_pillow(monkeypatch, mode):
    monkeypatch.setattr(images, "BAND_PIXELS", 20_000)
    data = encode(Image.new("RGB", (1000, 1000), "red").convert(mode))
    tracemalloc.start()
    try:
        pixels = load_image(data)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 1.2 * pixels.nbytes


def test_a_dark_picture_of_eight_bits_stays_dark():
    assert np.array_equal(load_image(encode(PHOTO // 8)), PHOTO // 8)


SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "AVIF", "TIFF"])
def test_a_colour_profile_is_applied(format):
    red_for_blue = SRGB.replace(b"rXYZ", b"....").replace(b"bXYZ", b"rXYZ").replace(b"....", b"bXYZ")
    quality = {} if format == "TIFF" else {"quality": 95}
    data = encode(PHOTO[..., ::-1], format, icc_profile=red_for_blue, **quality)
    assert_looks_like(load_image(data), PHOTO, 2)


@pytest.mark.parametrize("profile", [SRGB, SRGB[:200], b"not a profile"], ids=["srgb", "cut off", "text"])
def test_an_srgb_or_broken_profile_changes_nothing(profile):
    assert np.array_equal(load_image(encode(IMAGE, icc_profile=profile)), PHOTO)


def test_transparent_parts_become_white():
    expected = np.where(X[..., None] < 32, PHOTO, 255)
    assert np.array_equal(load_image(encode(np.dstack([PHOTO, (X < 32) * np.uint8(255)]))), expected)
    assert (load_image(encode(Image.new("P", (4, 4)), transparency=0)) == 255).all()


def test_paths_arrays_and_pil_images(tmp_path):
    path = tmp_path / "misnamed.jpg"
    path.write_bytes(encode(IMAGE))
    strided = np.asfortranarray(PHOTO)
    for source in (path, str(path), bytearray(encode(IMAGE)), IMAGE, strided, PHOTO / 255, PHOTO * np.uint16(257)):
        pixels = load_image(source)
        assert np.array_equal(pixels, PHOTO) and pixels.flags.c_contiguous


def test_the_callers_pil_image_is_not_turned():
    image = Image.open(io.BytesIO(encode(STORED[6], exif=orientation(6))))
    assert np.array_equal(load_image(image), PHOTO)
    assert np.array_equal(image, STORED[6])


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (b"", "empty_image"),
        (np.zeros((0, 4, 3), np.uint8), "empty_image"),
        (b'{"image": "base64"}', "unsupported_image"),
        (encode(IMAGE, "EPS"), "unsupported_image"),
        (PHOTO.transpose(2, 0, 1), "unsupported_image"),
        (PHOTO.astype(float), "unsupported_image"),
        (PHOTO * np.nan, "unsupported_image"),
        (None, "unsupported_image"),
        (b"\xff\xd8\xff\xe0", "damaged_image"),
        ("no/such/file.png", "unreadable_file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_an_image(source, expected):
    assert code(source) == expected


@pytest.mark.parametrize(
    ("width", "expected"), [(10_000, "damaged_image"), (10_001, "too_many_pixels"), (2**30, "too_many_pixels")]
)
def test_the_pixel_limit_is_read_from_the_header(width, expected, recwarn):
    data = encode(IMAGE)
    header = b"IHDR" + struct.pack(">II", width, 10_000) + data[24:29]
    assert code(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:60]) == expected
    assert expected == "too_many_pixels" or not recwarn


def test_the_byte_limit():
    data = encode(IMAGE).ljust(MAX_BYTES, b"\0")
    assert np.array_equal(load_image(data), PHOTO)
    assert code(data + b"\0") == "too_many_bytes"


def test_only_a_small_jpeg_of_one_scan_without_tags_is_quick_to_decode():
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    slow = [
        encode(IMAGE, "JPEG", progressive=True),
        encode(IMAGE, "JPEG", exif=exif),
        encode(IMAGE.resize((1000, 1000)), "JPEG"),
        encode(IMAGE, "PNG"),
        encode(IMAGE, "JPEG")[:50],
        b"",
    ]
    assert images.is_quick_to_decode(encode(IMAGE, "JPEG"))
    assert not any(map(images.is_quick_to_decode, slow))
