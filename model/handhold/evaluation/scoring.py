"""Every metric that a frame's labels allow. Lengths are in millimetres, and the rest are shares."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import trimesh
from scipy.spatial.distance import pdist

from handhold.arrays import Floats
from handhold.bundle.templates import Template, box_corners
from handhold.datasets.frames import Frame
from handhold.errors import DataError
from handhold.evaluation import metrics
from handhold.geometry.contact import surface_of
from handhold.geometry.transforms import procrustes
from handhold.published_symmetries import published_turns
from handhold.results import Hand, Prediction

Scores = dict[str, float]

# A missing or far-off answer counts as the cap, so that declining to answer never helps.
CAPS = {"joints_aligned": 30, "joints_from_wrist": 80, "wrist": 200, "add_s": 100, "add_s_from_wrist": 100}


def scan_points(folder: Path) -> dict[str, Floats]:
    """Every fourth vertex of each NAME.glb, which must be in the object's model frame."""
    if not (paths := list(folder.glob("*.glb"))):
        raise DataError(f"{folder} holds no NAME.glb.")
    return {path.stem: np.asarray(trimesh.load_mesh(path).vertices)[::4] for path in paths}


def _hand_scores(frame: Frame, hand: Hand) -> Scores:
    scores: Scores = {}
    if frame.joints is None:
        return scores
    joints = frame.joints_as_labelled(hand.joints, hand.vertices)
    for name, points, truth in [("joint", joints, frame.joints), ("mesh", hand.vertices, frame.vertices)]:
        if truth is None:
            continue
        versions = {"_wrist": points - hand.joints[0] + frame.joints[0], "_pa": procrustes(points, truth)}
        for suffix, moved in (({} if frame.wrist is None else {"": points}) | versions).items():
            scores[f"{name}_error{suffix}"] = 1000 * metrics.mean_error(moved, truth)
            scores[f"{name}_auc{suffix}"] = metrics.auc(moved, truth)
            if name == "mesh":
                scores[f"f5{suffix}"], scores[f"f15{suffix}"] = metrics.f_scores(moved, truth, (0.005, 0.015))
    return scores


class Scorer:
    """An object's errors are over its `points` (N, 3) in the model frame if given, and else its template's vertices."""

    def __init__(self, templates: Mapping[str, Template], points: Mapping[str, Floats] | None = None) -> None:
        self._templates = templates
        self._points = {name: template.vertices for name, template in templates.items()} | dict(points or {})
        self._diameters = {name: pdist(template.vertices).max() for name, template in templates.items()}

    def __call__(self, frame: Frame, prediction: Prediction) -> Scores:
        hand, held = prediction.hand, prediction.object
        scores = {
            "hand_found" if frame.side else "false_hand": float(hand is not None),
            "object_named": float((held.name if held else None) == frame.object),
        }
        scores |= (_hand_scores(frame, hand) if hand else {}) | self._object_scores(frame, prediction)
        if hand and held and prediction.contact:
            solid = (held.vertices, surface_of(self._templates[held.name]), held.rotation, held.translation)
            depth = metrics.grid_penetration(hand.vertices, *solid)
            scores |= {
                "pd": 1000 * depth,
                "cp": float(depth > 0),
                "pd_exact": 1000 * prediction.contact.mean_penetration,
            }
        uncapped = {}
        if frame.joints is not None:
            uncapped = {"joints_aligned": "joint_error_pa", "joints_from_wrist": "joint_error_wrist"}
        if frame.wrist is not None:
            uncapped["wrist"] = "wrist_error"
            scores |= {"wrist_error": 1000 * metrics.mean_error(hand.joints[0], frame.wrist)} if hand else {}
        if frame.rotation is not None:
            uncapped["add_s"] = "object_add_s"
            uncapped |= {} if frame.joints is None else {"add_s_from_wrist": "object_add_s_wrist"}
        return scores | {name: min(CAPS[name], scores.get(source, np.inf)) for name, source in uncapped.items()}

    def _object_scores(self, frame: Frame, prediction: Prediction) -> Scores:
        held, rotation, translation = prediction.object, frame.rotation, frame.translation
        if held is None or held.name != frame.object or rotation is None or translation is None:
            return {}
        template, model = self._templates[held.name], self._points[held.name]
        points, truth = model @ held.rotation.T + held.translation, model @ rotation.T + translation
        corners, turns = box_corners(model), template.symmetry_transforms()[:, :3]
        versions = {
            "mssd": model @ turns[..., :3].mT + turns[:, None, :, 3],
            "mssd_published": model @ published_turns(held.name).mT,
        }
        errors = {
            "add": metrics.mean_error(points, truth),
            "add_s": metrics.add_s(points, truth),
            "corners": metrics.mean_error(
                corners @ held.rotation.T + held.translation, corners @ rotation.T + translation
            ),
            "camera_corners": metrics.mean_error(box_corners(points), box_corners(truth)),
        } | {name: metrics.mssd(points, turned @ rotation.T + translation) for name, turned in versions.items()}
        if prediction.hand and frame.joints is not None:
            errors["add_s_wrist"] = metrics.add_s(points - prediction.hand.joints[0] + frame.joints[0], truth)
        scores = {f"object_{name}": 1000 * error for name, error in errors.items()}
        return scores | {"object_add_10": float(errors["add"] < 0.1 * self._diameters[held.name])}
