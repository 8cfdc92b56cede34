"""What an estimator is asked, and what it finds. Metres, in the camera's frame."""

from dataclasses import dataclass

from handhold.arrays import Floats
from handhold.results import Side


@dataclass(frozen=True)
class Hints:
    """What the user asserts."""

    side: Side | None = None
    object_number: int | None = None  # its place among the bundle's objects
    no_object: bool = False
    wrist_depth: float | None = None
    boxed: bool = False  # the picture is the user's own crop


@dataclass(frozen=True)
class HandEstimate:
    side: Side
    confidence: float
    vertices: Floats  # (778, 3)
    joints: Floats  # (21, 3)
    joint_confidence: Floats  # (21,)


@dataclass(frozen=True)
class ObjectEstimate:
    number: int
    confidence: float
    rotation: Floats
    translation: Floats


@dataclass(frozen=True)
class Estimate:
    hand: HandEstimate | None
    object: ObjectEstimate | None
