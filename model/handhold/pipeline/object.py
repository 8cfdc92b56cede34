"""Name and pose the object on its own crop, again where the first crop was a poor one."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from handhold.arrays import Floats
from handhold.backends.protocol import Arrays
from handhold.bundle.manifest import added_graph
from handhold.bundle.templates import Template
from handhold.geometry.vectors import softmax
from handhold.modeling.compact.config import OBJECT_MARGIN, OBJECT_SIZE
from handhold.pipeline.batching import Steps, ask
from handhold.pipeline.crops import Circle, Picture, View
from handhold.pipeline.detection import Sighting
from handhold.pipeline.estimates import Hints

RECROP = 0.13  # a crop this far from its result (`Circle.distance`) is taken again
# The chance that a trained object's name is wrong however sure it is. An added object's stage never saw the trained
# ones and takes some for its own, so it must be very sure to overrule them.
MISNAMED = 0.005


@dataclass(frozen=True)
class ObjectLook:
    view: View
    outputs: Arrays
    circle: Circle  # around the posed object
    number: int  # among all the bundle's objects
    added: int  # 0, or which added object it is
    confidence: float = 1.0  # in its name
    rival: "ObjectLook | None" = None  # an added object that was overruled


class ObjectLooker:
    """The last `added` of `templates` have stages of their own, which pose them about their centres."""

    def __init__(self, templates: Sequence[Template], added: int) -> None:
        self._trained, self._added = len(templates) - added, added
        self.origins = [t.centre * (number >= self._trained) for number, t in enumerate(templates)]
        self._outlines = [t.vertices[::4] - origin for t, origin in zip(templates, self.origins, strict=True)]

    def _look(self, picture: Picture, circle: Circle, prior: Floats, added: int) -> Steps[ObjectLook]:
        for _ in range(2):
            view = picture.look_at(circle, OBJECT_MARGIN)
            inputs = {"image": picture.crop(view, OBJECT_SIZE), "tan": np.array(view.tan), "prior": prior}
            outputs = yield from ask(added_graph("object", added), inputs)
            number = self._trained + added - 1 if added else int(outputs["number"])
            points = self._outlines[number] @ outputs["rotation"].T + outputs["translation"]
            circle, cropped = Circle.around(picture.project(points @ view.rotation)), circle
            if circle.distance(cropped) < RECROP or outputs["names"][-1] > outputs["names"][:-1].max() + 4:
                break
        return ObjectLook(view, outputs, circle, number, added)

    def __call__(self, picture: Picture, sighting: Sighting, hints: Hints) -> Steps[ObjectLook | None]:
        told = hints.object_number
        if hints.no_object:
            return None
        if told is not None and told >= self._trained:
            look = yield from self._look(picture, sighting.object, np.zeros(1), told - self._trained + 1)
            return replace(look, confidence=float(softmax(look.outputs["names"])[0]))
        looks, chances, unknown = [], [], 1.0
        if told is not None or sighting.names[-1] < np.log(0.95):
            prior = sighting.names[:-1] if told is None else 1e4 * np.eye(self._trained)[told]
            look = yield from self._look(picture, sighting.object, prior, 0)
            names = softmax(look.outputs["names"] + sighting.names)
            if told is not None:
                return replace(look, confidence=float(names[told]))
            looks, chances, unknown = [look], [names[look.number]], names[-1]
        total = 1.0
        for added in range(1, self._added + 1):
            looks.append((yield from self._look(picture, sighting.object, np.zeros(1), added)))
            chances.append((unknown + MISNAMED) * np.exp(min(20, -np.diff(looks[-1].outputs["names"])[0])))
            total += chances[-1]
        if max(chances, default=0) < max(unknown, total / 3):
            return None
        best, rival = looks[np.argmax(chances)], None
        for look in looks:
            if look.added and look is not best and (own := softmax(look.outputs["names"])[0]) > 0.5:
                rival = replace(look, confidence=float(own))
        return replace(best, confidence=float(max(chances) / total), rival=rival)
