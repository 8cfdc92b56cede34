"""Objects that `add-object` has added: search tiles for them, fit a pose to the best proposals, and check the fit.

All of them share each run of the frozen encoder, and only a proposal costs more than a run of a small search head.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation
from scipy.special import logit

from handhold.arrays import Floats
from handhold.bundle.manifest import added_graph
from handhold.bundle.templates import Template
from handhold.bundle.views import Views
from handhold.geometry.vectors import lengths
from handhold.modeling.compact.added_config import CELL_STRIDE, CROP_MARGIN, TILE_SIZE
from handhold.modeling.compact.config import OBJECT_MARGIN, OBJECT_SIZE
from handhold.pipeline.batching import Steps, ask, together
from handhold.pipeline.config import DetectionConfig, Evidence, PipelineConfig
from handhold.pipeline.crops import Circle, Picture, View
from handhold.pipeline.detection import Detector, gather, read_votes
from handhold.pipeline.hand import RoughHand
from handhold.pipeline.object import RoughObject
from handhold.pipeline.pose_fit import Pose, PoseFit

_KEEP_NESTED = DetectionConfig(part_nesting=np.inf)  # unlike a hand, an object may lie within a better false proposal
_DIAGONAL = np.ones(2)  # a direction for a crop that is unlike any quarter turn of an upright one


class AddedObject(NamedTuple):
    number: int  # among all the bundle's objects
    added: int  # among the added ones, from 1
    template: Template
    views: Views


class Proposal(NamedTuple):
    thing: AddedObject
    score: float
    circle: Circle  # of the ball around it


class Fitted(NamedTuple):
    thing: AddedObject
    pose: Pose  # in the picture's camera
    evidence: Evidence
    chance: float  # that it is the object


def _turned(pose: Pose, rotation: Floats) -> Pose:
    return Pose(rotation @ pose.rotation, rotation @ pose.centre)


def _view_of(picture: Picture, centre: Floats, down: Floats | None = None) -> View:
    """The surface head's crop for an object whose `centre` (3,) is given in its radii."""
    view = picture.view_of(Circle(picture.project(centre), 1), CROP_MARGIN, down)
    return View(view.rotation, CROP_MARGIN / float(lengths(centre)))


class AddedFinder:
    """Runs the `encode`, `search` and `surface` graphs.

    The last `added` of `templates` were added to the bundle, and `views` belong to the last of those.
    """

    def __init__(
        self, templates: Sequence[Template], added: int, views: Sequence[Views], config: PipelineConfig
    ) -> None:
        self._trained, self._config, self._fit_config = len(templates) - added, config.added, config.pose_fit
        self._things = {
            number: AddedObject(number, number - self._trained + 1, templates[number], own)
            for number, own in enumerate(views, len(templates) - len(views))
        }

    def named(self, picture: Picture, number: int | None, hands: list[RoughHand]) -> Steps[RoughObject | None]:
        """The object that the user names: at one of `hands` if it is surely there, else wherever it fits best.

        None only if `number` is not one of these objects.
        """
        if number is None or number not in self._things:
            return None
        things, config = [self._things[number]], self._config
        rough = yield from self._likely_fit(picture, [self._reach(hand.circle) for hand in hands], things)
        if rough is None or rough.chance < config.min_fit_chance:
            found = yield from self._search(picture, self._pyramid(picture), things, config.min_named_chance)
            rough = yield from self._best_fit(picture, [*found, Proposal(things[0], 0, picture.whole)], -np.inf)
            assert rough is not None
        first = yield from self._polished(picture, rough, _DIAGONAL)
        best = yield from self._polished(picture, first)
        if hands and best.chance < config.min_polished_chance:  # nothing like it shows, so a hand hides it
            return (yield from self.follow(picture, number, hands[0].joints.mean(0)))
        if Rotation.from_matrix(first.pose.rotation @ best.pose.rotation.T).magnitude() < config.same_pose_turn:
            best = best._replace(pose=Pose(best.pose.rotation, (first.pose.centre + best.pose.centre) / 2))
        return (yield from self._rough_object(picture, best, bool(hands)))

    def likeliest(self, picture: Picture, hand: Circle | None, to_beat: float) -> Steps[RoughObject | None]:
        """Any of the objects, at `hand` or else filling much of the picture, if its chance is above `to_beat`."""
        if not self._things:
            return None
        config, window = self._config, self._reach(hand) if hand else picture.whole
        best = yield from self._likely_fit(picture, [window], list(self._things.values()))
        if best is None or best.chance < config.min_polished_chance:
            return None
        best = yield from self._polished(picture, best, turns=2)
        if best.chance < max(to_beat, config.min_fit_chance):
            return None
        return (yield from self._rough_object(picture, best, hand is not None))

    def follow(self, picture: Picture, number: int, centre: Floats) -> Steps[RoughObject | None]:
        """A held object that is expected near `centre` (3,), in metres. None only if it is not one of these."""
        if number not in self._things:
            return None
        thing = self._things[number]
        view = _view_of(picture, centre / thing.template.radius)
        first = self._fitted(thing, view, (yield from self._look(picture, thing, view)))
        return (yield from self._rough_object(picture, (yield from self._polished(picture, first, turns=2)), True))

    def _reach(self, hand: Circle) -> Circle:
        return Circle(hand.centre, self._config.hand_margin * hand.radius)

    def _pyramid(self, picture: Picture) -> list[Circle]:
        """Windows of several sizes, in one of which the object has a size that its search head knows."""
        config, whole = self._config, picture.whole
        windows = [whole, Circle(whole.centre, config.close_up_margin * whole.radius)]
        for side in (config.middle_tile_side, config.least_tile_side):
            if side * picture.size.max() > config.least_tile_pixels:
                windows += Detector(DetectionConfig(tile_side=side, tile_overlap=config.tile_overlap)).tiles(
                    picture.size
                )
        return windows

    def _search(
        self, picture: Picture, windows: list[Circle], things: list[AddedObject], least: float
    ) -> Steps[list[Proposal]]:
        """Where cells give one of `things` a chance above `least`. The best comes first."""
        tiles = yield from together(*(ask("encode", {"tile": picture.square(one, TILE_SIZE)}) for one in windows))
        runs = (ask(added_graph("search", thing.added), tile) for thing in things for tile in tiles)
        answers, proposals = iter((yield from together(*runs))), []
        for thing in things:
            votes: list[Floats] = [np.empty((0, 4))]
            for window in windows:
                corner, scale = window.centre - window.radius, 2 * window.radius / TILE_SIZE
                votes.append(read_votes(next(answers)["votes"], CELL_STRIDE, least, corner, scale))
            joined = np.vstack(votes)
            candidates = gather(
                joined[joined[:, 3] > self._config.min_radius], self._config.named_proposals, _KEEP_NESTED
            )
            proposals += [Proposal(thing, candidate.score, candidate.circle) for candidate in candidates]
        return sorted(proposals, key=lambda proposal: -proposal.score)

    def _look(self, picture: Picture, thing: AddedObject, view: View, turns: int = 1) -> Steps[PoseFit]:
        """The surface head errs differently in a turned crop, so it may see 2 or 4 `turns`, whose maps are averaged."""
        # A `box` says where to search. An outline that touches it can be measured only with what lies outside.
        image, quarters = (picture.uncropped or picture).crop(view, TILE_SIZE), range(0, 4, 4 // turns)
        crops = yield from together(*(ask("encode", {"tile": np.rot90(image, k).copy()}) for k in quarters))
        answers = yield from together(*(ask(added_graph("surface", thing.added), crop) for crop in crops))
        maps = answers[0] | {"present": np.mean([answer["present"] for answer in answers])}
        for name in ("masks", "patches"):
            maps[name] = np.mean([np.rot90(a[name], -k, (1, 2)) for a, k in zip(answers, quarters, strict=True)], 0)
        return PoseFit(thing.views, image, maps, view.tan, self._fit_config)

    def _likely_fit(self, picture: Picture, windows: list[Circle], things: list[AddedObject]) -> Steps[Fitted | None]:
        """A quick search. Most pictures give no proposal that is worth a run of the surface head."""
        config = self._config
        found = yield from self._search(picture, windows, things, config.min_chance)
        sure = [proposal for proposal in found[: config.proposals] if proposal.score > config.min_search_logit]
        return (yield from self._best_fit(picture, sure, config.min_promise))

    def _best_fit(self, picture: Picture, proposals: list[Proposal], least_promise: float) -> Steps[Fitted | None]:
        """The search head's word counts too, as it has seen the surroundings and a first fit is rough."""
        views = [picture.view_of(proposal.circle, CROP_MARGIN) for proposal in proposals]
        crops = yield from together(*(self._look(picture, p.thing, v) for p, v in zip(proposals, views, strict=True)))
        best, best_score = None, -np.inf
        for proposal, view, crop in zip(proposals, views, crops, strict=True):
            if crop.promise > least_promise:
                fit = self._fitted(proposal.thing, view, crop)
                if (score := proposal.score + self._config.fit_weight * logit(fit.chance)) > best_score:
                    best, best_score = fit, score
        return best

    def _fitted(self, thing: AddedObject, view: View, crop: PoseFit, *earlier: Fitted) -> Fitted:
        pose = crop.best_pose(*(_turned(fit.pose, view.rotation) for fit in earlier))
        evidence = crop.evidence(pose)
        return Fitted(thing, _turned(pose, view.rotation.T), evidence, self._config.fit_check.chance(evidence))

    def _polished(self, picture: Picture, fit: Fitted, down: Floats | None = None, turns: int = 4) -> Steps[Fitted]:
        """Fit again in a well-centred crop, in which the direction `down` points down."""
        view = _view_of(picture, fit.pose.centre, down)
        return self._fitted(fit.thing, view, (yield from self._look(picture, fit.thing, view, turns)), fit)

    def _rough_object(self, picture: Picture, fit: Fitted, for_grasp: bool) -> Steps[RoughObject]:
        """The grasp stage also reads the object stage's features, which describe any object well enough."""
        template, pose = fit.thing.template, fit.pose
        centre = template.radius * pose.centre
        circle = Circle.around(picture.project((template.vertices - template.centre) @ pose.rotation.T + centre))
        view, outputs = picture.view_of(circle, OBJECT_MARGIN), {}
        if for_grasp:
            inputs = {"image": picture.crop(view, OBJECT_SIZE), "tan": np.array(view.tan)}
            outputs = yield from ask("object", inputs | {"prior": np.zeros(self._trained)})
        outputs |= {
            "number": np.array(0),
            "rotation": view.rotation @ pose.rotation,
            "translation": view.rotation @ centre,
            "depth_error": np.array(np.log(self._config.depth_error)),
        }
        numbers, final = (fit.thing.number, fit.thing.added), fit.chance > self._config.final_chance
        return RoughObject(view, outputs, circle, *numbers, fit.chance, evidence=fit.evidence, final=final)
