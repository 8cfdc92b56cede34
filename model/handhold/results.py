"""What a prediction holds. Metres, in OpenCV's camera frame (x right, y down, z forward) of the image as sent."""

from dataclasses import dataclass
from typing import Literal

from handhold.arrays import Floats, Ints

Side = Literal["right", "left"]


@dataclass(frozen=True)
class ModelInfo:
    name: str
    version: str


@dataclass(frozen=True)
class Camera:
    """A pinhole camera. `intrinsics` is fx, fy, cx, cy in pixels, whose centres lie at whole numbers."""

    width: int
    height: int
    intrinsics: tuple[float, float, float, float]
    assumed: bool

    def project(self, points: Floats) -> Floats:
        """Pixels (..., 2) of camera-frame points (..., 3)."""
        return points[..., :2] / points[..., 2:] * self.intrinsics[:2] + self.intrinsics[2:]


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


@dataclass(frozen=True)
class HeldObject:
    name: str
    confidence: float
    rotation: Floats  # (3, 3), model frame to camera
    translation: Floats  # (3,)
    vertices: Floats  # (1000, 3), posed
    faces: Ints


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
class Prediction:
    model: ModelInfo
    camera: Camera
    hand: Hand | None
    object: HeldObject | None
    contact: Contact | None
