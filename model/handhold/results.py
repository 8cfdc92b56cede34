"""What a prediction holds. Metres, in OpenCV's camera frame (x right, y down, z forward) of the image as sent."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

import numpy as np

from handhold.arrays import Floats, Ints
from handhold.lens import Distortion, lens_of

if TYPE_CHECKING:
    import trimesh

Side = Literal["right", "left"]
UNNAMED = "unnamed"  # stands for a missing name where only text will do


def _transform(rotation: Floats, translation: Floats) -> Floats:
    transform = np.eye(4)
    transform[:3, :3], transform[:3, 3] = rotation, translation
    return transform


def _trimesh(vertices: Floats, faces: Ints) -> "trimesh.Trimesh":
    import trimesh  # slow to import, and serving does not need it

    return trimesh.Trimesh(vertices.copy(), faces.copy(), process=False)


@dataclass(frozen=True)
class ModelInfo:
    name: str
    version: str


@dataclass(frozen=True)
class Camera:
    """`intrinsics` is fx, fy, cx, cy in pixels, whose centres lie at whole numbers."""

    width: int
    height: int
    intrinsics: tuple[float, float, float, float]
    assumed: bool  # true unless the intrinsics were given
    source: Literal["given", "exif", "guess"] = "guess"
    distortion: Distortion | None = None  # OpenCV's coefficients; None for a pinhole camera

    def project(self, points: Floats) -> Floats:
        """Pixels (..., 2) of camera-frame points (..., 3), through the lens."""
        places: Floats = points[..., :2] / points[..., 2:]
        if self.distortion:
            places = lens_of(self.distortion).distort(places)
        return np.asarray(places * self.intrinsics[:2] + self.intrinsics[2:])


@dataclass(frozen=True)
class ManoParameters:
    """The arguments of `smplx.MANO` with `use_pca=False` and `flat_hand_mean=True`, for the hand's side."""

    global_orient: Floats  # (3,)
    hand_pose: Floats  # (45,)
    betas: Floats  # (10,)
    transl: Floats  # (3,)


@dataclass(frozen=True)
class Hand:
    side: Side
    confidence: float
    joints: Floats  # (21, 3)
    joints_2d: Floats  # (21, 2), pixels
    joint_confidence: Floats  # (21,)
    wrist_rotation: Floats  # (3, 3)
    vertices: Floats  # (778, 3)
    faces: Ints  # (1538, 3), wound outward
    topology: Literal["mano", "open"]
    # They pose the rig of `GET /hand`, as `HandParameters` describes. Empty in the answer of a server without a rig.
    pose: Floats = field(default_factory=lambda: np.empty((0, 3)), kw_only=True)  # (16, 3) rotation vectors
    shape: Floats = field(default_factory=lambda: np.empty(0), kw_only=True)  # (16,) size, then bone lengths
    mano: ManoParameters | None = field(default=None, kw_only=True)  # only given a MANO model file

    @property
    def wrist_pose(self) -> Floats:
        """The transform (4, 4) from the wrist's frame to the camera's."""
        return _transform(self.wrist_rotation, self.joints[0])

    def to_trimesh(self) -> "trimesh.Trimesh":
        """A copy of the mesh, in the camera's frame, with its vertices in the same order."""
        return _trimesh(self.vertices, self.faces)


@dataclass(frozen=True)
class HeldObject:
    """A known object, or a thing without a name. Its surface is then an estimate, along its own principal axes."""

    name: str | None
    confidence: float  # in the name; without one, that the hand holds anything
    rotation: Floats  # (3, 3), model frame to camera
    translation: Floats  # (3,)
    vertices: Floats  # (1000, 3), posed
    faces: Ints
    id: int = 1  # counts from 1 within one answer; two hands on one thing share it
    size: Floats = field(default_factory=lambda: np.empty(0))  # (3,) along its own axes; measured if not given

    def __post_init__(self) -> None:
        if not len(self.size) and len(self.vertices):
            object.__setattr__(self, "size", np.ptp(self.model_vertices, axis=0))

    @property
    def pose(self) -> Floats:
        """The transform (4, 4) from the object's model frame to the camera's."""
        return _transform(self.rotation, self.translation)

    @property
    def model_vertices(self) -> Floats:
        """The vertices (1000, 3) in the object's model frame."""
        return np.asarray((self.vertices - self.translation) @ self.rotation)

    def to_trimesh(self) -> "trimesh.Trimesh":
        """A copy of the posed mesh, in the camera's frame."""
        return _trimesh(self.vertices, self.faces)


@dataclass(frozen=True)
class Contact:
    in_contact: bool
    threshold: float
    min_distance: float
    max_penetration: float
    mean_penetration: float
    area: float  # m²
    hand_vertex_indices: Ints
    parts: dict[str, int]


@dataclass(frozen=True)
class Interaction:
    """One hand, the object that it handles, and their contact."""

    hand: Hand | None
    object: HeldObject | None
    contact: Contact | None

    @property
    def object_in_wrist(self) -> Floats | None:
        """The transform (4, 4) from the object's model frame to the wrist's; None unless both are present."""
        if self.hand is None or self.object is None:
            return None
        return np.asarray(np.linalg.inv(self.hand.wrist_pose) @ self.object.pose)

    @property
    def touching(self) -> Floats:
        """For each of the hand's vertices (778,), 1 if it touches the object and 0 if not. Empty without a mesh."""
        touching = np.zeros(len(self.hand.vertices) if self.hand else 0)
        if self.contact and len(touching):
            touching[self.contact.hand_vertex_indices] = 1
        return touching


@dataclass(frozen=True)
class Prediction:
    """`hand`, `object` and `contact` describe the main hand, or an object alone when there is no hand."""

    model: ModelInfo
    camera: Camera
    hand: Hand | None
    object: HeldObject | None
    contact: Contact | None
    others: list[Interaction] = field(default_factory=list)  # each has a hand; the most confident comes first

    @property
    def interactions(self) -> list[Interaction]:
        """The main one, even if it is empty, and then `others`."""
        return [Interaction(self.hand, self.object, self.contact), *self.others]

    @property
    def hands(self) -> list[Hand]:
        """Every hand, the main one first."""
        return [interaction.hand for interaction in self.interactions if interaction.hand]

    @property
    def objects(self) -> list[HeldObject]:
        """Each object once, however many hands hold it, in the order of `interactions`."""
        return list({each.object.id: each.object for each in self.interactions if each.object}.values())

    @property
    def object_in_wrist(self) -> Floats | None:
        """Of the main hand; see `Interaction`."""
        return self.interactions[0].object_in_wrist

    @property
    def touching(self) -> Floats:
        """Of the main hand; see `Interaction`."""
        return self.interactions[0].touching
