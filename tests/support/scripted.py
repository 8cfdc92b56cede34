"""A model that reports a known motion, with errors that each test chooses."""

from dataclasses import replace

import numpy as np
from scipy.spatial.transform import Rotation

from handhold.video import Tracker, track
from support.grasps import BACK_TO_CAMERA, HAND, TEMPLATES, contact, grasp, make_hand, make_object

FPS = 30
NOTHING = replace(grasp(), hand=None, object=None, contact=None)


def apart(prediction, gap):
    """Its object, `gap` metres farther from the palm."""
    held = prediction.object
    moved = make_object(held.name, held.rotation, held.translation - gap * prediction.hand.wrist_rotation[:, 2])
    return replace(prediction, object=moved, contact=contact(prediction.hand, moved))


def moving(count=60):
    def at(time):
        turn = Rotation.from_rotvec([0, 0.5 * np.sin(2 * time), 0.3 * time]) * BACK_TO_CAMERA
        return apart(grasp(turn, (0.05 * np.sin(3 * time), 0.09, 0.7 + 0.03 * time)), 0.021)  # a light touch

    return [at(index / FPS) for index in range(count)]


def shaken(prediction, rng):
    hand, held = prediction.hand, prediction.object
    centre = hand.joints.mean(axis=0)
    vertices = Rotation.from_rotvec(rng.normal(0, 0.05, 3)).apply(hand.vertices - centre) * rng.normal(1, 0.04)
    hand = make_hand(vertices + centre * rng.normal(1, 0.02) + rng.normal(0, 0.002, 3))
    rotation = Rotation.from_rotvec(rng.normal(0, 0.05, 3)).as_matrix() @ held.rotation
    return replace(
        prediction, hand=hand, object=make_object(held.name, rotation, held.translation * rng.normal(1, 0.02))
    )


def bent(prediction, amount):
    vertices = prediction.hand.vertices
    return replace(prediction, hand=make_hand(vertices + 0.01 * np.sin(amount + 30 * vertices[:, ::-1])))


def bare(x, side="right", confidence=0.9, y=0.09, size=1.0):
    """A hand that holds nothing, 1.5 m away, where it is a sixth of the image wide."""
    vertices = BACK_TO_CAMERA.apply(HAND.vertices * (1 if side == "right" else -1, 1, 1) * size)
    return replace(NOTHING, hand=make_hand(vertices + np.array([x, y, 1.5]), side, confidence))


def scene(*predictions):
    """The hands of all these predictions in one, the most confident first."""
    parts = [part for prediction in predictions for part in prediction.interactions if part.hand]
    parts.sort(key=lambda part: -part.hand.confidence)
    return replace(NOTHING, **vars(parts[0]), others=parts[1:]) if parts else NOTHING


class Scripted:
    """Answers `seen[i]` for frame i, or from `truth[i]` when told where a hand is. Hints choose as in the predictor."""

    objects = TEMPLATES

    def __init__(self, seen, truth=None):
        self.seen, self.truth, self.asked = seen, truth or seen, []

    def predict(self, frame, **options):
        if isinstance(frame, list):
            return [self.predict(one, **options) for one in frame]
        self.asked.append((frame, options))
        box, side, name = options["hand_box"], options["hand"], options["object"]
        parts = (self.truth if box or name in TEMPLATES else self.seen)[frame].interactions
        if box:
            parts.sort(key=lambda part: np.linalg.norm(part.hand.joints_2d.mean(0) - np.reshape(box, (2, 2)).mean(0)))
            assert np.all((box[:2] <= parts[0].hand.joints_2d[9]) & (parts[0].hand.joints_2d[9] < box[2:]))
        elif parts[0].hand:
            parts.sort(key=lambda part: part.hand.side != side)
        main, *others = parts[: options["max_hands"]]
        if main.hand and side != "auto":
            main = replace(main, hand=replace(main.hand, side=side))
        if name == "none":
            main = replace(main, object=None, contact=None)
        elif name in TEMPLATES and not (main.object and main.object.name == name):
            main = replace(main, object=replace(make_object(name, np.eye(3), main.hand.joints[9]), id=9))
        return replace(NOTHING, **vars(main), others=others)

    def track(self, fps=FPS, **options):
        return track(self, range(len(self.seen)), fps, **options)

    def live(self, fps=FPS, **options):
        tracker = Tracker(self, **options)
        return [tracker.update(frame, frame / fps) for frame in range(len(self.seen))]

    @property
    def asked_again(self):
        return [frame for frame, _ in self.asked[len(self.seen) :]]


def by_id(predictions):
    """Each hand's appearances, by frame."""
    hands = {}
    for frame, prediction in enumerate(predictions):
        for hand in prediction.hands:
            hands.setdefault(hand.id, {})[frame] = hand
    return hands


def joints(predictions):
    return np.array([prediction.hand.joints for prediction in predictions])


def corners(predictions):
    return np.array([prediction.object.vertices for prediction in predictions])


def mean_length(vectors):
    return np.linalg.norm(vectors, axis=-1).mean()
