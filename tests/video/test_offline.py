"""Tracking a whole video, and the files that hold the result."""

import io
import os
import pickle
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
import trimesh
from scipy.spatial.transform import Rotation

from handhold.errors import InputError
from handhold.formats import to_animated_glb, to_npz
from handhold.pipeline.collision import CollisionSolver
from handhold.pipeline.estimates import ObjectEstimate
from handhold.timeline import TrackedHand
from handhold.video import Video, iter_track, smoothing, track, write_video
from handhold.video.filters import whittaker
from handhold.video.prediction_file import PredictionFile
from handhold.video.tracks import bone_length
from support.grasps import (
    CAMERA,
    HAND,
    PALM_TO_CAMERA,
    TEMPLATES,
    contact,
    grasp,
    make_hand,
    make_object,
)
from support.khronos import document, replay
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


def test_noise_loses_its_jitter_and_much_of_its_error():
    rng, truth = np.random.default_rng(0), moving()
    seen = [shaken(prediction, rng) for prediction in truth]
    result = Scripted(seen).track()
    for points in (joints, corners):
        assert mean_length(np.diff(points(result), 2, axis=0)) < 0.2 * mean_length(np.diff(points(seen), 2, axis=0))
        assert mean_length(points(result) - points(truth)) < 0.6 * mean_length(points(seen) - points(truth))
    assert np.ptp(np.linalg.norm(joints(result)[:, 9] - joints(result)[:, 0], axis=1)) < 0.001  # settling bends skin
    last = result[-1]
    assert np.allclose(last.hand.joints_2d, CAMERA.project(last.hand.joints))
    assert np.allclose(last.object.rotation @ last.object.rotation.T, np.eye(3))
    assert last.contact.area == contact(last.hand, last.object).area


def test_clean_motion_is_kept():
    truth = moving()
    result = Scripted(truth).track()
    assert mean_length(joints(result) - joints(truth)) < 0.0005
    assert mean_length(corners(result) - corners(truth)) < 0.0005


@pytest.mark.parametrize("wrist_depth", [None, 0.55])
def test_a_touch_survives_smoothing(wrist_depth):
    """The grip shifts too quickly for the filters, which alone would leave the hand beside or inside the object."""
    touching = grasp()
    rough = ObjectEstimate(TEMPLATES[touching.object.name], 1, touching.object.rotation, touching.object.translation)
    vertices, pose = CollisionSolver(HAND)(touching.hand.vertices, rough, np.inf)
    hand, held = make_hand(vertices), make_object(touching.object.name, pose.rotation, pose.translation)

    def turned(angle):
        turn = Rotation.from_rotvec([0, 0, angle])
        rotation, translation = turn.as_matrix() @ held.rotation, turn.apply(held.translation - hand.joints[0])
        pair = make_hand(turn.apply(hand.vertices - hand.joints[0]) + hand.joints[0])
        other = make_object(held.name, rotation, translation + hand.joints[0])
        return replace(touching, hand=pair, object=other, contact=contact(pair, other))

    seen = [turned(np.sin(index * 0.6)) for index in range(30)]
    result = Scripted(seen).track(wrist_depth=wrist_depth)
    assert all(p.contact.in_contact and p.contact.max_penetration < 0.006 for p in seen + result)
    assert wrist_depth is None or np.allclose(joints(result)[:, 0, 2], wrist_depth)


def test_a_wild_frame_does_not_drag_its_neighbours():
    line = np.linspace(0, 1, 30)[:, None]
    wild = line.copy()
    wild[[10, 11, 20]] += 5
    assert np.abs(whittaker(wild, np.arange(30) / FPS, np.ones(30), 4, 0.01) - line).max() < 0.01


def test_flickers_of_side_name_and_presence_are_overruled():
    truth = moving()
    seen = list(truth)
    seen[10] = replace(truth[10], hand=replace(truth[10].hand, side="left"))
    seen[20] = replace(truth[20], object=make_object("025_mug", np.eye(3), [0, 0, 0.7]))
    seen[30] = seen[31] = NOTHING
    model = Scripted(seen, truth)
    result = model.track()
    assert {(p.hand.side, p.object.name) for p in result} == {("right", "006_mustard_bottle")}
    assert model.asked_again == [10]
    assert not any(options["box"] for _, options in model.asked)  # The paper's network would take it for its crop.
    assert mean_length(joints(result) - joints(truth)) < 0.0005


def test_real_changes_survive_and_a_brief_sighting_does_not():
    mug = grasp(name="025_mug", side="left")
    result = Scripted([grasp()] * 40 + [NOTHING] * 15 + [grasp()] + [NOTHING] * 15 + [mug] * 40).track()
    assert [p.hand and p.hand.side for p in result] == ["right"] * 40 + [None] * 31 + ["left"] * 40
    assert [p.object and p.object.name for p in result] == ["006_mustard_bottle"] * 40 + [None] * 31 + ["025_mug"] * 40


def test_a_cut_is_not_smoothed_over():
    truth = [apart(grasp(wrist=(-0.5, 0, 2)), 0.04)] * 20 + [apart(grasp(wrist=(0.6, 0, 2), side="left"), 0.04)] * 20
    model = Scripted(truth)
    result = model.track()
    assert [p.hand.id for p in result] == [p.object.id for p in result] == [1] * 20 + [2] * 20
    assert np.abs(joints(result) - joints(truth)).max() < 1e-5
    assert np.abs(corners(result) - corners(truth)).max() < 1e-5


def test_flips_between_symmetric_poses_are_removed():
    truth = moving()
    flip = TEMPLATES["006_mustard_bottle"].symmetry_transforms()[1]
    seen = list(truth)
    for index in range(0, 60, 3):
        pose = truth[index].object.pose @ flip
        seen[index] = replace(truth[index], object=make_object("006_mustard_bottle", pose[:3, :3], pose[:3, 3]))
    assert mean_length(corners(Scripted(seen).track()) - corners(truth)) < 0.0005


def test_a_given_box_and_wrist_depth_hold():
    model = Scripted(moving(12))
    result = model.track(box="10,10,300,230", wrist_depth=0.7)
    assert {options["box"] for _, options in model.asked} == {(10, 10, 300, 230)}
    assert np.allclose(joints(result)[:, 0, 2], 0.7)


@pytest.mark.parametrize("count", range(4))
def test_very_short_videos(count):
    assert [p.hand.side for p in Scripted(moving(count)).track()] == ["right"] * count


def test_frames_that_can_be_read_only_once_are_refused():
    with pytest.raises(TypeError, match="twice"):
        track(Scripted([]), iter([]), FPS)


@pytest.mark.parametrize("timing", [{"fps": None}, {"fps": 0}, {"times": [0, 1]}, {"times": [0, 1, 1]}])
def test_bad_timing_is_refused(timing):
    with pytest.raises(InputError, match="times"):
        Scripted([NOTHING] * 3).track(**timing)


def test_steady_motion_stays_steady_and_on_time_in_a_file_with_uneven_times(tmp_path):
    times = np.r_[np.arange(12) / 30, 0.4 + np.arange(8) / 6]
    truth = [bare(0.3 * time - 0.3) for time in times]
    write_video(tmp_path / "uneven.mp4", [np.full((16, 16, 3), 12 * i, np.uint8) for i in range(20)], times=times)

    class Reading(Scripted):
        def predict(self, frame, **options):
            return super().predict(frame if isinstance(frame, list) else round(frame.mean() / 12), **options)

    video = Video(tmp_path / "uneven.mp4")
    seen = [*truth[:14], NOTHING, *truth[15:]]
    result = track(Reading(seen, truth), video, video.fps)
    assert np.abs(joints(result) - joints(truth)).max() < 0.0002
    for fps, expected in [(None, times), (video.fps, times), (2 * video.fps, times / 2)]:
        assert np.allclose(replay(to_animated_glb(result, fps), "hand")[0], expected)
    assert np.allclose(np.load(io.BytesIO(to_npz(pickle.loads(pickle.dumps(result)))))["time"], times)


def test_stretches_join_without_a_seam_and_only_they_are_in_memory(monkeypatch):
    rng = np.random.default_rng(0)
    seen = [bare(0.2 * np.sin(index / 10) + rng.normal(0, 0.003)) for index in range(128)]
    whole = joints(Scripted(seen).track(10))
    monkeypatch.setattr(smoothing, "STRETCH", 16)
    tracemalloc.start()
    try:
        stretched, held = np.empty_like(whole), []
        for index, prediction in enumerate(iter_track(Scripted(seen), range(128), 10)):
            stretched[index] = prediction.hand.joints
            held.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    assert np.abs(stretched - whole).max() < 0.0003
    assert held[90] < 1.1 * held[42]  # at the same place in a stretch


def test_an_interrupted_video_goes_on_from_its_progress_file(tmp_path):
    seen = [bare(0.01 * index) for index in range(20)]
    with pytest.raises(IndexError):
        track(Scripted(seen[:18]), range(20), FPS, progress_file=tmp_path / "answers")
    os.truncate(tmp_path / "answers", (tmp_path / "answers").stat().st_size - 100)  # as when killed while writing
    model = Scripted(seen)
    assert np.array_equal(joints(model.track(progress_file=tmp_path / "answers")), joints(Scripted(seen).track()))
    assert [frame for frame, _ in model.asked] == [16, 17, 18, 19]


def test_a_prediction_file_builds_nothing_but_results(tmp_path):
    with PredictionFile(tmp_path / "answers") as file:
        file.extend([tmp_path])
        with pytest.raises(pickle.UnpicklingError, match="pathlib"):
            file[0]


def rivals(count=30):
    """A right hand on the left of the image and a left one on the right, in turn the more confident."""
    return [scene(bare(-0.3), bare(0.3, "left", 0.95 if index % 3 == 2 else 0.8)) for index in range(count)]


@pytest.mark.parametrize("other_side", ["left", "right"])
def test_crossing_hands_keep_their_ids_sides_and_sizes(other_side):
    rng = np.random.default_rng(0)
    pairs = [
        (bare(x, size=rng.normal(1, 0.03)), bare(-x, other_side, 0.95 if index % 3 == 2 else 0.8, 0.1, 0.9))
        for index, x in enumerate(np.linspace(-0.4, 0.4, 24))
    ]
    result = Scripted([scene(*pair) for pair in pairs]).track()
    assert [[hand.id for hand in p.hands] for p in result] == [[1, 2]] * 24
    for hands, truth in zip(by_id(result).values(), zip(*pairs, strict=True), strict=True):
        points = np.array([hand.joints for hand in hands.values()])
        assert {hand.side for hand in hands.values()} == {truth[0].hand.side}
        assert np.abs(points - joints(truth)).max() < 0.02
        assert np.ptp(sizes := list(map(bone_length, points))) < 0.001
        assert np.allclose(sizes, list(map(bone_length, joints(truth))), 0.1)


def test_a_hand_that_enters_later_is_followed_and_leads_only_once_the_first_has_left():
    first, second = bare(-0.3, confidence=0.6), bare(0.4, "left", 0.99, y=-0.1)
    result = Scripted([first] * 15 + [scene(first, second)] * 15 + [second] * 15).track()
    assert [[hand.id for hand in p.hands] for p in result] == [[1]] * 15 + [[1, 2]] * 15 + [[2]] * 15


def test_a_further_hand_is_filled_in_where_it_is_missed_and_asked_for_again_where_it_is_mirrored():
    truth = rivals()
    seen = list(truth)
    seen[10], seen[20] = bare(-0.3), scene(bare(-0.3), bare(0.3, "right", 0.8))
    model = Scripted(seen, truth)
    assert [[hand.side for hand in p.hands] for p in model.track()] == [["right", "left"]] * 30
    assert model.asked_again == [20]
    assert {(told["hand"], told["max_hands"]) for _, told in model.asked[30:]} == {("left", 1)}


@pytest.mark.parametrize(
    ("options", "sides", "x"),
    [
        ({"max_hands": 1}, ["right"], -0.3),
        ({"hand": "left"}, ["left", "right"], 0.3),
        ({"hand_box": "200,90,260,160"}, ["left", "right"], 0.3),
        ({"hand_box": "200,90,260,160", "hand": "right", "max_hands": 1}, ["right"], 0.3),
    ],
)
def test_hints_choose_the_main_hand_for_the_whole_video(options, sides, x):
    result = Scripted(rivals()).track(**options)
    assert [[hand.side for hand in p.hands] for p in result] == [sides] * 30
    assert np.allclose(joints(result)[:, 0, 0], x, atol=0.01)


def test_a_named_side_overrules_only_a_hand_that_is_never_beside_one_of_that_side():
    truth = [bare(-0.3)] * 40 + [scene(bare(-0.3), bare(0.3, "left"))] * 12
    result = Scripted(truth).track(hand="left")
    assert [[hand.side for hand in p.hands] for p in result] == [["right"]] * 40 + [["left", "right"]] * 12
    assert {p.hand.side for p in Scripted(truth[:12]).track(hand="left")} == {"left"}


def test_a_named_object_and_a_wrist_depth_go_to_the_main_hand_alone():
    result = Scripted(rivals(12)).track(object="mug", wrist_depth=1.2)
    assert {(p.hand.side, p.object.name, p.object.id) for p in result} == {("right", "025_mug", 1)}
    assert [p.others[0].object for p in result] == [None] * 12
    assert np.allclose([[hand.joints[0, 2] for hand in p.hands] for p in result], [1.2, 1.5], atol=0.01)


def test_what_a_hint_names_is_never_absent_however_it_jumps():
    seen = [bare(0.45 * (-1) ** index, y=0.3 * (index % 5) - 0.6, size=0.2) for index in range(10)] * 2
    assert all(p.hand and p.object for p in Scripted(seen).track(hand="right", object="mug"))


def test_two_hands_on_one_thing_keep_one_id_and_one_pose():
    rng = np.random.default_rng(0)
    right, left = grasp(), grasp(PALM_TO_CAMERA, (0.0, 0.09, 0.63), side="left")
    seen = []
    for index in range(20):
        held = shaken(right, rng).object
        both = [replace(one, object=held) for one in (right, replace(left, hand=replace(left.hand, confidence=0.8)))]
        if index in (7, 12):
            both[index % 2] = replace(both[index % 2], object=None, contact=None)
        seen.append(scene(*both))
    for p in Scripted(seen).track():
        (other,) = p.others
        assert p.object.id == other.object.id == 1 and np.array_equal(p.object.pose, other.object.pose)
        assert other.contact.area == contact(other.hand, p.object).area


def test_two_things_of_one_name_keep_their_own_ids_and_hands():
    left, right = grasp(wrist=(-0.3, 0.09, 1.5)), grasp(wrist=(0.3, 0.09, 1.5))
    orders = [(left, right), (left, right), (right, left)] * 4
    result = Scripted([scene(one, replace(two, object=replace(two.object, id=2))) for one, two in orders]).track()
    roles = {(part.hand.id, part.object.id, part.object.translation[0] > 0) for p in result for part in p.interactions}
    assert len(roles) == len({role[1] for role in roles}) == 2 and {role[::2] for role in roles} == {(1, 0), (2, 1)}


def test_an_object_without_a_hand_is_tracked():
    alone = replace(grasp(), hand=None, contact=None)
    result = Scripted([alone] * 6 + [NOTHING] + [alone] * 6, [alone] * 13).track()
    assert np.abs(corners(result) - alone.object.vertices).max() < 1e-5 and not any(p.hands for p in result)


def tracked(prediction, number):
    return replace(prediction, hand=TrackedHand(**vars(prediction.hand), id=number))


def test_each_tracked_hand_keeps_its_node_and_its_column_at_the_given_times():
    main, times = tracked(bare(0, confidence=1), 1), [0, 0.1, 0.5]
    frames = [scene(main, tracked(bare(0.3), 2), tracked(bare(-0.3, confidence=sure), 3)) for sure in (0.8, 0.95)]
    frames.append(scene(main, tracked(bare(-0.3), 3)))
    shown, posed = replay(to_animated_glb(frames, times=times), "hand_3")
    assert np.allclose(shown, times) and np.abs(posed - bare(-0.3).hand.vertices).max() < 0.0002
    arrays = np.load(io.BytesIO(to_npz(frames, times=times)))
    assert arrays["time"].tolist() == times and arrays["hand_id"].tolist() == [1, 1, 1]
    assert arrays["others_hand_id"].tolist() == [[2, 3], [2, 3], [0, 3]]
    assert np.allclose(arrays["others_hand_joints"][:, 1], bare(-0.3).hand.joints)
    assert np.isnan(arrays["others_hand_joints"][2, 0]).all() and arrays["hand_joints"].shape == (3, 21, 3)


def test_a_shared_object_is_one_node_and_one_id():
    frame = scene(grasp(), grasp(side="left"))
    nodes = document(to_animated_glb([frame] * 2, FPS))["nodes"]
    assert [node["name"] for node in nodes if "mesh" in node or "camera" in node] == [
        "camera",
        "hand",
        "hand_2",
        "object",
    ]
    arrays = np.load(io.BytesIO(to_npz(frame)))
    assert arrays["others_object_id"].tolist() == [arrays["object_id"]] and "faces_left" in arrays
    assert arrays["others_contact_touching"].shape == (1, 778)


def test_npz_stacks_frames_and_marks_what_is_absent():
    prediction = grasp()
    arrays = np.load(io.BytesIO(to_npz([prediction, NOTHING])))
    assert arrays["hand_side"].tolist() == ["right", ""]
    assert np.allclose(arrays["hand_joints"][0], prediction.hand.joints) and np.isnan(arrays["hand_joints"][1]).all()
    assert arrays["contact_touching"].sum(axis=1).tolist() == [len(prediction.contact.hand_vertex_indices), 0]
    assert trimesh.Trimesh(arrays["object_vertices"][0], arrays["faces_006_mustard_bottle"]).is_volume
    assert np.load(io.BytesIO(to_npz(prediction)))["hand_vertices"].shape == (778, 3)
