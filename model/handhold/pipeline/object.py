"""The objects' names and poses: run the object stage on each one's own crop."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean

import numpy as np

from handhold.arrays import Floats
from handhold.backends import Arrays
from handhold.bundle.manifest import added_graph
from handhold.bundle.templates import Template
from handhold.geometry.vectors import softmax
from handhold.modeling.compact.config import OBJECT_MARGIN, OBJECT_SIZE
from handhold.pipeline.batching import Steps, ask, together
from handhold.pipeline.config import Evidence, ObjectConfig
from handhold.pipeline.crops import Circle, Picture, View
from handhold.pipeline.detection import LocatedObject

_TURNED = np.array([[1.0, 1.0], [-1.0, 1.0]])  # the directions that point down in the turned crops
_FORCING_LOGIT = 1e4  # a prior that outweighs anything in a crop
_OUTLINE_STEP = 4  # every fourth vertex is enough to draw a circle around an object
_LEAST_CHANCE, _LEAST_SHARE, _LEAST_CELLS = 1e-4, 1e-12, 1e-3  # keep logarithms and ratios finite


@dataclass(frozen=True)
class RoughObject:
    """The object stage's answer for one crop."""

    view: View
    outputs: Arrays
    circle: Circle  # around the posed object
    number: int  # among all the bundle's objects
    added: int  # 0, or which added object it is
    confidence: float = 1.0  # in its name
    runner_up: "RoughObject | None" = None  # an added object that was overruled
    evidence: Evidence = field(default_factory=dict)  # that its name is right
    final: bool = False  # its pose is surer than the hand's, which must suit it


def _log_odds(logits: Floats, number: int) -> float:
    chance = min(max(float(softmax(logits.astype(float))[number]), _LEAST_CHANCE), 1 - _LEAST_CHANCE)
    return math.log(chance / (1 - chance))


def _evidence(outputs: Arrays, number: int) -> dict[str, float]:
    """That a crop shows the object `number`. Only the object itself gives one clear rotation and clear patches."""
    names, mask, rotations = outputs["names"], softmax(outputs["mask"]), softmax(outputs["candidates"])
    shown = float((1 - mask[-1]).sum())
    return {
        "object_stage": _log_odds(names, number),
        "lead_over_other_names": _log_odds(names[:-1], number) if len(names) > 2 else 0,
        "rotation_entropy": float(-rotations @ np.log(rotations + _LEAST_SHARE)),
        "patch_certainty": float(mask[:-1].max(0).sum() / (shown + _LEAST_CELLS)),
        "shown": shown / mask[-1].size,
        "depth_error": float(outputs["depth_error"]),
    }


def _own_chance(added: RoughObject) -> float:
    """That an added object is there, by its own stage alone."""
    return float(softmax(added.outputs["names"])[0])


class ObjectFinder:
    """Runs the `object` graphs. The last `added` of `templates` are posed about their centres.

    The first `own_stages` of those have an `object` graph of their own, and `AddedFinder` finds the rest.
    """

    def __init__(self, templates: Sequence[Template], added: int, own_stages: int, config: ObjectConfig) -> None:
        self._trained, self._own_stages, self._config = len(templates) - added, own_stages, config
        self.origins = [t.centre * (number >= self._trained) for number, t in enumerate(templates)]
        self._outlines = [t.vertices[::_OUTLINE_STEP] - o for t, o in zip(templates, self.origins, strict=True)]

    def __call__(self, picture: Picture, located: LocatedObject, given_number: int | None) -> Steps[RoughObject | None]:
        """The likeliest known object at `located`, or the one that the user names. Its evidence may yet reject it."""
        if given_number is not None and given_number >= self._trained:
            found = yield from self.estimate(picture, located.circle, np.zeros(1), given_number - self._trained + 1)
            return replace(found, confidence=_own_chance(found))
        if given_number is not None:
            return (yield from self._trained_object(picture, located, self.forcing_prior(given_number)))
        trained = None
        if located.names[-1] < np.log(self._config.max_none_chance):
            trained = yield from self._trained_object(picture, located, located.names[:-1])
        added = []
        for number in range(1, self._own_stages + 1):
            added.append((yield from self.estimate(picture, located.circle, np.zeros(1), number)))
        return self._likeliest(trained, added, located)

    def estimate(self, picture: Picture, circle: Circle, prior: Floats, added: int = 0) -> Steps[RoughObject]:
        """Run the object stage on `circle`, with `prior` added to its names' logits; again if the crop was poor."""
        first = yield from self._run(picture, picture.view_of(circle, OBJECT_MARGIN), prior, added)
        well_cropped = first.circle.distance(circle) < self._config.recrop_distance
        if well_cropped or _log_odds(first.outputs["names"], -1) > self._config.hopeless_log_odds:
            return first
        return (yield from self._run(picture, picture.view_of(first.circle, OBJECT_MARGIN), prior, added))

    def forcing_prior(self, number: int) -> Floats:
        """The prior that makes the object stage pose the trained object `number`."""
        return np.asarray(_FORCING_LOGIT * np.eye(self._trained)[number])

    def same_object(self, one: RoughObject, other: RoughObject) -> bool:
        return one.number == other.number and one.circle.overlap(other.circle) > self._config.same_object_overlap

    def _run(self, picture: Picture, view: View, prior: Floats, added: int) -> Steps[RoughObject]:
        inputs = {"image": picture.crop(view, OBJECT_SIZE), "tan": np.array(view.tan), "prior": prior}
        outputs = yield from ask(added_graph("object", added), inputs)
        number = self._trained + added - 1 if added else int(outputs["number"])
        points = self._outlines[number] @ outputs["rotation"].T + outputs["translation"]
        return RoughObject(view, outputs, Circle.around(picture.project(points @ view.rotation)), number, added)

    def _trained_object(self, picture: Picture, located: LocatedObject, prior: Floats) -> Steps[RoughObject]:
        """One of the objects that were trained together, with its evidence. A doubtful one is also seen turned."""
        config, found = self._config, (yield from self.estimate(picture, located.circle, prior))
        per_crop, locator_odds = [_evidence(found.outputs, found.number)], _log_odds(located.names, found.number)
        doubtful = -config.hopeless_log_odds < per_crop[0]["object_stage"] < config.decided_log_odds
        if doubtful and locator_odds > config.min_locator_log_odds:
            views = [picture.view_of(found.circle, OBJECT_MARGIN, down) for down in _TURNED]
            runs = (self._run(picture, view, self.forcing_prior(found.number), 0) for view in views)
            per_crop += [_evidence(turned.outputs, found.number) for turned in (yield from together(*runs))]
        evidence = {name: fmean(crop[name] for crop in per_crop) for name in per_crop[0]}
        return replace(found, evidence=evidence | {"locator": locator_odds})

    def _likeliest(
        self, trained: RoughObject | None, added: list[RoughObject], located: LocatedObject
    ) -> RoughObject | None:
        """Added objects compete for the chance that the trained ones leave to "none"."""
        config = self._config
        results, chances, none_chance, total = [], [], 1.0, 1.0
        if trained:
            names = softmax(trained.outputs["names"] + located.names)
            results, chances, none_chance = [trained], [names[trained.number]], names[-1]
        for found in added:
            own, none = found.outputs["names"]
            results.append(found)
            chances.append((none_chance + config.misnamed_chance) * np.exp(min(config.max_added_logit, own - none)))
            total += chances[-1]
        if max(chances, default=0) < max(none_chance, config.min_lead_share * total):
            return trained
        best, runner_up = results[np.argmax(chances)], None
        for found in added:
            if found is not best and _own_chance(found) > config.runner_up_chance:
                runner_up = replace(found, confidence=_own_chance(found))
        return replace(best, confidence=float(max(chances) / total), runner_up=runner_up)
