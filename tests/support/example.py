"""The example picture, a render, and its truth."""

import json

import numpy as np

from handhold.images import load_image
from support import ROOT

EXAMPLE = ROOT / "app/handhold_app/web/example.jpg"
IMAGE, TRUTH = load_image(EXAMPLE), json.loads((ROOT / "tests/support/example_truth.json").read_text())
SIDE, (FOCAL, _, MIDDLE, _) = len(IMAGE), TRUTH["intrinsics"]
PLACES = np.array(TRUTH["joints"])[:, :2] / np.array(TRUTH["joints"])[:, 2:] * FOCAL + MIDDLE
