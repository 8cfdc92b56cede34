"""Tracking, against a model that reports a known motion with errors that each test chooses."""

import io
from dataclasses import replace

import numpy as np
import pytest
import trimesh
from scipy.spatial.transform import Rotation

from grasps import BACK_TO_CAMERA, CAMERA, TEMPLATES, contact, grasp, make_hand, make_object
from handhold.errors import InputError
from handhold.formats import to_animated_glb, to_npz
from handhold.video import Video, track, write_video
from handhold.video.settling import settled
from handhold.video.signals import smooth
from khronos import complaints, document, floats, needs_validator

FPS = 30
NOTHING = replace(grasp(), hand=None, object=None, contact=None)


def moving(count=60):
    def at(time):
        turn = Rotation.from_rotvec([0, 0.5 * np.sin(2 * time), 0.3 * time]) * BACK_TO_CAMERA
        return grasp(turn, (0.05 * np.sin(3 * time), 0.09, 0.7 + 0.03 * time))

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


class Scripted:
    """Answers `seen[i]` for frame i, or `truth[i]` when told the side. A hand outside the box is not found."""

    objects = TEMPLATES
    contact = staticmethod(contact)

    def __init__(self, seen, truth=None):
        self.seen, self.truth, self.asked = seen, truth or seen, []

    def predict(self, frame, **options):
        if isinstance(frame, list):
            return [self.predict(one, **options) for one in frame]
        self.asked.append((frame, options))
        found, box = (self.seen if options["hand"] == "auto" else self.truth)[frame], options["box"]
        if box and found.hand and not box[0] <= found.hand.joints_2d[9, 0] < box[2]:
            return NOTHING
        return found

    def track(self, **options):
        return track(self, range(len(self.seen)), FPS, **options)


def joints(predictions):
    return np.array([prediction.hand.joints for prediction in predictions])


def corners(predictions):
    return np.array([prediction.object.vertices for prediction in predictions])


def mean_length(vectors):
    return np.linalg.norm(vectors, axis=-1).mean()


@pytest.mark.parametrize("seed", range(3))
def test_noise_loses_its_jitter_and_much_of_its_error(seed):
    rng, truth = np.random.default_rng(seed), moving()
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
    touching = settled(grasp(), TEMPLATES["006_mustard_bottle"], None)
    hand, held = touching.hand, touching.object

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
    assert np.abs(smooth(wild, FPS, 4, 0.01) - line).max() < 0.01


def test_flickers_of_side_name_and_presence_are_asked_again():
    truth = moving()
    seen = list(truth)
    seen[10] = replace(truth[10], hand=replace(truth[10].hand, side="left"))
    seen[20] = replace(truth[20], object=make_object("025_mug", np.eye(3), [0, 0, 0.7]))
    seen[30] = seen[31] = NOTHING
    model = Scripted(seen, truth)
    result = model.track()
    assert {(p.hand.side, p.object.name) for p in result} == {("right", "006_mustard_bottle")}
    assert [frame for frame, options in model.asked if options["hand"] == "right"] == [10, 20, 30, 31]
    assert mean_length(joints(result) - joints(truth)) < 0.0005


def test_real_changes_survive_and_a_brief_sighting_does_not():
    mug = grasp(name="025_mug", side="left")
    result = Scripted([grasp()] * 40 + [NOTHING] * 15 + [grasp()] + [NOTHING] * 15 + [mug] * 40).track()
    assert [p.hand and p.hand.side for p in result] == ["right"] * 40 + [None] * 31 + ["left"] * 40
    assert [p.object and p.object.name for p in result] == ["006_mustard_bottle"] * 40 + [None] * 31 + ["025_mug"] * 40


def test_the_box_follows_the_hand_and_a_cut_is_not_smoothed_over():
    truth = [grasp(wrist=(-0.5, 0, 2))] * 20 + [grasp(wrist=(0.6, 0, 2), side="left")] * 20
    model = Scripted(truth)
    result = model.track()
    boxes = {frame: options["box"] for frame, options in model.asked}
    assert boxes[0] is None and boxes[10][2] < 160 < boxes[39][0]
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


def test_a_video_file_keeps_its_frames_colours_and_rate(tmp_path):
    frames = [np.full((48, 64, 3), (200, 20 * index, 30), np.uint8) for index in range(10)]
    write_video(tmp_path / "a clip 100%d.mp4", frames, 12.5)
    video = Video(tmp_path / "a clip 100%d.mp4")
    assert (video.fps, video.stated_frames) == (12.5, 10)
    assert np.abs(np.array(list(video), int) - frames).max() < 10


@pytest.mark.parametrize("content", [None, b"", b"not a video"])
def test_a_bad_video_is_an_input_error(tmp_path, content):
    if content is not None:
        (tmp_path / "bad.mp4").write_bytes(content)
    with pytest.raises(InputError, match=r"bad\.mp4"):
        Video(tmp_path / "bad.mp4")


def test_the_animation_replays_each_frames_hand_and_object():
    def bent(prediction, amount):
        vertices = prediction.hand.vertices
        return replace(prediction, hand=make_hand(vertices + 0.01 * np.sin(amount + 30 * vertices[:, ::-1])))

    frames = [bent(prediction, index / 5) for index, prediction in enumerate(moving(20))]
    glb = to_animated_glb(frames, FPS)
    gltf = document(glb)
    (animation,) = gltf["animations"]
    for node, name in ((1, "hand"), (2, "object")):
        keys = {
            channel["target"]["path"]: floats(glb, animation["samplers"][channel["sampler"]]["output"]).reshape(20, -1)
            for channel in animation["channels"]
            if channel["target"]["node"] == node
        }
        (primitive,) = gltf["meshes"][gltf["nodes"][node]["mesh"]]["primitives"]
        targets = [floats(glb, target["POSITION"]) for target in primitive.get("targets", [])]
        for index, frame in enumerate(frames):
            shape = floats(glb, primitive["attributes"]["POSITION"]).astype(float)
            shape += sum(keys["weights"][index, k] * target for k, target in enumerate(targets))
            posed = Rotation.from_quat(keys["rotation"][index]).apply(shape) + keys["translation"][index]
            assert np.abs(posed * [1, -1, -1] - getattr(frame, name).vertices).max() < 0.0002


@needs_validator
@pytest.mark.parametrize(
    "frames", [[NOTHING], [grasp()], [NOTHING, *moving(5), NOTHING, grasp(name="025_mug", side="left")]], ids=len
)
def test_animations_pass_the_khronos_validator(frames):
    assert complaints(to_animated_glb(frames, FPS)) == []


def test_npz_stacks_frames_and_marks_what_is_absent():
    prediction = grasp()
    arrays = np.load(io.BytesIO(to_npz([prediction, NOTHING])))
    assert arrays["hand_side"].tolist() == ["right", ""]
    assert np.allclose(arrays["hand_joints"][0], prediction.hand.joints) and np.isnan(arrays["hand_joints"][1]).all()
    assert arrays["contact_touching"].sum(axis=1).tolist() == [len(prediction.contact.hand_vertex_indices), 0]
    assert trimesh.Trimesh(arrays["object_vertices"][0], arrays["faces_006_mustard_bottle"]).is_volume
    assert np.load(io.BytesIO(to_npz(prediction)))["hand_vertices"].shape == (778, 3)
