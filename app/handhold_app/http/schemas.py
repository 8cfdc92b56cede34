"""The shapes of JSON answers, for OpenAPI and for tests. Answers are not passed through them: that would be slow."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

Point = Annotated[list[float], Field(min_length=3, max_length=3)]
Pixel = Annotated[list[float], Field(min_length=2, max_length=2)]
Face = Annotated[list[int], Field(min_length=3, max_length=3)]
Rotation = Annotated[list[Point], Field(min_length=3, max_length=3)]
Confidence = Annotated[float, Field(ge=0, le=1)]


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


class HeldObject(Schema):
    name: str
    confidence: Confidence
    rotation: Rotation
    """`rotation @ point + translation` maps the model frame to the camera."""
    translation: Point
    vertices: list[Point] = Field(default_factory=list)
    """The template, posed. Left out with `mesh=false`."""
    faces: list[Face] = Field(default_factory=list)
    id: int = Field(ge=1)
    """Counts from 1 within one answer. Two hands on one thing get the same id and the same pose."""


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
