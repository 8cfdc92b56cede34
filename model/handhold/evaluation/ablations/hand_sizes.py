"""Whether a hand and its object agree in depth when the hand is small, which a picture takes for far away."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from handhold.bundle.templates import Template
from handhold.datasets.frames import Frame
from handhold.evaluation.ablations.renders import render_frames
from handhold.evaluation.framings import GOOD, framings
from handhold.evaluation.protocol import predict_frames
from handhold.evaluation.scoring import Scorer, Scores, column
from handhold.markdown import markdown
from handhold.predictor import Predictor
from handhold.results import Prediction
from handhold.synthetic.assets.material import generate_grasps
from handhold.synthetic.scenes.grasps import Grasper, Grasps
from handhold.synthetic.scenes.layout import GRASP
from handhold.synthetic.scenes.library import Library

SMALL_HAND = 0.8  # of the usual size: that of a child of ten
OBJECT_STEP = 5  # one known object in this many is grasped, as making the grasps takes seconds for each


def scaled_grasps(grasper: Grasper, shape: int, template: Template, scale: float, count: int) -> Grasps:
    """Up to `count` grasps by hands of `scale` times the usual size: usual ones of a resized object, scaled with it."""
    grasps = generate_grasps(grasper, shape, Template("", template.vertices / scale, template.faces), count)
    return replace(grasps, stretch=scale * grasps.stretch, translation=scale * grasps.translation)


def depth_gap(frame: Frame, prediction: Prediction, templates: Mapping[str, Template]) -> Scores:
    """The millimetres by which the hand lies too far behind its object, centre to centre. It needs the right name."""
    hand, held = prediction.hand, prediction.object
    if not (hand and held and held.name and held.name == frame.object):
        return {}
    assert frame.joints is not None and frame.rotation is not None and frame.translation is not None
    true_centre = frame.rotation @ templates[held.name].vertices.mean(0) + frame.translation
    gap = (hand.joints.mean(0) - held.vertices.mean(0)) - (frame.joints.mean(0) - true_centre)
    return {"depth_gap": 1000 * float(gap[2])}


def hand_size_table(predictor: Predictor, library: Library, each: int) -> str:
    """Up to `each` generated grasps of a few objects, by usual hands and by small ones."""
    templates, grasper = predictor.objects, Grasper(library.rig)
    scorer, crop = Scorer(templates), framings(templates)[GOOD]
    shapes = [shape for shape in range(len(library.names)) if shape in library.grasps.shape][::OBJECT_STEP]
    sizes = {
        "usual": [library.grasps[library.grasps.shape == shape][:each] for shape in shapes],
        f"{SMALL_HAND} of that": [
            scaled_grasps(grasper, shape, templates[library.names[shape]], SMALL_HAND, each) for shape in shapes
        ],
    }
    rows = []
    for name, grasps in sizes.items():
        frames = [crop(frame) for frame in render_frames(library, Grasps.join(grasps), GRASP)]
        answers = zip(frames, predict_frames(predictor, frames, "nothing"), strict=True)
        rows.append([name, *_cells([scorer.headline(*pair) | depth_gap(*pair, templates) for pair in answers])])
    header = ["Hands", "n", "Named", "Gap in depth, mm", "Its median", "Hand too far by", "`contact_found`", "`wrist`"]
    return markdown(header, rows)


def _cells(scores: Sequence[Scores]) -> list[object]:
    gaps = column(scores, "depth_gap")
    sizes = [f"{value:.1f}" for value in (abs(gaps).mean(), np.median(abs(gaps)), gaps.mean())] if len(gaps) else "–––"
    found, wrist = (column(scores, name).mean() for name in ("contact_found", "wrist"))
    return [len(scores), len(gaps), *sizes, f"{found:.2f}", f"{wrist:.1f}"]
