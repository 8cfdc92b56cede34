"""Things without a name: whether a hand holds one, and a closed surface for it."""

from dataclasses import dataclass

import cv2
import numpy as np
from scipy.special import expit

from handhold.arrays import Floats
from handhold.backends import Arrays
from handhold.bundle.templates import Template
from handhold.geometry.star_shapes import in_own_frame, sphere, wrap_solid
from handhold.modeling.compact.config import SHAPE_MARGIN, SHAPE_SIZE
from handhold.modeling.large.config import INPUT_SIZE
from handhold.pipeline.batching import Steps, ask
from handhold.pipeline.config import PipelineConfig, ShapeConfig
from handhold.pipeline.crops import NEVER_ZERO, Circle, Picture, View, knuckle_direction
from handhold.pipeline.estimates import ObjectEstimate
from handhold.pipeline.hand import RoughHand
from handhold.pipeline.large import ask_large, joined_shape


@dataclass(frozen=True)
class RoughShape:
    """The shape stage's answer for one hand. Metres, in the frame of `view`."""

    view: View
    outputs: Arrays
    surface: Floats  # (1000, 3)
    centre: Floats  # (3,) about which it is star-shaped
    circle: Circle  # around it in the picture
    confidence: float  # that the hand holds anything


def rough_surface(maps: Floats, view: View, depth: float, config: ShapeConfig) -> tuple[Floats, Floats]:
    """The vertices (1000, 3) and centre (3,) of the solid in `maps`, in the frame of `view`, for a hand at `depth`."""
    chances = expit(maps[0].astype(float))
    level = min(config.outline_chance, config.outline_share * chances.max())
    _, blobs = cv2.connectedComponents((chances >= level).astype(np.uint8))
    outline = blobs == 1 + np.bincount(blobs.ravel(), chances.ravel())[1:].argmax()
    surface, centre = wrap_solid(outline, maps[1], np.exp(maps[2].astype(float)), view.mirrored)
    return view.from_crop(surface, depth), view.from_crop(centre, depth)


class ShapeFinder:
    """Runs the `shape` and `surface` graphs."""

    def __init__(self, config: PipelineConfig) -> None:
        self._config, self._large = config.shape, config.large

    def _infer(self, picture: Picture, hand: RoughHand) -> Steps[tuple[View, Arrays]]:
        view = picture.view_of(hand.circle, SHAPE_MARGIN, knuckle_direction(hand.places) + NEVER_ZERO, hand.left)
        joints = view.to_crop(hand.joints, view.depth_of(hand.joints))
        outputs = yield from ask("shape", {"image": picture.crop(view, SHAPE_SIZE), "joints": joints})
        if self._large:
            large = yield from ask_large("large_shape", picture.crop(view, INPUT_SIZE))
            outputs = joined_shape(outputs, large, self._large)
        return view, outputs

    def holding(self, picture: Picture, hand: RoughHand) -> Steps[float]:
        """The logit that `hand` holds anything, by its look alone: no depth has a say in it."""
        return float((yield from self._infer(picture, hand))[1]["held"])

    def __call__(self, picture: Picture, hand: RoughHand, asked: bool) -> Steps[RoughShape | None]:
        """What `hand` holds, if anything. It is `asked` for if the user wants nothing but things without a name."""
        view, outputs = yield from self._infer(picture, hand)
        confidence = float(expit(outputs["held"]))
        if confidence < (self._config.asked_held_chance if asked else self._config.held_chance):
            return None
        surface, centre = rough_surface(outputs["maps"], view, view.depth_of(hand.joints), self._config)
        circle = Circle.around(picture.project(surface @ view.rotation))
        return RoughShape(view, outputs, surface, centre, circle, confidence)

    def same_thing(self, one: RoughShape, other: RoughShape) -> bool:
        return one.circle.overlap(other.circle) > self._config.same_thing_overlap

    def refine(self, vertices: Floats, shape: RoughShape) -> Steps[tuple[Floats, ObjectEstimate]]:
        """The hand's `vertices` (778, 3) and the thing, refined together, in the picture's camera."""
        view, seen = shape.view, {name: shape.outputs[name] for name in ("features", "summary")}
        grip = {"hand": vertices @ view.rotation.T, "surface": shape.surface, "centre": shape.centre}
        outputs = yield from ask("surface", grip | seen | {"tan": np.array(view.tan)})
        hand, surface = (outputs[name] @ view.rotation for name in ("refined_hand", "refined_surface"))
        own, rotation, translation = in_own_frame(surface, sphere().faces)
        return hand, ObjectEstimate(Template("", own, sphere().faces), shape.confidence, rotation, translation)
