import io

import numpy as np
import pytest
from PIL import Image

from handhold import InputError, Predictor
from handhold.client import Client
from handhold.depth_images import load_depth
from support.depth import depth_of
from support.example import EXAMPLE, TRUTH
from support.serving import refusal, server_thread
from support.shipped import shipped_backend

SIZE = (8, 6)
MILLIMETRES = np.arange(48, dtype=np.uint16).reshape(6, 8) * 100
METRES = MILLIMETRES.astype(np.float32) / 1000


def saved(samples, format):
    file = io.BytesIO()
    np.save(file, samples) if format == "npy" else Image.fromarray(samples).save(file, format)
    return file.getvalue()


@pytest.mark.parametrize(
    ("source", "scale"),
    [
        *((saved(MILLIMETRES, format), None) for format in ("png", "tiff", "ppm", "npy")),
        *((saved(METRES, format), None) for format in ("tiff", "npy")),
        (MILLIMETRES[..., None].astype(">i4"), None),
        (MILLIMETRES * 5, 0.0002),
        (np.where(METRES > 0, METRES, np.inf), None),
    ],
    ids=lambda value: type(value).__name__,
)
def test_every_form_gives_metres_and_unknowns(source, scale):
    found = load_depth(source, scale, SIZE).at(np.array([[2.4, 0.6], [7, 5], [0, 0], [-0.6, 3], [3, 5.6]]))
    np.testing.assert_allclose(found, [1.0, 4.7, np.nan, np.nan, np.nan], rtol=1e-6)


def test_a_larger_depth_image_is_kept_at_the_pictures_size():
    assert np.array_equal(load_depth(METRES.repeat(3, 0).repeat(3, 1), None, SIZE).samples, METRES)


def test_a_smaller_depth_image_covers_the_same_view():
    assert load_depth(METRES, None, (80, 60)).at(np.array([[19.4, 9.6], [19.6, 9.4]])) == pytest.approx([0.9, 0.2])


@pytest.mark.parametrize(
    ("source", "field", "cause"),
    [
        (MILLIMETRES.T, "depth", "not the shape"),
        (MILLIMETRES.astype(float), "depth_scale", "median depth is 2.4e"),
        (saved(np.ones((6, 8), np.uint8), "png"), "depth", "8 bits"),
        (saved(np.ones((6, 8, 3), np.uint8), "png"), "depth", "one channel"),
        (saved(MILLIMETRES, "npy")[:-9], "depth", "damaged"),
        (saved(np.array([[None]]), "npy"), "depth", "damaged"),
        (saved(METRES, "npy").replace(b"(6, 8), }          ", b"(600000, 800000), }"), "depth", "megapixels"),
        (b"", "depth", "damaged"),
        ("missing.png", "depth", "Cannot read"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_depth_image_is_refused_with_the_cause(source, field, cause):
    with pytest.raises(InputError, match=cause) as caught:
        load_depth(source, None, SIZE)
    assert caught.value.field == field


@pytest.mark.slow
def test_depth_reaches_the_model_from_python_the_client_and_a_form():
    predictor, options = Predictor(backend=shipped_backend()), {"intrinsics": TRUTH["intrinsics"], "object": "none"}
    plain = predictor.predict(EXAMPLE, **options)
    depth = 1.25 * depth_of(plain.camera, plain.hand)
    with_depth, without = predictor.predict([EXAMPLE, EXAMPLE], depth=[depth, None], **options)
    assert np.abs(with_depth.hand.vertices - 1.25 * without.hand.vertices).max() < 0.004
    with pytest.raises(InputError, match="a list of as many"):
        predictor.predict([EXAMPLE], depth=depth)
    with server_thread(predictor) as server, Client(str(server.base_url)) as client:
        server.wait_until_ready()
        (sent,) = client.predict([EXAMPLE], depth=[(depth * 5000).astype(np.uint16)], depth_scale=0.0002, **options)
        assert np.abs(sent.hand.vertices - with_depth.hand.vertices).max() < 0.001
        files = [("image", EXAMPLE.read_bytes()), ("depth", saved(depth, "npy"))]
        assert refusal(server.post("/predict?wrist_depth=0.5", files=files)) == (422, "invalid_option", "wrist_depth")
        assert refusal(server.post("/predict", files=[*files, files[1]])) == (422, "invalid_form", "depth")
