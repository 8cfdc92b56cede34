"""The one scorer: every metric that a frame's labels allow. Lengths are in millimetres, and the rest are shares."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np
import trimesh
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import pdist

from handhold.arrays import Floats
from handhold.bundle.templates import Template, box_corners
from handhold.datasets.frames import BoxedHand, BoxLabels, Frame
from handhold.datasets.symmetries import published_turns, round_turns
from handhold.errors import DataError
from handhold.evaluation import metrics
from handhold.geometry.contact import surface_of, template_of
from handhold.geometry.skeleton import PARENTS
from handhold.geometry.transforms import procrustes
from handhold.results import Camera, Hand, Interaction, Prediction

Scores = dict[str, float | list[float]]  # a list where a frame has several outcomes, such as one for each hand

# In mm. A missing or far-off answer counts as the cap, so that declining to answer never helps.
CAPS = {
    "joints_aligned": 30,
    "joints_from_wrist": 80,
    "wrist": 200,
    "add_s": 100,
    "add_s_from_wrist": 100,
    "mssd_from_wrist": 150,
    "surface_from_wrist": 60,
}
DEEPEST_CONTACT = 0.01  # metres; a hand that is deeper in its object passes through it, and does not hold it
RIGHT_POSE = 0.015  # metres of ADD-S; about a finger's width
MATCHING_IOU = 0.3  # low, because a labelled box goes around the skin and a reported one around the joints
NEAR_JOINT = 0.1  # of the longer side of the hand's box: about a finger's width
SURFACE_SAMPLES = 3000  # which lie about 3 mm apart on a bottle
SCAN_STRIDE = 4  # a scan is measured at one vertex in this many


def column(scores: Iterable[Scores], name: str) -> Floats:
    """Every outcome (N,) of one metric."""
    return np.array([value for score in scores for value in np.ravel(score.get(name, []))], float)


def load_scans(folder: Path) -> dict[str, trimesh.Trimesh]:
    """Each NAME.glb, which must be in the object's model frame."""
    if not (paths := list(folder.glob("*.glb"))):
        raise DataError(f"{folder} holds no NAME.glb.")
    return {path.stem: trimesh.load_mesh(path) for path in paths}


def side_right(frame: Frame, prediction: Prediction) -> float:
    return float(prediction.hand is not None and prediction.hand.side == frame.side)


def details(frame: Frame, prediction: Prediction) -> Scores:
    """What the confidence curves and the check of bone lengths need. The lists leave out the wrist."""
    scores: Scores = {"object_confidence": prediction.object.confidence} if prediction.object else {}
    if (hand := prediction.hand) and frame.joints is not None:
        errors = 1000 * metrics.distances(hand.joints - hand.joints[0], frame.joints - frame.joints[0])
        scores |= {
            "hand_confidence": hand.confidence,
            "joint_confidence": hand.joint_confidence[1:].tolist(),
            "joint_errors": errors[1:].tolist(),
            "bones": metrics.distances(hand.joints, hand.joints[list(PARENTS)])[1:].tolist(),
        }
    return scores


class Scorer:
    """An object's errors are measured on its scan if it is among `scans`, and else on its template."""

    def __init__(self, templates: Mapping[str, Template], scans: Mapping[str, trimesh.Trimesh] | None = None) -> None:
        self._templates = templates
        self._meshes = {name: trimesh.Trimesh(t.vertices, t.faces, process=False) for name, t in templates.items()}
        self._points = {name: template.vertices for name, template in templates.items()}
        for name, scan in (scans or {}).items():
            self._meshes[name], self._points[name] = scan, np.asarray(scan.vertices)[::SCAN_STRIDE]
        self._diameters = {name: pdist(template.vertices).max() for name, template in templates.items()}

    def __call__(self, frame: Frame, prediction: Prediction) -> Scores:
        """`headline`, and the benchmarks' metrics, which only an answer has."""
        scores = self.headline(frame, prediction)
        if frame.boxes:
            return scores
        hand = _hand_scores(frame, prediction.hand) if prediction.hand else {}
        return {**scores, **hand, **self._object_scores(frame, prediction), **self._penetration(prediction)}

    def headline(self, frame: Frame, prediction: Prediction) -> Scores:
        """What was found, and the errors in `CAPS`. These count a miss, so they compare models fairly."""
        if frame.boxes:
            return _everyday_scores(frame.boxes, prediction)
        hand, held, contact = prediction.hand, prediction.object, prediction.contact
        scores: Scores = {
            "hand_found" if frame.side else "false_hand": float(hand is not None),
            "object_named": float((held.name if held else None) == frame.object),
        }
        if frame.side:
            scores["side_right"] = side_right(frame, prediction)
        if frame.touching:
            holds = contact and contact.in_contact and contact.max_penetration < DEEPEST_CONTACT
            scores["contact_found"] = float(bool(holds))
        elif frame.touching is not None:
            scores["false_contact"] = float(bool(contact and contact.in_contact))
        if contact:
            scores |= {"in_contact": float(contact.in_contact), "max_penetration": 1000 * contact.max_penetration}
        errors = _joint_errors(frame, hand) | self._pose_errors(frame, prediction)
        if "add_s" in errors:
            scores["pose_right"] = float(errors["add_s"] < RIGHT_POSE)
        return scores | {name: min(CAPS[name], 1000 * error) for name, error in errors.items()}

    def _pose_errors(self, frame: Frame, prediction: Prediction) -> dict[str, float]:
        """In metres, and infinite for a miss. Only `surface_from_wrist` does not need the right name."""
        hand, held, rotation, translation = prediction.hand, prediction.object, frame.rotation, frame.translation
        if frame.object is None or rotation is None or translation is None:
            return {}
        errors = {"add_s": np.inf}
        if frame.joints is not None:
            errors |= dict.fromkeys(("add_s_from_wrist", "mssd_from_wrist", "surface_from_wrist"), np.inf)
        if held is None or frame.object not in self._meshes:
            return errors
        shift = frame.joints[0] - hand.joints[0] if hand and frame.joints is not None else None
        if shift is not None:
            true_surface = sample_surface(self._meshes[frame.object]) @ rotation.T + translation
            errors["surface_from_wrist"] = metrics.chamfer(sample_surface(held.to_trimesh()) + shift, true_surface)
        if held.name == frame.object:
            model = self._points[frame.object]
            points, truth = model @ held.rotation.T + held.translation, model @ rotation.T + translation
            errors["add_s"] = metrics.add_s(points, truth)
            if shift is not None:
                centre = (model.min(0) + model.max(0)) / 2
                turned = (model - centre) @ round_turns(frame.object).mT + centre
                errors["add_s_from_wrist"] = metrics.add_s(points + shift, truth)
                errors["mssd_from_wrist"] = metrics.mssd(points + shift, turned @ rotation.T + translation)
        return errors

    def _penetration(self, prediction: Prediction) -> dict[str, float]:
        hand, held = prediction.hand, prediction.object
        if not (hand and held and prediction.contact):
            return {}
        surface = surface_of(template_of(held, self._templates))
        depth = metrics.grid_penetration(hand.vertices, held.vertices, surface, held.rotation, held.translation)
        return {"pd": 1000 * depth, "cp": float(depth > 0), "pd_exact": 1000 * prediction.contact.mean_penetration}

    def _object_scores(self, frame: Frame, prediction: Prediction) -> dict[str, float]:
        held, rotation, translation = prediction.object, frame.rotation, frame.translation
        if held is None or not held.name or held.name != frame.object or rotation is None or translation is None:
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


def sample_surface(mesh: trimesh.Trimesh) -> Floats:
    return np.asarray(trimesh.sample.sample_surface(mesh, SURFACE_SAMPLES, seed=0)[0])


def _joint_errors(frame: Frame, hand: Hand | None) -> dict[str, float]:
    """In metres, and infinite for a miss."""
    errors = {}
    if frame.joints is not None:
        errors = {"joints_aligned": np.inf, "joints_from_wrist": np.inf}
        if hand:
            joints = frame.joints_as_labelled(hand.joints, hand.vertices)
            errors["joints_aligned"] = metrics.mean_error(procrustes(joints, frame.joints), frame.joints)
            errors["joints_from_wrist"] = metrics.mean_error(joints - joints[0], frame.joints - frame.joints[0])
    if frame.wrist is not None:
        errors["wrist"] = metrics.mean_error(hand.joints[0], frame.wrist) if hand else np.inf
    return errors


def _hand_scores(frame: Frame, hand: Hand) -> dict[str, float]:
    scores: dict[str, float] = {}
    if frame.wrist is not None:
        scores["wrist_error"] = 1000 * metrics.mean_error(hand.joints[0], frame.wrist)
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


def _everyday_scores(labels: BoxLabels, prediction: Prediction) -> Scores:
    reported = [each for each in prediction.interactions if each.hand]
    matches = _match(labels.hands, prediction.hands, prediction.camera)
    outcomes: dict[str, list[float]] = {}
    for row, label in enumerate(labels.hands):
        if not label.hard:
            found = reported[matches[row]] if row in matches else None
            for name, outcome in _hand_outcomes(label, found, prediction.camera):
                outcomes.setdefault(name, []).append(float(outcome))
    if not labels.hands:
        outcomes["false_hands"] = [float(bool(reported))]
    elif labels.complete and reported:
        outcomes["false_hands"] = [float(place not in matches.values()) for place in range(len(reported))]
    if not labels.shows_known_object:
        outcomes["false_names"] = [float(any(held.name for held in prediction.objects))]
    return dict(outcomes)


def _box_in_image(pixels: Floats, camera: Camera) -> Floats:
    inside = pixels.clip(0, [camera.width, camera.height])
    return np.concatenate([inside.min(0), inside.max(0)])


def _match(labels: list[BoxedHand], hands: list[Hand], camera: Camera) -> dict[int, int]:
    """For each label that has one, the place of its hand: the pairing, one to one, that overlaps most."""
    overlaps = np.zeros((len(labels), len(hands)))
    for row, place in np.ndindex(overlaps.shape):
        overlaps[row, place] = metrics.iou(labels[row].box, _box_in_image(hands[place].joints_2d, camera))
    overlaps[overlaps < MATCHING_IOU] = 0
    pairs = zip(*linear_sum_assignment(overlaps, maximize=True), strict=True)
    return {int(row): int(place) for row, place in pairs if overlaps[row, place]}


def _hand_outcomes(label: BoxedHand, found: Interaction | None, camera: Camera) -> Iterator[tuple[str, float]]:
    hand = found.hand if found else None
    touched = found.object if found and found.contact and found.contact.in_contact else None
    yield "hands_found", hand is not None
    if hand and label.side:
        yield "side_right", hand.side == label.side
    if hand and label.holding is False:
        yield "false_held", touched is not None
    if label.held_box is not None:
        overlap = metrics.iou(label.held_box, _box_in_image(camera.project(touched.vertices), camera)) if touched else 0
        yield "held_found", overlap >= MATCHING_IOU
    if label.joints_2d is not None and (visible := np.isfinite(label.joints_2d[:, 0])).any():
        reach = NEAR_JOINT * (label.box[2:] - label.box[:2]).max()
        yield "joints_near", (metrics.distances(hand.joints_2d, label.joints_2d)[visible] < reach).mean() if hand else 0
