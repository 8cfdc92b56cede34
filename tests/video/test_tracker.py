"""Live tracking: what `Tracker` makes of a model's answers, and how the shipped model follows a hand."""

from collections import Counter
from dataclasses import replace

import cv2
import numpy as np
import pytest
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

from handhold import InputError, Predictor
from handhold.backends import WatchedBackend
from handhold.formats import from_dict, to_dict
from handhold.geometry.hand_rig import HandParameters, served_rig
from handhold.geometry.star_shapes import in_own_frame, sphere
from handhold.results import HeldObject
from handhold.timeline import Event
from handhold.video import Tracker, track
from handhold.video.tracks import bone_length
from support.example import FOCAL, IMAGE, MIDDLE, SIDE
from support.grasps import BACK_TO_CAMERA, TEMPLATES, grasp, make_object
from support.scripted import (
    FPS,
    NOTHING,
    Scripted,
    apart,
    bare,
    by_id,
    corners,
    joints,
    mean_length,
    moving,
    scene,
    shaken,
)
from support.shipped import shipped_backend

BOTTLE = "006_mustard_bottle"
BOTH_WAYS = pytest.mark.parametrize("run", [Scripted.live, Scripted.track], ids=["live", "whole"])


def jitter(points):
    return mean_length(np.diff(points, 2, axis=0))


def turns(predictions):
    """Degrees, of the object in each step."""
    rotations = Rotation.from_matrix([one.object.rotation for one in predictions])
    return np.degrees((rotations[1:] * rotations[:-1].inv()).magnitude())


def test_jitter_falls_to_a_third_and_no_later_frame_counts():
    rng, truth = np.random.default_rng(0), moving(40)
    seen = [shaken(prediction, rng) for prediction in truth]
    result = Scripted(seen).live()
    assert jitter(joints(result)) < jitter(joints(seen)) / 3
    assert mean_length(joints(result) - joints(truth)) < mean_length(joints(seen) - joints(truth))
    assert np.array_equal(joints(Scripted(seen[:10]).live()), joints(result[:10]))
    hand = result[-1].hand
    posed = served_rig().vertices(HandParameters(hand.side, hand.pose, hand.shape, hand.joints[0]))
    assert np.abs(posed - hand.vertices).max() < 1e-6


def test_a_quick_hand_lags_less_than_two_frames():
    truth = [bare(0.5 * index / FPS - 0.3) for index in range(30)]
    behind = (joints(truth) - joints(Scripted(truth).live()))[10:, 0, 0]
    assert behind.max() < 2 * 0.5 / FPS


def test_hands_keep_id_side_and_size_through_a_crossing_a_gap_and_a_mirrored_frame():
    rng = np.random.default_rng(0)
    pairs = [
        [bare(x, size=rng.normal(1, 0.03)), bare(-x, "left", 0.95 if index % 3 == 2 else 0.8, 0.1, 0.9)]
        for index, x in enumerate(np.linspace(-0.4, 0.4, 24))
    ]
    pairs[18][1] = bare(-0.4 * 13 / 23, "right", 0.8, 0.1, 0.9)
    for hidden in (11, 12, 13):
        del pairs[hidden][1]
    first, second = by_id(Scripted([scene(*pair) for pair in pairs]).live()).values()
    assert (len(first), len(second)) == (24, 21)
    assert ({hand.side for hand in first.values()}, {hand.side for hand in second.values()}) == ({"right"}, {"left"})
    assert first[23].joints[0, 0] > 0.3 > -0.3 > second[23].joints[0, 0]
    assert np.ptp([bone_length(first[frame].joints) for frame in range(8, 24)]) < 0.02 * bone_length(first[8].joints)


def test_a_side_that_was_wrong_at_first_is_put_right_and_a_long_gap_gives_a_new_id():
    result = Scripted([bare(0, "left")] + [bare(0)] * 5 + [NOTHING] * 16 + [bare(0)]).live()
    assert [(one.hand.id, one.hand.side) for one in result[2:] if one.hand] == [(1, "right")] * 4 + [(2, "right")]


@pytest.mark.parametrize("fps", [30, 15])
def test_an_object_never_flips_and_follows_a_new_pose_only_if_it_lasts(fps):
    still, flip = grasp(), TEMPLATES[BOTTLE].symmetry_transforms()[1]
    twin = still.object.pose @ flip
    flipped = replace(still, object=make_object(BOTTLE, twin[:3, :3], twin[:3, 3]))
    upside_down = still.object.rotation @ Rotation.from_euler("x", 150, degrees=True).as_matrix()
    wild = replace(still, object=make_object(BOTTLE, upside_down, still.object.translation))
    result = Scripted([still, flipped, still, wild, flipped, still] + [wild] * 24).live(fps)
    assert turns(result[:6]).max() < 0.1 and turns(result).max() < 45
    assert np.abs(result[-1].object.rotation - upside_down).max() < 0.05


@BOTH_WAYS
def test_a_grasp_and_its_release_are_one_event_each_however_contact_flickers(run):
    near, far = apart(grasp(), -0.02), apart(grasp(), 0.04)
    lost = replace(near, object=None, contact=None)
    seen = [far] * 5 + [near] + [far] * 6 + [near] * 12 + [lost, near, far, near, NOTHING] + [near] * 7 + [far] * 20
    result = run(Scripted(seen))
    events = [event for one in result for event in one.events]
    assert [(event.type, event.hand, event.object) for event in events] == [("grasp", 1, 1), ("release", 1, 1)]
    assert [event.time * FPS for event in events] == pytest.approx([12, 36], abs=4)
    told = next(one for one in result if one.events)
    assert to_dict(told)["events"] == [{"type": "grasp", "hand": 1, "object": 1, "time": round(events[0].time, 9)}]
    read = from_dict(to_dict(told))
    assert read.hand.id == 1 and read.events[0].type == "grasp"


def test_a_hand_that_leaves_releases_its_object():
    events = [event for one in Scripted([grasp()] * 8 + [NOTHING] * 12).live() for event in one.events]
    assert events == [Event("grasp", 1, 1, 0), Event("release", 1, 1, 8 / FPS)]


def carried_ellipsoid(angle, rng):
    """A hand turns a thing about the image's vertical. Its estimate is 40% too thin along the line of sight."""
    turn = Rotation.from_euler("y", angle) * BACK_TO_CAMERA
    centre, hand = np.array([0, 0, 0.6]), grasp(turn, np.array([0, 0, 0.6]) - turn.apply([0, 0.095, -0.04]))
    true = turn.apply(sphere().directions * (0.04, 0.08, 0.025))
    shuffled = Rotation.from_quat(rng.normal(size=4)).apply(
        sphere().directions
    )  # No vertex is the same point in two frames.
    guess = turn.apply(shuffled * (0.04, 0.08, 0.025)) * (1, 1, 0.6) + centre
    _, rotation, translation = in_own_frame(guess, sphere().faces)
    held = HeldObject(None, 0.9, rotation, translation, guess, sphere().faces)
    return replace(hand, object=held, contact=None), true


@BOTH_WAYS
def test_a_thing_without_a_name_keeps_one_id_and_its_shape_improves_as_it_turns(run):
    rng = np.random.default_rng(0)
    seen, truths = zip(*(carried_ellipsoid(angle, rng) for angle in np.linspace(0, np.pi, 30)), strict=True)
    result = run(Scripted(list(seen)), 10)

    def error(held, truth):
        return KDTree(held.vertices - held.vertices.mean(0)).query(truth)[0].mean()

    assert {(one.object.id, one.object.name) for one in result} == {(1, None)} and turns(result).max() < 15
    assert error(result[-1].object, truths[-1]) < 0.8 * error(seen[-1].object, truths[-1])
    assert result[-1].object.to_trimesh().is_volume and result[-1].contact
    if run is Scripted.track:
        assert np.ptp([one.object.model_vertices for one in result], axis=0).max() < 1e-9
    else:
        assert result[-1].object.size[2] > 1.2 * result[0].object.size[2]


@pytest.mark.parametrize("time", [0.5, 1, np.nan, np.inf, "2", None])
def test_a_bad_time_is_refused_and_the_tracker_goes_on(time):
    tracker = Tracker(Scripted([grasp()]))
    tracker.update(0, 1)
    with pytest.raises(InputError, match="time"):
        tracker.update(0, time)
    assert tracker.update(0, 1.1).hand.id == 1


def test_an_option_of_one_frame_holds_for_that_frame():
    tracker = Tracker(Scripted([grasp()]))
    assert tracker.update(0, 0, wrist_depth=0.8).hand.joints[0, 2] == pytest.approx(0.8)
    assert tracker.update(0, 0.1).hand.joints[0, 2] == pytest.approx(0.55, abs=0.01)


LENS = (FOCAL, FOCAL, MIDDLE, MIDDLE)


def staged(shift=0, second=False):
    """The example on the left of a wide frame, and perhaps its mirror image on the right."""
    frame = np.full((SIDE, 2 * SIDE + 40, 3), 128, np.uint8)
    frame[:, shift : shift + SIDE] = IMAGE
    if second:
        frame[:, -SIDE:] = IMAGE[:, ::-1]
    return frame


@pytest.mark.slow
def test_the_shipped_model_follows_without_detection_and_notices_hands_that_come_and_go():
    graphs = Counter()
    backend = WatchedBackend(shipped_backend(), lambda requests, _: graphs.update(name for name, _ in requests))
    predictor = Predictor(backend=backend)
    tracker = Tracker(predictor, intrinsics=LENS)
    first = tracker.update(staged(), 0)
    graphs.clear()
    followed = [tracker.update(staged(4 * step), step / 10) for step in (1, 2, 3)]
    assert graphs["detect"] == graphs["locate"] == 0 and graphs["verify"] >= 3
    assert {(one.hand.id, one.hand.side, one.object.id, one.object.name) for one in followed} == {
        (1, first.hand.side, 1, first.object.name)
    }
    alone = predictor.predict(staged(12), intrinsics=LENS)
    assert mean_length(followed[-1].hand.joints_2d - alone.hand.joints_2d) < 0.03 * SIDE
    assert mean_length(corners(followed[-1:]) - corners([alone])) < 0.05

    with pytest.raises(InputError):
        tracker.update(b"not an image", 0.35)
    both = tracker.update(staged(12, second=True), 0.45)
    assert [hand.id for hand in both.hands] == [1, 2] and both.hands[1].side != first.hand.side
    frame = staged(second=True)
    frame[:, : SIDE + 20] = 128
    assert [hand.id for hand in tracker.update(frame, 0.5).hands] == [2]
    assert tracker.update(np.full_like(frame, 128), 0.55).hands == []


@pytest.mark.slow
@pytest.mark.parametrize("box", [None, (20, 10, 1000, 560)])
def test_a_still_picture_is_not_searched_and_a_tiny_hand_beside_a_close_up_is_noticed_in_half_a_second(box):
    graphs = Counter()
    backend = WatchedBackend(shipped_backend(), lambda requests, _: graphs.update(name for name, _ in requests))
    tracker, frame = Tracker(Predictor(backend=backend), object="none", box=box), np.full((560, 1000, 3), 128, np.uint8)
    frame[40:540, 40:540] = cv2.resize(IMAGE, (500, 500))
    tracker.update(frame, 0)
    graphs.clear()
    assert len(tracker.update(frame, 0.45).hands) == 1 and graphs["detect"] == 0
    frame[420:530, 860:970] = cv2.resize(IMAGE, (110, 110), interpolation=cv2.INTER_AREA)
    tracker.prepare(frame, 0.86)  # as a server does before it finds its queue full
    assert len(tracker.update(frame, 0.9).hands) == 2 and graphs["detect"] == 2
    assert tracker.update(frame[:, :900], 1.35).hand.id == 1


@pytest.mark.slow
def test_a_frames_depth_image_fixes_the_distance():
    predictor = Predictor(backend=shipped_backend())
    guessed = predictor.predict(IMAGE, intrinsics=LENS).hand.joints[:, 2].mean()
    depth, tracker = np.full((SIDE, SIDE), 0.85 * guessed), Tracker(predictor, intrinsics=LENS)
    alone = predictor.predict(IMAGE, intrinsics=LENS, depth=depth).hand.joints[:, 2].mean()
    tracked = [tracker.update(IMAGE, step / 3, depth=depth) for step in range(2)][-1].hand.joints[:, 2].mean()
    assert abs(tracked - alone) < abs(guessed - alone) / 3


@pytest.mark.slow
def test_the_shipped_model_keeps_to_what_the_options_name_in_a_whole_video():
    predictor = Predictor(backend=shipped_backend())
    side = predictor.predict(IMAGE[:, ::-1]).hand.side
    result = track(predictor, [staged(second=True)] * 4, 30, hand=side, object="mug", wrist_depth=0.7, intrinsics=LENS)
    assert {(one.hand.id, one.hand.side, one.object.name, len(one.others)) for one in result} == {
        (1, side, "025_mug", 1)
    }
    assert np.allclose(joints(result)[:, 0, 2], 0.7) and result[-1].hand.joints_2d[0, 0] > SIDE
