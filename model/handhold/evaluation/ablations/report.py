"""The ablations' tables, as Markdown, and the confidence curves."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure

from handhold.bundle.manifest import Bundle
from handhold.datasets.frames import Frame
from handhold.datasets.photos import LABELS_FILE, open_photos
from handhold.evaluation.ablations.cameras import depth_table, lens_table
from handhold.evaluation.ablations.hand_sizes import hand_size_table
from handhold.evaluation.ablations.renders import SEED, fit_grasps, render_frames
from handhold.evaluation.ablations.shapes import unnamed_surfaces
from handhold.evaluation.ablations.trial import Trial, table
from handhold.evaluation.framings import GOOD, framings
from handhold.evaluation.robustness import robustness_report
from handhold.evaluation.scoring import Scorer, Scores, column
from handhold.pipeline.compact import Finish
from handhold.predictor import Predictor
from handhold.synthetic.scenes.grasps import Grasps
from handhold.synthetic.scenes.layout import GRASP, REACH
from handhold.synthetic.scenes.library import Library

FEWEST_POINTS = 20  # for a curve; fewer show only noise


def _draw_curves(results: Mapping[str, list[Scores]], path: Path) -> None:
    panels = {
        "joint_confidence": ("joint_confidence", "joint_errors"),
        "hand.confidence": ("hand_confidence", "joints_from_wrist"),
        "object.confidence": ("object_confidence", "add_s"),
    }
    figure = Figure(figsize=(11, 3.2), layout="constrained")
    for axes, (title, (confidence, error)) in zip(figure.subplots(1, 3), panels.items(), strict=True):
        for name, scores in results.items():
            both = [score for score in scores if confidence in score and error in score]
            errors = column(both, error)[np.argsort(-column(both, confidence))]
            if len(errors) >= FEWEST_POINTS:
                kept = np.arange(1, len(errors) + 1)
                start = len(errors) // 10  # the mean of the first few is noise
                axes.plot(kept[start:] / len(errors), (np.cumsum(errors) / kept)[start:], label=name)
        axes.set(title=title, xlabel="share kept, most confident first", ylabel="mean error, mm", ylim=(0, None))
        axes.legend()
    figure.savefig(path, dpi=90)


def _bone_change(whole: Sequence[Scores], cut: Sequence[Scores]) -> str:
    pairs = [(a["bones"], b["bones"]) for a, b in zip(whole, cut, strict=True) if "bones" in a and "bones" in b]
    change = np.abs([np.divide(after, before) - 1 for before, after in pairs])
    return (
        f"With a third of the hand outside, bone lengths change by {change.mean():.1%} on average, "
        f"and {(change < 0.1).mean():.0%} of bones stay within 10%."
    )


def _test_grasps(material: Path, recorded: Path, each: int, variety: int = 256) -> tuple[Library, Grasps, Grasps]:
    """The material, its generated grasps, and `each` grasps of every object: recorded ones, where there are any."""
    torch.manual_seed(SEED)
    library = Library(material, torch.device("cpu"), variety, SEED)
    generated, known = library.grasps[torch.randperm(len(library.grasps))], len(library.names)
    grasps = fit_grasps(library.rig, recorded, library.names, each)
    unrecorded = [generated[generated.shape == shape][:each] for shape in range(known) if shape not in grasps.shape]
    return library, generated, Grasps.join([grasps, *unrecorded])


def _photographed_grasps(photos: Path | None) -> dict[str, list[Frame]]:
    """By subfolder, the frames that have both joints and an object."""
    sets = {}
    for labels in sorted(photos.glob(f"*/{LABELS_FILE}") if photos else []):
        frames = [read() for read in open_photos(labels.parent, "test").readers]
        if frames := [frame for frame in frames if frame.object and frame.joints is not None]:
            sets[labels.parent.name] = frames
    return sets


def run_camera_study(bundle: Bundle, material: Path, recorded: Path, photos: Path | None, each: int) -> Iterator[str]:
    """Yield a table for the wide lens on each set of photographs, and one for the depth sensor on renders."""
    served = Trial(bundle)
    for name, frames in _photographed_grasps(photos).items():
        yield lens_table(served, name, frames)
    library, _, grasps = _test_grasps(material, recorded, each)
    yield depth_table(served, render_frames(library, grasps, GRASP, with_depth=True))


def run_robustness_study(bundle: Bundle, material: Path, recorded: Path, each: int) -> Iterator[str]:
    """Yield `robustness_report` for renders, and a table of small hands against usual ones."""
    predictor = Predictor(bundle.folder)
    library, _, grasps = _test_grasps(material, recorded, each, variety=64)  # painting more would take most of the time
    frames = map(framings(predictor.objects)[GOOD], render_frames(library, grasps, GRASP))
    yield robustness_report(predictor, Scorer(predictor.objects), frames)
    yield hand_size_table(predictor, library, 3 * each)


def run_ablations(
    bundle: Bundle, material: Path, recorded: Path, photos: Path | None, each: int, curves: Path
) -> Iterator[str]:
    """Yield the report piece by piece. Renders show `each` recorded grasps of every object."""
    library, generated, grasps = _test_grasps(material, recorded, each)
    known = len(library.names)
    wide = render_frames(library, grasps[torch.randperm(len(grasps))], GRASP)
    served = Trial(bundle)
    framers = framings(served.objects)
    sets = {"renders": [framers[GOOD](frame) for frame in wide]} | _photographed_grasps(photos)

    results = {name: served(frames) for name, frames in sets.items()}
    versions = {
        "rough": Trial(bundle, Finish.ROUGH),
        "refined without attention": Trial(bundle, Finish.REFINED, attention=False),
        "refined": Trial(bundle, Finish.REFINED),
    }
    for name, frames in sets.items():
        yield table(
            name,
            {version: trial(frames) for version, trial in versions.items()}
            | {"collision-free, as served": results[name]},
        )
    _draw_curves(results, curves)

    good = results["renders"]
    framed = {name: served(map(framer, wide)) for name, framer in framers.items()}
    sides = {
        f"{side} hands": [s for s, f in zip(good, wide, strict=True) if f.side == side] for side in ("right", "left")
    }
    yield table("Framing", framed | sides)
    yield _bone_change(good, framed["a third of the hand outside"])
    others = {
        "reaching": render_frames(library, grasps[torch.randperm(len(grasps))[: 5 * each]], REACH),
        "unknown things": render_frames(library, generated[generated.shape >= known][: 5 * each], GRASP),
    }
    yield table("Other renders", {name: served(map(framers[GOOD], frames)) for name, frames in others.items()})
    yield unnamed_surfaces(served, library, 20 * each)
    yield table(
        "Object", {name: [s for s, f in zip(good, wide, strict=True) if f.object == name] for name in library.names}
    )
