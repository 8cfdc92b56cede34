"""A running server, behind the same methods and result types as `Predictor`."""

import functools
import io
import os
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from numbers import Real
from pathlib import Path
from typing import Any, Self, overload
from urllib.parse import quote

import httpx
import numpy as np
import orjson
from PIL import ExifTags, Image

from handhold.bundle.templates import Template
from handhold.depth_images import one_depth_each, read_samples
from handhold.errors import InputError, ServerError
from handhold.formats import from_dict
from handhold.geometry.contact import measure_contact, surface_of, template_of
from handhold.geometry.hand_rig import shipped_hand
from handhold.images import ImageSource, load_photo
from handhold.options import Options, to_query
from handhold.results import Contact, Hand, HeldObject, ModelInfo, Prediction

CONNECTIONS = 8  # for a list of images: enough to fill a batch, and few enough to leave others room in the queue
BAD_INPUT = (413, 415, 422)  # the statuses that `Predictor` would raise as `InputError`
BUSY = (429, 503)  # the statuses that are worth another try
LONGEST_PAUSE = 10  # seconds between tries, whatever Retry-After asks for


class Client:
    """`Client("http://127.0.0.1:8000").predict("crop.jpg")`. A busy server is asked again, `retries` times at most."""

    def __init__(self, url: str, api_key: str | None = None, timeout: float = 60, retries: int = 3) -> None:
        headers = {b"Authorization": f"Bearer {api_key.strip()}".encode()} if api_key else {}
        try:
            self._http = httpx.Client(
                base_url=url if "://" in url else f"http://{url}", headers=headers, timeout=timeout
            )
        except httpx.InvalidURL as error:
            raise ServerError("unreachable", f"{url} is not an address: {error}") from error
        self._retries = retries

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._http.close()

    @functools.cached_property
    def info(self) -> ModelInfo:
        model = self._request("GET", "/ready")["model"]
        return ModelInfo(model["name"], model["version"])

    @functools.cached_property
    def objects(self) -> dict[str, Template]:
        """The server's templates, fetched on first use."""
        templates = {}
        for name in (entry["name"] for entry in self._request("GET", "/objects")["objects"]):
            entry = self._request("GET", f"/objects/{quote(name, safe='')}")
            vertices, faces = np.array(entry["vertices"], np.float32), np.array(entry["faces"], np.int32)
            templates[name] = Template(name, vertices, faces, tuple(entry["symmetries"]))
        return templates

    @overload
    def predict(self, image: ImageSource, **options: object) -> Prediction: ...
    @overload
    def predict(self, image: list[Any], **options: object) -> list[Prediction]: ...
    def predict(self, image: ImageSource | list[Any], **options: object) -> Prediction | list[Prediction]:
        """Predict one image, or a list of them side by side. Files go as they are, arrays and PIL images as PNG."""
        depth = options.pop("depth", None)
        if isinstance(image, list):
            depths = one_depth_each(depth, len(image))
            with ThreadPoolExecutor(CONNECTIONS) as pool:
                return list(pool.map(lambda one, own: self.predict(one, depth=own, **options), image, depths))
        picture = _file_bytes(image)
        body = picture if depth is None else {"image": picture, "depth": _depth_bytes(depth)}
        return from_dict(self._request("POST", "/predict", to_query(options), body))

    def contact(self, hand: Hand, held: HeldObject, threshold: float = Options.contact_threshold) -> Contact:
        """Measure contact here, against the server's template, as after moving the hand or the object."""
        surface = surface_of(template_of(held, self.objects))
        return measure_contact(
            hand.vertices, hand.faces, shipped_hand().parts, surface, held.rotation, held.translation, threshold
        )

    def _request(
        self,
        method: str,
        path: str,
        query: Mapping[str, str] | None = None,
        body: bytes | dict[str, bytes] | None = None,
    ) -> Any:
        """A `body` of several files goes as a form."""
        content, files = (None, body) if isinstance(body, dict) else (body, None)
        for attempt in range(self._retries + 1):
            try:
                response = self._http.request(method, path, params=query, content=content, files=files)
            except httpx.HTTPError as error:
                message = f"No answer from {self._address}: {error}. Check the address, and that the server runs."
                raise ServerError("unreachable", message) from error
            if response.status_code not in BUSY or attempt == self._retries:
                break
            pause = response.headers.get("Retry-After", "")
            time.sleep(min(int(pause) if pause.isdecimal() else 2**attempt, LONGEST_PAUSE))
        try:
            document = orjson.loads(response.content)
            if response.is_success:
                return document
            code, message, field = (document["error"][key] for key in ("code", "message", "field"))
        except (ValueError, KeyError, TypeError) as error:
            message = f"{self._address} answered {response.status_code}, but not as handhold does. Check the address."
            raise ServerError("unexpected_answer", message) from error
        raise (InputError if response.status_code in BAD_INPUT else ServerError)(code, message, field)

    @property
    def _address(self) -> httpx.URL:
        return self._http.base_url.copy_with(userinfo=b"")


def _file_bytes(image: ImageSource) -> bytes:
    if isinstance(image, str | os.PathLike):
        try:
            return Path(image).read_bytes()
        except OSError as error:
            raise InputError("unreadable_file", f"Cannot read {image}: {error.strerror}.", "image") from error
    if isinstance(image, bytes | bytearray | memoryview):
        return bytes(image)
    photo, exif, file = load_photo(image, reduced=False), Image.Exif(), io.BytesIO()
    # A PIL image's focal length goes along, as it does to `Predictor`. The Interop tag is an offset into the old file.
    exif[ExifTags.IFD.Exif] = {
        tag: value for tag, value in photo.exif.items() if isinstance(value, Real) and tag != ExifTags.IFD.Interop
    }
    Image.fromarray(photo.pixels).save(file, "PNG", compress_level=1, exif=exif)
    return file.getvalue()


def _depth_bytes(depth: object) -> bytes:
    """As a .npy file, which keeps the samples' type, and with it the default of `depth_scale`."""
    file = io.BytesIO()
    np.save(file, read_samples(depth))
    return file.getvalue()
