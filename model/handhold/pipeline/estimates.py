"""What an estimator is asked, and what it finds. Metres, in the camera's frame."""

from dataclasses import dataclass, field, replace
from enum import IntEnum

import numpy as np

from handhold.arrays import Floats
from handhold.bundle.templates import Template
from handhold.pipeline.config import Evidence
from handhold.pipeline.crops import Circle
from handhold.results import Side


class Search(IntEnum):
    """How hard tracking looks for other hands and objects than the expected ones."""

    NONE = 0
    QUICK = 1  # the whole picture once, and `Hints.tiles`
    FULL = 2


@dataclass(frozen=True)
class ExpectedHand:
    """Where tracking expects a hand and its known object, from earlier frames."""

    joints: Floats  # (21, 3)
    side: Side | None  # None has it judged afresh
    object_name: str | None = None
    object_points: Floats | None = None  # (N, 3) on its surface


@dataclass(frozen=True)
class Hints:
    """What the user asserts. The side, the object and the depth are the main hand's."""

    side: Side | None = None
    object_number: int | None = None  # its place among the bundle's objects
    no_object: bool = False
    wrist_depth: float | None = None
    calibrated: bool = False  # the intrinsics were given, so a known object's size says how far it is
    boxed: bool = False  # the picture is the user's own crop
    max_hands: int = 1
    main_hand: Circle | None = None
    known_objects: bool = True  # may be reported
    unnamed_objects: bool = True
    expected: tuple[ExpectedHand, ...] = ()  # the main one first
    search: Search = Search.FULL
    tiles: tuple[Circle, ...] = ()  # where a quick search looks for tiny hands


@dataclass(frozen=True)
class HandEstimate:
    side: Side
    confidence: float
    vertices: Floats  # (778, 3)
    joints: Floats  # (21, 3)
    joint_confidence: Floats  # (21,)
    evidence: Evidence = field(default_factory=dict)  # behind its confidence


@dataclass(frozen=True)
class ObjectEstimate:
    template: Template  # one of the bundle's, or the estimated surface of a thing without a name
    confidence: float
    rotation: Floats
    translation: Floats
    id: int = 1
    evidence: Evidence = field(default_factory=dict)

    @property
    def centre(self) -> Floats:
        return np.asarray(self.translation + self.rotation @ self.template.centre)

    def farther(self, factor: float) -> "ObjectEstimate":
        """Moved along its line of sight. A thing without a name has no known size, and grows to keep its outline."""
        if self.template.name:
            return replace(self, translation=self.translation + (factor - 1) * self.centre)
        grown = replace(self.template, vertices=factor * self.template.vertices)
        return replace(self, template=grown, translation=factor * self.translation)


@dataclass(frozen=True)
class Estimate:
    """Of one hand and its object. A picture has a list of them: the main one first, even if that is empty."""

    hand: HandEstimate | None
    object: ObjectEstimate | None
