"""Fit a bundle's confidences and choose its thresholds, on photographs that nothing has learnt from.

The photographs show none of the known objects, and few hands that an object hides. New renders supply those.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from scipy.optimize import minimize
from scipy.special import expit
from tqdm import tqdm

from handhold.backends import open_backend
from handhold.bundle.manifest import CONFIG_FILE, Bundle
from handhold.cameras import assumed_intrinsics
from handhold.markdown import markdown
from handhold.options import MAX_HANDS_RANGE, Options
from handhold.pipeline.batching import run_together
from handhold.pipeline.compact import CompactEstimator, Finish
from handhold.pipeline.config import Calibration, DetectionConfig, Evidence, Logistic, load_config
from handhold.pipeline.crops import Circle, Picture
from handhold.pipeline.estimates import Estimate, Hints
from handhold.synthetic.scenes.layout import lay_out
from handhold.synthetic.scenes.library import Library
from handhold.synthetic.scenes.render import render
from handhold.training.everyday import names
from handhold.training.everyday.labels import RENDER_SIZE, LabelledPicture, labelled_scene, similarity

RIDGE = 2.0  # on the weights of standardised evidence
FALSE_HANDS, FALSE_NAMES = 0.03, 0.025  # the shares of photographs that the thresholds allow to have one
LEAST_THRESHOLD = 0.2  # a chance; few held-out photographs may hold too few mistakes to set a higher one
TILED_SIDE = 640  # pixels; a picture this long is searched in tiles
RENDER_CHUNK = 8  # scenes that are rendered at once
BINS = np.array([0, 0.2, 0.5, 0.8, 0.95, 1])  # of the reliability curves
# Keeps every result, and still tells which of two on one hand is the better.
_PERMISSIVE = Calibration(Logistic({"verifier": 0.5, "detector": 0.5, "large_head": 0.5}, 0, 0), Logistic({}, 0, 0))


@dataclass(frozen=True)
class Outcome:
    evidence: Evidence
    right: bool
    photograph: int | None  # its number; None for a render


@dataclass(frozen=True)
class Case:
    picture: LabelledPicture
    photograph: int | None  # its number; None for a render
    name: str | None  # of the known object that a render shows


def _views(path: Path) -> Iterator[LabelledPicture]:
    """The photograph, and its mirror image at a size that is searched in tiles."""
    picture = LabelledPicture.load(path)
    yield picture
    size = (picture.size * TILED_SIDE / picture.size.max()).astype(int)
    yield picture.warped(
        similarity((picture.size - 1) / 2, (size - 1) / 2, TILED_SIDE / float(picture.size.max()), 0, True), *size
    )


def _cases(photographs: Sequence[Path], library: Library) -> list[Case]:
    """The photographs' views, and then as many renders of known objects as there are photographs."""
    views = (view for path in photographs for view in _views(path))
    cases = [Case(view, number, None) for number, view in enumerate(views)]
    known = library.grasps[library.grasps.shape < len(library.names)]
    for _ in range(0, len(photographs), RENDER_CHUNK):
        layout = lay_out(library, RENDER_CHUNK, names.MIX, known[torch.randint(len(known), (RENDER_CHUNK,))])
        scenes = render(library, layout, RENDER_SIZE)
        cases += [Case(labelled_scene(scenes[n]), None, library.names[scenes.shape[n, 0]]) for n in range(RENDER_CHUNK)]
    return cases


def _run(
    bundle: Bundle, calibration: Calibration, cases: list[Case], hints: Hints
) -> Iterator[tuple[Case, Picture, list[Estimate]]]:
    backend, config = open_backend(bundle, "auto", "auto"), replace(load_config(bundle), calibration=calibration)
    estimator = CompactEstimator(bundle.hand, list(bundle.templates.values()), config, 0, Finish.ROUGH)
    for case in tqdm(cases, "calibration", mininterval=10):
        pixels = np.ascontiguousarray(case.picture.pixels)
        picture = Picture(pixels, assumed_intrinsics(pixels.shape[1], len(pixels)))
        yield case, picture, run_together(backend, [estimator.estimate(picture, hints)])[0]


def hand_outcomes(bundle: Bundle, cases: list[Case]) -> Iterator[Outcome]:
    """Of every hand that the bundle considers, unless the labels do not say whether it is one."""
    hints = Hints(no_object=True, max_hands=MAX_HANDS_RANGE[1])
    for case, picture, estimates in _run(bundle, _PERMISSIVE, cases, hints):
        for hand in [estimate.hand for estimate in estimates if estimate.hand]:
            circle = Circle.around(picture.project(hand.joints))
            right = any(
                circle.overlap(labelled.circle) > DetectionConfig.same_hand_overlap for labelled in case.picture.hands
            )
            if right or case.picture.is_free(circle):
                yield Outcome(hand.evidence, right, case.photograph)


def name_outcomes(bundle: Bundle, cases: list[Case], presence: Logistic) -> Iterator[Outcome]:
    """Of every name that it considers beside the hands that it keeps. In a render another name may be a prop's."""
    hints = Hints(max_hands=Options.max_hands, unnamed_objects=False)
    for case, _, estimates in _run(bundle, replace(_PERMISSIVE, hand=presence), cases, hints):
        for held in {estimate.object.id: estimate.object for estimate in estimates if estimate.object}.values():
            if case.name in (None, held.template.name):
                yield Outcome(held.evidence, case.name is not None, case.photograph)


def fit_logistic(outcomes: Sequence[Outcome], allowed: int) -> Logistic:
    """Its threshold is the lowest at which only `allowed` photographs keep a wrong result."""
    keys = sorted({key for outcome in outcomes for key in outcome.evidence})
    values = np.array([[outcome.evidence.get(key, 0) for key in keys] for outcome in outcomes]).reshape(
        len(outcomes), -1
    )
    right, mean, spread = np.array([outcome.right for outcome in outcomes]), values.mean(0), values.std(0) + 1e-6
    rows, ridge = np.c_[(values - mean) / spread, np.ones(len(values))], np.r_[np.full(len(keys), RIDGE), 1e-3]

    def cost(weights: np.typing.NDArray[np.float64]) -> tuple[float, np.typing.NDArray[np.float64]]:
        logits = rows @ weights
        entropy = np.logaddexp(0, logits).sum() - right @ logits
        return entropy + ridge @ weights**2, (expit(logits) - right) @ rows + 2 * ridge * weights

    *weights, bias = minimize(cost, np.zeros(len(ridge)), jac=True, method="L-BFGS-B").x
    plain = (weights / spread).round(4)
    model = Logistic(dict(zip(keys, plain.tolist(), strict=True)), round(float(bias - plain @ mean), 4), 0)
    wrong = sorted(
        (model.chance(o.evidence), o.photograph) for o in outcomes if not o.right and o.photograph is not None
    )
    worst = sorted({photograph: chance for chance, photograph in wrong}.values(), reverse=True)
    return replace(model, threshold=round(max([LEAST_THRESHOLD, *worst[allowed : allowed + 1]]) + 0.001, 3))


def _reliability(model: Logistic, outcomes: Sequence[Outcome]) -> list[tuple[int, float, float]]:
    """For each of `BINS` that has any: how many results, their mean confidence, and the share that is right."""
    chances, right = (
        np.array([(model.chance(outcome.evidence), outcome.right) for outcome in outcomes]).reshape(-1, 2).T
    )
    bins = np.digitize(chances, BINS[1:-1])
    return [(int((bins == n).sum()), chances[bins == n].mean(), right[bins == n].mean()) for n in np.unique(bins)]


def calibrate(bundle: Bundle, photographs: Sequence[Path], library: Library, curves: Path) -> str:
    """Replace the bundle's calibration, draw its reliability curves, and return them as a Markdown table."""
    cases = _cases(photographs, library)
    views = sum(case.photograph is not None for case in cases)
    hands = list(hand_outcomes(bundle, cases))
    presence = fit_logistic(hands, int(FALSE_HANDS * views))
    objects = list(name_outcomes(bundle, cases, presence))
    calibration = Calibration(presence, fit_logistic(objects, int(FALSE_NAMES * views)))
    replace(load_config(bundle), calibration=calibration).save(bundle.folder / CONFIG_FILE)
    Bundle.seal(bundle.folder, bundle.manifest.name, bundle.manifest.samples, list(bundle.manifest.files))
    figure, rows = Figure((8, 3.8), layout="constrained"), []
    panels = [
        ("hand.confidence, on photographs", calibration.hand, [o for o in hands if o.photograph is not None]),
        ("object.confidence, with renders", calibration.name, objects),
    ]
    for axes, (title, model, outcomes) in zip(figure.subplots(1, 2), panels, strict=True):
        bins = _reliability(model, outcomes)
        axes.plot([0, 1], [0, 1], ":", [row[1] for row in bins], [row[2] for row in bins], "o-")
        axes.axvline(model.threshold, color="grey", linewidth=0.8, label=f"threshold {model.threshold}")
        axes.set(title=title, xlabel="confidence", ylabel="share that is right")
        axes.legend()
        rows += [[title, str(size), f"{chance:.2f}", f"{right:.2f}"] for size, chance, right in bins]
    figure.savefig(curves)
    return markdown(["Field", "n", "Mean confidence", "Right"], rows)
