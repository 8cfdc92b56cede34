import io
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest
from PIL import ExifTags, Image
from PIL.TiffImagePlugin import IFDRational

from handhold.client import Client
from handhold.errors import InputError, ServerError
from support.fake_predictor import fingerprint
from support.grasps import TEMPLATES, grasp
from support.serving import encode, free_port, noise, wait_for


@pytest.fixture
def client(serve_fake):
    with Client(str(serve_fake().base_url)) as client:
        yield client


def test_every_kind_of_image_arrives_unchanged_and_in_order(client, tmp_path):
    images = [noise(width) for width in range(20, 25)]
    for index in (0, 1):
        (tmp_path / f"{index}.png").write_bytes(encode(images[index]))
    sources = [tmp_path / "0.png", str(tmp_path / "1.png"), encode(images[2]), images[3], Image.fromarray(images[4])]
    assert [p.hand.confidence for p in client.predict(sources)] == [fingerprint(image) for image in images]


def test_a_pil_images_focal_length_arrives_as_its_files_does(client):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    exif[ExifTags.IFD.Exif] = {
        ExifTags.Base.FocalLengthIn35mmFilm: 26,
        ExifTags.Base.DigitalZoomRatio: IFDRational(0, 0),
        ExifTags.Base.ExposureBiasValue: IFDRational(-1, 3),
        ExifTags.IFD.Interop: {1: "R98"},
    }
    file = encode(noise(), "JPEG", exif=exif)
    from_file, from_pil = client.predict([file, Image.open(io.BytesIO(file))])
    assert from_pil.camera == from_file.camera and (from_pil.camera.source, from_pil.camera.width) == ("exif", 24)


def test_options_go_as_python_values(client):
    matrix = np.array([[500, 0, 10], [0, 510, 12], [0, 0, 1]])
    prediction = client.predict(noise(), intrinsics=matrix, object="Mustard bottle", box=(0, 0, 9, 9), wrist_depth=None)
    assert prediction.camera.intrinsics == (500, 510, 10, 12)
    assert prediction.object.name == "006_mustard_bottle"
    assert client.predict(noise(), mesh=False).hand.vertices.shape == (0, 3)


def test_every_hand_comes_back(client, fake):
    fake.hands = 4
    prediction = client.predict(noise(), max_hands=3, hand_box=np.array([0, 0, 9.5, 9]))
    assert [hand.vertices.shape for hand in prediction.hands] == [(778, 3)] * 3
    assert [(other.object.id, other.touching.sum()) for other in prediction.others] == [(1, 3)] * 2


def test_it_knows_the_servers_model_and_objects(client, fake):
    assert client.info == fake.info
    assert list(client.objects) == list(fake.objects)
    assert np.allclose(client.objects["025_mug"].vertices, fake.objects["025_mug"].vertices)


def test_it_measures_contact_as_the_server_does(fake, serve_fake):
    fake.objects, known = TEMPLATES, grasp()
    with Client(str(serve_fake().base_url)) as client:
        measured = client.contact(known.hand, known.object)
    assert measured.parts == known.contact.parts
    assert measured.max_penetration == pytest.approx(known.contact.max_penetration, abs=1e-6)


def test_bad_input_raises_what_the_predictor_would(client, tmp_path):
    for image, options, expected in [
        (b"words", {}, ("unsupported_image", "image")),
        (tmp_path / "missing.jpg", {}, ("unreadable_file", "image")),
        (noise(), {"hnad": "left"}, ("unknown_option", "hnad")),
    ]:
        with pytest.raises(InputError) as caught:
            client.predict(image, **options)
        assert (caught.value.code, caught.value.field) == expected


def test_a_key_is_sent(serve_fake):
    url = f"127.0.0.1:{serve_fake(api_key='secret').port}"
    with Client(url, "secret") as client:
        assert client.predict(noise()).hand
    with Client(url) as client, pytest.raises(ServerError) as caught:
        client.predict(noise())
    assert caught.value.code == "unauthorized"


def test_a_server_that_is_warming_up_is_asked_again(serve_fake, fake):
    fake.gate.clear()
    server = serve_fake()
    with Client(str(server.base_url), retries=10) as client, ThreadPoolExecutor() as pool:
        answer = pool.submit(client.predict, noise())
        wait_for(lambda: server.metric("handhold_requests_total", status="503"))
        fake.gate.set()
        assert answer.result().hand


def test_no_server_and_another_kind_of_server():
    with Client(f"http://user:password@127.0.0.1:{free_port()}") as client, pytest.raises(ServerError) as caught:
        client.predict(noise())
    assert caught.value.code == "unreachable" and "password" not in str(caught.value)
    with HTTPServer(("127.0.0.1", 0), BaseHTTPRequestHandler) as other:
        threading.Thread(target=other.handle_request, daemon=True).start()
        with Client(f"http://127.0.0.1:{other.server_port}") as client, pytest.raises(ServerError, match="501"):
            _ = client.info
