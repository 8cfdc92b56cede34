"""How well a bundle knows its new object, on renders that training never saw."""

from dataclasses import replace
from pathlib import Path

import torch

from handhold.bundle.manifest import Bundle
from handhold.bundle.templates import Template
from handhold.datasets.frames import Frame
from handhold.evaluation.ablations.renders import SEED, render_frames
from handhold.evaluation.ablations.trial import Trial, table
from handhold.evaluation.framings import GOOD, framings
from handhold.synthetic.scenes.layout import GRASP
from handhold.synthetic.scenes.library import Library

_KEY = """Joints and Object (ADD-S) are mean errors from the wrist in mm, and Pose is ADD-S in the camera's frame.
A missed object counts as 100.
Named is the share named rightly. Penetration is the median deepest point in mm, and Contact the share in contact.
The renders show whole grasps, which training never saw. Photographs are harder."""


def _uncentred(frame: Frame, template: Template) -> Frame:
    assert frame.rotation is not None and frame.translation is not None
    return replace(frame, translation=frame.translation - frame.rotation @ template.centre)


def report(bundle: Bundle, template: Template, material: Path, grasps: int) -> str:
    """Markdown. `template` is the object as the bundle holds it, and `material` holds its `grasps`."""
    torch.manual_seed(SEED)
    trial, library = Trial(bundle), Library(material, torch.device("cpu"), 8 + grasps // 2, SEED)
    crop = framings({template.name: template.centred()})[GOOD]
    frames = [_uncentred(crop(frame), template) for frame in render_frames(library, library.grasps, GRASP)]
    rows = {"told nothing": trial(frames), "told the object": trial(frames, object=template.name)}
    size = " × ".join(f"{1000 * side:.0f}" for side in template.size)
    orders = ", ".join(str(symmetry["order"] or "round") for symmetry in template.symmetries) or "none"
    return f"# {template.name}\n\n{size} mm. Symmetries: {orders}.\n\n{table('Held-out renders', rows)}\n\n{_KEY}\n"
