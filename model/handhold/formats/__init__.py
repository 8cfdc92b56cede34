"""Predictions as JSON, GLB, NPZ and pictures."""

from handhold.formats.animation import to_animated_glb
from handhold.formats.document import from_dict, to_dict, to_json
from handhold.formats.glb import rig_glb, template_glb, to_glb
from handhold.formats.npz import to_npz
from handhold.formats.overlay import draw_overlay, to_png

__all__ = [
    "draw_overlay",
    "from_dict",
    "rig_glb",
    "template_glb",
    "to_animated_glb",
    "to_dict",
    "to_glb",
    "to_json",
    "to_npz",
    "to_png",
]
