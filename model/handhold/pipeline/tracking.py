"""Tracking's share of the pipeline: start from where hands and objects are expected, instead of detecting them.

Nothing here remembers a frame. `handhold.video.Tracker` does, and says what it expects in `Hints.expected`.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from handhold.arrays import Floats
from handhold.bundle.templates import Template
from handhold.pipeline.added import AddedFinder
from handhold.pipeline.association import Association, Associator
from handhold.pipeline.batching import Steps, together
from handhold.pipeline.config import DetectionConfig, PipelineConfig
from handhold.pipeline.crops import Circle, Picture, knuckle_direction
from handhold.pipeline.detection import Candidate, Detections, Detector, LocatedHand, LocatedObject, Locator, Verifier
from handhold.pipeline.estimates import ExpectedHand, Hints, Search
from handhold.pipeline.hand import HandFinder, RoughHand
from handhold.pipeline.object import ObjectFinder, RoughObject

Detect = Callable[[Picture, Hints], Steps[Detections]]


class _ChosenTilesDetector(Detector):
    """Searches the whole picture, and only the `chosen` of its tiles."""

    def __init__(self, config: DetectionConfig, chosen: Sequence[Circle]) -> None:
        super().__init__(config if chosen else replace(config, never_tiled_side=np.inf))
        self._chosen = list(chosen)

    def tiles(self, size: Floats) -> list[Circle]:
        return self._chosen


class Follower:
    """Finds expected hands and their objects again. The picture is searched only when asked, or when a hand is lost."""

    def __init__(
        self,
        detect: Detect,
        hands: HandFinder,
        objects: ObjectFinder,
        added: AddedFinder,
        associator: Associator,
        templates: Sequence[Template],
        config: PipelineConfig,
    ) -> None:
        self._detect, self._hands, self._objects, self._associator = detect, hands, objects, associator
        self._added, self._locator = added, Locator(config, has_added_objects=False)  # which matters only to zooming
        self._verifier, self._config, self._tracking = Verifier(config), config, config.tracking
        self._numbers = {template.name: number for number, template in enumerate(templates)}

    def __call__(self, picture: Picture, hints: Hints) -> Steps[list[Association]]:
        """The expected hands that are still there, in their order, and then any new ones. Empty if all are lost."""
        nothing_to_find = hints.no_object and len(hints.expected) >= hints.max_hands
        detections = None
        if hints.search and not nothing_to_find:
            search = self._quick_search if hints.search is Search.QUICK else self._detect
            detections = yield from search(picture, hints)
        expected = [one for one in hints.expected if self._in_view(picture, one)]
        hands, objects = yield from together(
            together(*(self._hand(picture, one, detections) for one in expected)),
            together(*(self._object(picture, one) for one in expected)),
        )
        followed = self._confirmed(hands, objects)
        if not followed:
            return []
        if detections is None and len(followed) < len(hints.expected):
            detections = yield from self._detect(picture, hints)
        if detections:
            followed = yield from self._with_newcomers(picture, detections, followed, hints)
        return self._associator.share_objects(followed)

    def _quick_search(self, picture: Picture, hints: Hints) -> Steps[Detections]:
        detector = _ChosenTilesDetector(self._config.detection, hints.tiles)
        whole, candidates = yield from together(
            self._locator(picture, picture.whole), detector(picture, hints.max_hands)
        )
        return Detections(candidates, self._locator.read_hand(whole), whole, whole)

    def _in_view(self, picture: Picture, expected: ExpectedHand) -> bool:
        places = picture.project(expected.joints)
        return bool(((places > 0) & (places < picture.size)).all(1).any())

    def _hand(self, picture: Picture, expected: ExpectedHand, detections: Detections | None) -> Steps[RoughHand]:
        """The detector's and the locator's word for it counts when they have run. Otherwise it is assumed."""
        places = picture.project(expected.joints)
        circle, direction = self._hands.circle_around(picture, expected.joints), knuckle_direction(places)
        candidate = Candidate(self._tracking.assumed_detector_logit, circle, direction)
        located = None
        if detections:
            voted = next((one for one in detections.candidates if self._same_place(one.circle, circle)), None)
            candidate = replace(candidate, score=voted.score) if voted else candidate
            if self._same_place(detections.located.circle, circle):
                located = replace(detections.located, candidate=candidate)
        elif expected.object_name:
            located = LocatedHand(self._config.locator.grasp_hand_logit, 0, True, candidate)
        if expected.side is None:
            verified = yield from self._verifier(picture, candidate, located)
            return (yield from self._hands.estimate(picture, verified))
        return (yield from self._hands.follow(picture, candidate, located, expected.side == "left"))

    def _object(self, picture: Picture, expected: ExpectedHand) -> Steps[RoughObject | None]:
        """A known object is posed under its old name. A thing without one is found later, from its hand."""
        if expected.object_name not in self._numbers or expected.object_points is None:
            return None
        number, chance = self._numbers[expected.object_name], self._tracking.assumed_name_chance
        if added := (yield from self._added.follow(picture, number, expected.object_points.mean(0))):
            return added
        names = np.full(len(self._numbers) + 1, (1 - chance) / len(self._numbers))
        names[number] = chance
        located = LocatedObject(np.log(names), Circle.around(picture.project(expected.object_points)))
        return (yield from self._objects(picture, located, number))

    def _confirmed(self, hands: list[RoughHand], objects: list[RoughObject | None]) -> list[Association]:
        """Staying takes less confidence than appearing, so that nothing flickers. Two crops may show one hand.

        An object stays however doubtful it is. The tracker stops expecting one that is doubtful for long.
        """
        kept: list[RoughHand] = []
        for hand in sorted(hands, key=lambda one: -one.confidence):
            is_double = any(self._hands.same_joints(hand, better) for better in kept)
            if hand.confidence >= self._tracking.min_hand_chance and not is_double:
                kept.append(hand)
        confirmed = []
        for hand, held in zip(hands, objects, strict=True):
            if any(hand is one for one in kept):
                held = held and self._associator.accepted(hand, held, Hints(object_number=held.number))
                confirmed.append(Association(hand, held))
        return confirmed

    def _with_newcomers(
        self, picture: Picture, detections: Detections, followed: list[Association], hints: Hints
    ) -> Steps[list[Association]]:
        """Add the hands that are not followed, and look for an object for each hand that is not sure of one."""
        hands = [one.hand for one in followed]
        if len(hands) < hints.max_hands:
            found = yield from self._hands(picture, self._beside(detections, hands), Hints(max_hands=hints.max_hands))
            hands += [new for new in found if not any(self._hands.same_hand(new, old) for old in hands)]
        associations = [*followed, *(Association(hand, None) for hand in hands[len(followed) : hints.max_hands])]
        if hints.no_object:
            return associations
        main_hints = replace(hints, main_hand=hands[0].circle)
        other_hints = replace(main_hints, object_number=None, wrist_depth=None)
        tasks = (
            self._reconsidered(picture, detections, one, other_hints if place else main_hints)
            for place, one in enumerate(associations)
        )
        return (yield from together(*tasks))

    def _reconsidered(
        self, picture: Picture, detections: Detections, old: Association, hints: Hints
    ) -> Steps[Association]:
        """The hand with the object that a search finds for it, unless the followed one is in it and is likelier."""
        held = old.held
        in_hand = held and held.circle.overlap(old.hand.circle) > 0 and hints.object_number in (None, held.number)
        if held and in_hand and held.confidence >= self._tracking.sure_name_chance:
            return old
        (new,) = yield from self._associator(picture, detections, [old.hand], hints)
        return old if held and in_hand and not (new.held and new.held.confidence > held.confidence) else new

    def _beside(self, detections: Detections, hands: list[RoughHand]) -> Detections:
        """The detections that are none of `hands`."""

        def is_new(circle: Circle) -> bool:
            return all(circle.nesting(hand.circle) < self._config.detection.part_nesting for hand in hands)

        located = detections.located
        if not is_new(located.circle) or any(self._same_place(located.circle, hand.circle) for hand in hands):
            located = replace(located, score=-np.inf, confident_grasp=False)
        return replace(detections, candidates=[c for c in detections.candidates if is_new(c.circle)], located=located)

    def _same_place(self, one: Circle, other: Circle) -> bool:
        return one.overlap(other) > self._config.detection.same_hand_overlap
