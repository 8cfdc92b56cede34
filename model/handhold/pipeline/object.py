"""Name and pose the object on its own crop, again where the first crop was a poor one."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from handhold.arrays import Floats
from handhold.backends import Arrays
from handhold.bundle.manifest import added_graph
from handhold.bundle.templates import Template
from handhold.geometry.vectors import softmax
from handhold.modeling.compact.config import OBJECT_MARGIN, OBJECT_SIZE
from handhold.pipeline.batching import Steps, ask, together
from handhold.pipeline.config import Evidence
from handhold.pipeline.crops import Circle, Picture, View
from handhold.pipeline.detection import Sighting

RECROP = 0.13  # a crop this far from its result (`Circle.distance`) is taken again
# The chance that a trained object's name is wrong however sure it is. An added object's stage never saw the trained
# ones and takes some for its own, so it must be very sure to overrule them.
MISNAMED = 0.005
HOPELESS, SURE = 7.5, -0.5  # log odds: of "none", above which no further crop is taken; of a name, likewise
UNLIKELY = -1.0  # the locator's log odds of the name, below which turned crops could not save it
TURNED = np.array([[1.0, 1.0], [-1.0, 1.0]])  # the directions that point down in the turned crops
SAME_OBJECT = 0.35  # the overlap of the circles around two hands' results for one thing


@dataclass(frozen=True)
class RoughObject:
    view: View
    outputs: Arrays
    circle: Circle  # around the posed object
    number: int  # among all the bundle's objects
    added: int  # 0, or which added object it is
    confidence: float = 1.0  # in its name
    rival: "RoughObject | None" = None  # an added object that was overruled
    evidence: Evidence = field(default_factory=dict)  # that its name is right

    def repeats(self, other: "RoughObject | None") -> bool:
        return other is not None and self.number == other.number and self.circle.overlap(other.circle) > SAME_OBJECT


def _only(number: int, count: int) -> Floats:
    """The prior that makes the object's stage pose object `number`."""
    return np.asarray(1e4 * np.eye(count)[number])


def _log_odds(logits: Floats, number: int) -> float:
    chance = float(softmax(logits.astype(float))[number].clip(1e-4, 1 - 1e-4))
    return math.log(chance / (1 - chance))


def _evidence(look: RoughObject, number: int) -> dict[str, float]:
    """That it shows the object `number`. Only the object itself gives one clear rotation and clear surface patches."""
    names, mask, rotations = look.outputs["names"], softmax(look.outputs["mask"]), softmax(look.outputs["candidates"])
    shown = 1 - mask[-1]
    return {
        "object_stage": _log_odds(names, number),
        "lead_over_other_names": _log_odds(names[:-1], number) if len(names) > 2 else 0,
        "rotation_entropy": float(-rotations @ np.log(rotations + 1e-12)),
        "patch_certainty": float(mask[:-1].max(0).sum() / (shown.sum() + 1e-3)),
        "shown": float(shown.mean()),
        "depth_error": float(look.outputs["depth_error"]),
    }


class ObjectFinder:
    """The last `added` of `templates` have stages of their own, which pose them about their centres."""

    def __init__(self, templates: Sequence[Template], added: int) -> None:
        self._trained, self._added = len(templates) - added, added
        self.origins = [t.centre * (number >= self._trained) for number, t in enumerate(templates)]
        self._outlines = [t.vertices[::4] - origin for t, origin in zip(templates, self.origins, strict=True)]

    def _run(self, picture: Picture, view: View, prior: Floats, added: int) -> Steps[RoughObject]:
        inputs = {"image": picture.crop(view, OBJECT_SIZE), "tan": np.array(view.tan), "prior": prior}
        outputs = yield from ask(added_graph("object", added), inputs)
        number = self._trained + added - 1 if added else int(outputs["number"])
        points = self._outlines[number] @ outputs["rotation"].T + outputs["translation"]
        return RoughObject(view, outputs, Circle.around(picture.project(points @ view.rotation)), number, added)

    def _look(self, picture: Picture, circle: Circle, prior: Floats, added: int) -> Steps[RoughObject]:
        look = yield from self._run(picture, picture.view_of(circle, OBJECT_MARGIN), prior, added)
        if look.circle.distance(circle) < RECROP or _log_odds(look.outputs["names"], -1) > HOPELESS:
            return look
        return (yield from self._run(picture, picture.view_of(look.circle, OBJECT_MARGIN), prior, added))

    def _checked(self, picture: Picture, look: RoughObject, sighting: Sighting) -> Steps[RoughObject]:
        """With its evidence. A doubtful one is also seen in turned crops, where a chance likeness seldom holds."""
        seen = [_evidence(look, look.number)]
        located = _log_odds(sighting.names, look.number)
        if located > UNLIKELY and -HOPELESS < seen[0]["object_stage"] < SURE:
            views = [picture.view_of(look.circle, OBJECT_MARGIN, down) for down in TURNED]
            runs = (self._run(picture, view, _only(look.number, self._trained), 0) for view in views)
            seen += [_evidence(turned, look.number) for turned in (yield from together(*runs))]
        evidence = {name: float(np.mean([one[name] for one in seen])) for name in seen[0]}
        evidence["locator"] = located
        return replace(look, evidence=evidence)

    def __call__(self, picture: Picture, sighting: Sighting, told: int | None) -> Steps[RoughObject | None]:
        """`told` is the number of the object that the user names."""
        if told is not None and told >= self._trained:
            look = yield from self._look(picture, sighting.object, np.zeros(1), told - self._trained + 1)
            return replace(look, confidence=float(softmax(look.outputs["names"])[0]))
        looks, chances, unknown = [], [], 1.0
        if told is not None or sighting.names[-1] < np.log(0.95):
            prior = sighting.names[:-1] if told is None else _only(told, self._trained)
            look = yield from self._look(picture, sighting.object, prior, 0)
            look = yield from self._checked(picture, look, sighting)
            names = softmax(look.outputs["names"] + sighting.names)
            if told is not None:
                return look
            looks, chances, unknown = [look], [names[look.number]], names[-1]
        total = 1.0
        for added in range(1, self._added + 1):
            looks.append((yield from self._look(picture, sighting.object, np.zeros(1), added)))
            chances.append((unknown + MISNAMED) * np.exp(min(20, -np.diff(looks[-1].outputs["names"])[0])))
            total += chances[-1]
        if max(chances, default=0) < max(unknown, total / 3):
            return next((look for look in looks if not look.added), None)  # for its evidence to decide
        best, rival = looks[np.argmax(chances)], None
        for look in looks:
            if look.added and look is not best and (own := softmax(look.outputs["names"])[0]) > 0.5:
                rival = replace(look, confidence=float(own))
        return replace(best, confidence=float(max(chances) / total), rival=rival)
