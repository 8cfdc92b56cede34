"""The OpenAPI description: the shapes of the answers, then each route as keyword arguments for FastAPI's decorators.

Answers are not passed through these models, which would be slow. The tests hold the two together.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal, get_args

from fastapi import Response
from pydantic import BaseModel, ConfigDict, Field

from handhold.options import ANSWER_OPTIONS, OBJECT_WORDS, OPTIONS, AnswerFormat, Choice, Definition
from handhold_app.http.middleware import STATUSES

Json = dict[str, Any]
Point = Annotated[list[float], Field(min_length=3, max_length=3)]
Pixel = Annotated[list[float], Field(min_length=2, max_length=2)]
Face = Annotated[list[int], Field(min_length=3, max_length=3)]
Rotation = Annotated[list[Point], Field(min_length=3, max_length=3)]
Confidence = Annotated[float, Field(ge=0, le=1)]

MEDIA_TYPES = {"json": "application/json", "glb": "model/gltf-binary", "png": "image/png"}
PREDICTION_FORMATS: tuple[AnswerFormat, ...] = get_args(AnswerFormat)
TEMPLATE_FORMATS: tuple[AnswerFormat, ...] = ("json", "glb")
RIG_SIDE = Definition(Choice(("right", "left")), "The left rig is the right one's mirror image.", "right")
BEARER = {"bearer": {"type": "http", "scheme": "bearer", "description": "Needed if the server was given a key."}}
_OPTIONAL_KEY: Json = {"security": [{"bearer": []}, {}]}
_BINARY = {"type": "string", "format": "binary"}


class Schema(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True)


class ModelInfo(Schema):
    name: str
    version: str


class Camera(Schema):
    width: int
    height: int
    intrinsics: list[float] = Field(min_length=4, max_length=4)
    """fx, fy, cx, cy in pixels."""
    assumed: bool
    """True unless the request gave the intrinsics."""
    source: Literal["given", "exif", "guess"]
    """Where the intrinsics come from: the request, the file's EXIF focal length, or the image's size alone."""
    distortion: list[float] | None = Field(default=None, min_length=4, max_length=8)
    """OpenCV's coefficients, only if the request gave them. Every pixel refers to the image as sent, distorted."""


class Mano(Schema):
    """The arguments of `smplx.MANO` with `use_pca=False` and `flat_hand_mean=True`, for the hand's side."""

    global_orient: Point
    hand_pose: list[float] = Field(min_length=45, max_length=45)
    betas: list[float] = Field(min_length=10, max_length=10)
    transl: Point


class Hand(Schema):
    side: Literal["right", "left"]
    confidence: Confidence
    joints: list[Point] = Field(min_length=21, max_length=21)
    """The wrist, then thumb, index, middle, ring and little finger, each from base to tip."""
    joints_2d: list[Pixel] = Field(min_length=21, max_length=21)
    joint_confidence: list[Confidence] = Field(min_length=21, max_length=21)
    wrist_rotation: Rotation
    """Its columns are x, y (from the wrist to the middle knuckle) and z (out of the back of the hand)."""
    vertices: list[Point] = Field(default_factory=list)
    """778, in MANO's order. Left out with `mesh=false`."""
    faces: list[Face] = Field(default_factory=list)
    """1538, wound outward. Left out with `mesh=false`."""
    topology: Literal["mano", "open"]
    pose: list[Point] = Field(min_length=16, max_length=16)
    """Rotation vectors in MANO's joint order: the wrist's in the camera's frame, then each joint's in its parent's."""
    shape: list[float] = Field(min_length=16, max_length=16)
    """The factor on the whole rig of `GET /hand`, then the factor on each joint's offset from its parent."""
    mano: Mano | None = None
    """Only from a server that was given a MANO model file."""


class HeldObject(Schema):
    name: str | None
    """null for a thing that the model does not know. Its surface is an estimate, along its own principal axes."""
    confidence: Confidence
    rotation: Rotation
    """`rotation @ point + translation` maps the model frame to the camera."""
    translation: Point
    vertices: list[Point] = Field(default_factory=list)
    """The surface, posed. Left out with `mesh=false`."""
    faces: list[Face] = Field(default_factory=list)
    id: int = Field(ge=1)
    """Counts from 1 within one answer. Two hands on one thing get the same id and the same pose."""
    size: Point
    """Extents along its own axes, in metres."""


class Contact(Schema):
    in_contact: bool
    """A hand vertex is inside the object, or within `threshold` of its surface."""
    threshold: float
    min_distance: float
    max_penetration: float
    mean_penetration: float
    """Over all 778 vertices."""
    area: float
    """Of the hand's surface in contact, in square metres."""
    hand_vertex_indices: list[int]
    parts: dict[str, int]
    """Vertices in contact for thumb, index, middle, ring, little and palm."""


class Interaction(Schema):
    """A further hand, the object that it handles, and their contact."""

    hand: Hand
    object: HeldObject | None
    contact: Contact | None


class Prediction(Schema):
    """Metres, in OpenCV's camera frame (x right, y down, z forward) of the image after its EXIF rotation."""

    model: ModelInfo
    camera: Camera
    hand: Hand | None
    """The main hand: the one that `hand_box` or `hand` chose, else the most confident."""
    object: HeldObject | None
    contact: Contact | None
    others: list[Interaction]
    """Every further hand, the most confident first."""


class Symmetry(Schema):
    """Turns about a line in the model frame that leave the shape unchanged."""

    axis: Point
    point: Point
    order: int | None
    """Equal turns in a full circle; null for any angle."""


class ObjectInfo(Schema):
    name: str
    size: Point
    """Extents along the model frame's axes, in metres."""
    symmetries: list[Symmetry]


class ObjectList(Schema):
    objects: list[ObjectInfo]


class ObjectTemplate(ObjectInfo):
    vertices: list[Point]
    faces: list[Face]


class Health(Schema):
    status: Literal["ok"]


class Readiness(Schema):
    status: Literal["ready"]
    model: ModelInfo
    backend: str
    device: str
    precision: str


class ErrorDetail(Schema):
    code: str
    """A stable snake_case word."""
    message: str
    """The cause and the remedy."""
    field: str | None
    """The option at fault."""


class ErrorBody(Schema):
    error: ErrorDetail


def predict(object_names: Sequence[str]) -> Json:
    parameters = _query(OPTIONS | ANSWER_OPTIONS)
    parameters["object"]["schema"]["examples"] = [*OBJECT_WORDS, *object_names]
    depth = _BINARY | {"description": "A depth image aligned with the picture, 0 where unknown: PNG, TIFF or .npy."}
    form = {"type": "object", "required": ["image"], "properties": {"image": _BINARY, "depth": depth}}
    body = {
        "required": True,
        "description": "The image itself, or a form with the file in `image`. It may hold `depth` and options too.",
        "content": {"application/octet-stream": {"schema": _BINARY}, "multipart/form-data": {"schema": form}},
    }
    errors = (401, 408, 413, 415, 422, 429, 500, 503, 504)
    extra = _OPTIONAL_KEY | {"parameters": list(parameters.values()), "requestBody": body}
    return _operation("predict", Prediction, errors, PREDICTION_FORMATS, extra)


def get_hand() -> Json:
    extra = _OPTIONAL_KEY | {"parameters": list(_query({"side": RIG_SIDE}).values())}
    operation = _operation("get_hand", None, (401, 422), ("glb",), extra)
    return operation | {"response_class": Response}


def list_objects() -> Json:
    return _operation("list_objects", ObjectList, (401, 422), extra=_OPTIONAL_KEY)


def get_object() -> Json:
    parameters = _query({"format": replace(ANSWER_OPTIONS["format"], kind=Choice(TEMPLATE_FORMATS))})
    extra = _OPTIONAL_KEY | {"parameters": list(parameters.values())}
    return _operation("get_object", ObjectTemplate, (401, 404, 422), TEMPLATE_FORMATS, extra)


def health() -> Json:
    return _operation("health", Health, (503,))


def ready() -> Json:
    return _operation("ready", Readiness, (503,))


def metrics() -> Json:
    text = {"content": {"text/plain": {"schema": {"type": "string"}}}}
    return {"operation_id": "metrics", "response_class": Response, "responses": {200: text}}


def _operation(
    name: str, model: type[Schema] | None, errors: Sequence[int], formats: Sequence[str] = (), extra: Json | None = None
) -> Json:
    files = {MEDIA_TYPES[format]: {"schema": _BINARY} for format in formats if format != "json"}
    responses: dict[int, Json] = {200: {"model": model, "content": files}}
    for status in errors:
        codes = ", ".join(f"`{code}`" for code in STATUSES if STATUSES[code] == status)
        responses[status] = {"model": ErrorBody, "description": codes}
    if 429 in responses:
        responses[429]["headers"] = {"Retry-After": {"description": "Seconds.", "schema": {"type": "integer"}}}
    return {"operation_id": name, "responses": responses, "openapi_extra": extra}


def _query(definitions: Mapping[str, Definition]) -> dict[str, Json]:
    parameters = {}
    for name, definition in definitions.items():
        schema = definition.kind.schema()
        if definition.default is not None:
            schema["default"] = definition.default
        parameters[name] = {"name": name, "in": "query", "description": definition.description, "schema": schema}
    return parameters
