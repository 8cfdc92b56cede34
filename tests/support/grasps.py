"""Predictions of known geometry, built from the shipped hand and templates."""

from dataclasses import replace

import numpy as np
from scipy.spatial.transform import Rotation

from handhold.bundle.hand_model import HandModel
from handhold.bundle.templates import load_templates
from handhold.geometry.contact import measure_contact, surface_of
from handhold.geometry.hand_rig import HandParameters, served_rig
from handhold.geometry.skeleton import wrist_rotation
from handhold.geometry.star_shapes import sphere
from handhold.results import Camera, Hand, HeldObject, ModelInfo, Prediction
from support import ROOT

WEIGHTS = ROOT / "weights"
HAND = HandModel.load(WEIGHTS / "hand.npz")
TEMPLATES = load_templates(WEIGHTS / "objects.npz")
CAMERA = Camera(320, 240, (400.0, 410.0, 150.0, 125.0), assumed=False)
BACK_TO_CAMERA = Rotation.from_euler("x", 180, degrees=True)
PALM_TO_CAMERA = Rotation.from_euler("z", 180, degrees=True)


def surface(name):
    return surface_of(TEMPLATES[name])


def contact(hand, held, threshold=0.005):
    pose = held.rotation, held.translation
    return measure_contact(hand.vertices, hand.faces, HAND.parts, surface(held.name), *pose, threshold)


def make_hand(vertices, side="right", confidence=0.9, camera=CAMERA):
    joints = HAND.regressor @ vertices
    faces = HAND.faces if side == "right" else HAND.faces[:, ::-1]
    rotation = wrist_rotation(joints, side)
    fitted = served_rig().fit(vertices, joints[0], side)
    measured = joints, camera.project(joints), np.full(21, 0.8), rotation, vertices, faces
    return Hand(side, confidence, *measured, "open", pose=fitted.pose, shape=fitted.shape)


def random_parameters(seed, side="right"):
    """A hand of any size and orientation, with every joint turned about every axis."""
    rng = np.random.default_rng(seed)
    pose = rng.normal(0, 0.15, (16, 3)) - rng.uniform(0, 1, (16, 1)) * [1, 0, 0]
    pose[0] = Rotation.random(random_state=seed).as_rotvec()
    shape = np.r_[rng.uniform(0.8, 1.2), rng.uniform(0.95, 1.05, 15)]
    shape[1:] /= np.average(shape[1:], weights=np.linalg.norm(served_rig().offsets[1:], axis=1))
    return HandParameters(side, pose, shape, np.array([0, 0, 0.5]) + rng.uniform(-0.05, 0.05, 3))


def make_object(name, rotation, translation, confidence=0.8):
    template = TEMPLATES[name]
    vertices = template.vertices @ rotation.T + translation
    return HeldObject(name, confidence, rotation, np.asarray(translation), vertices, template.faces)


def grasp(turn=BACK_TO_CAMERA, wrist=(0.0, 0.09, 0.55), name="006_mustard_bottle", side="right", camera=CAMERA):
    """A flat hand whose palm rests on an object. `turn` and `wrist` place the wrist's frame before the camera."""
    mirror = (1, 1, 1) if side == "right" else (-1, 1, 1)
    hand = make_hand(turn.apply(HAND.vertices * mirror) + wrist, side, camera=camera)
    across = Rotation.from_euler("zy", [113, 90], degrees=True)
    held = make_object(name, (turn * across).as_matrix(), turn.apply([0, 0.095, -0.04]) + wrist)
    return Prediction(ModelInfo("test", "1"), camera, hand, held, contact(hand, held))


def posed_grasp(seed, side="right"):
    """A hand in a random pose of the rig, beside an object in a random pose."""
    parameters = random_parameters(seed, side)
    flat = grasp(Rotation.from_rotvec(parameters.pose[0]), parameters.wrist, side=side)
    hand = served_rig().rigged(flat.hand, flat.camera, parameters)
    return replace(flat, hand=hand, contact=contact(hand, flat.object))


def unnamed(prediction, radii, id=1):
    """The same, with an ellipsoid without a name in place of its object."""
    held = prediction.object
    vertices = (sphere().directions * radii) @ held.rotation.T + held.translation
    thing = HeldObject(None, 0.8, held.rotation, held.translation, vertices, sphere().faces, id)
    return replace(prediction, object=thing)
