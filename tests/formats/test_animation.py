import io
from dataclasses import replace

import numpy as np
import pytest
import trimesh

from handhold import InputError
from handhold.formats import draw_overlay, from_dict, rig_glb, to_animated_glb, to_dict, to_glb, to_npz
from handhold.geometry.hand_rig import served_rig
from support.grasps import grasp, posed_grasp, random_parameters, unnamed
from support.khronos import complaints, document, floats, needs_validator, posed_vertices, replay, skinned_with

FPS = 30
NOTHING = replace(grasp(), hand=None, object=None, contact=None)
TENTH_OF_A_MILLIMETRE = 1e-4


@pytest.mark.parametrize("side", ["right", "left"])
def test_skinning_the_rigs_file_gives_the_hands_vertices(side):
    posed = random_parameters(1, side)
    skinned = skinned_with(rig_glb(side), posed.pose, posed.shape, posed.wrist)
    assert np.abs(skinned - served_rig().vertices(posed)).max() < 1e-6
    mesh = trimesh.load(io.BytesIO(rig_glb(side)), "glb", process=False).geometry["hand"]
    assert mesh.volume > 0 and np.array_equal(mesh.faces, posed_grasp(1, side).hand.faces)


@pytest.mark.parametrize("side", ["right", "left"])
def test_the_animation_replays_each_frames_hand_and_object(side):
    frames = [posed_grasp(seed, side) for seed in range(4)]
    glb = to_animated_glb(frames, FPS)
    for name in ("hand", "object"):
        times, posed = replay(glb, name)
        assert np.allclose(times, np.arange(4) / FPS)
        assert np.abs(posed - [getattr(frame, name).vertices for frame in frames]).max() < 1e-5
    assert "targets" not in str(document(glb)["meshes"])


def test_a_hand_without_a_pose_is_fitted():
    frame = posed_grasp(0)
    written = to_dict(frame)
    del written["hand"]["pose"], written["hand"]["shape"]
    posed = replay(to_animated_glb([from_dict(written)], FPS), "hand")[1]
    assert np.abs(posed - frame.hand.vertices).max() < TENTH_OF_A_MILLIMETRE
    assert np.isnan(np.load(io.BytesIO(to_npz(from_dict(written))))["hand_pose"]).all()


def test_what_is_absent_has_a_scale_of_zero():
    glb = to_animated_glb([NOTHING, grasp(), grasp(), NOTHING], 1)
    gltf = document(glb)
    (animation,) = gltf["animations"]
    scales = {
        gltf["nodes"][channel["target"]["node"]]["name"]: animation["samplers"][channel["sampler"]]
        for channel in animation["channels"]
        if channel["target"]["path"] == "scale"
    }
    assert list(scales) == ["hand_wrist", "object"]
    for sampler in scales.values():
        assert floats(glb, sampler["input"]).ravel().tolist() == [0, 1, 3] and sampler["interpolation"] == "STEP"
        assert floats(glb, sampler["output"])[:, 0] == pytest.approx([0, 1, 0], abs=1e-3)


def test_each_thing_without_a_name_has_its_own_mesh():
    ball, rod = unnamed(grasp(), (0.03, 0.03, 0.03)), unnamed(grasp(), (0.08, 0.01, 0.01), id=2)
    glb = to_animated_glb([ball, ball, NOTHING, rod], FPS)
    for name, frame in {"object": ball, "object_2": rod}.items():
        assert np.abs(replay(glb, name)[1] - frame.object.vertices).max() < 1e-5
    assert "targets" not in str(document(glb)["meshes"])


def test_an_estimated_surface_that_changes_is_followed():
    frames = [unnamed(grasp(), radii) for radii in np.random.default_rng(0).uniform(0.01, 0.08, (6, 3))]
    posed = replay(to_animated_glb(frames, FPS), "object")[1]
    assert np.abs(posed - [frame.object.vertices for frame in frames]).max() < 0.0005


def test_a_thing_without_a_name_is_in_every_format():
    frame = unnamed(grasp(), (0.07, 0.03, 0.02))
    held = frame.object
    assert np.allclose(posed_vertices(to_glb(frame), "object") * [1, -1, -1], held.vertices, atol=1e-6)
    arrays = np.load(io.BytesIO(to_npz(frame)))
    assert arrays["object_name"] == "unnamed" and np.array_equal(arrays["faces_unnamed"], held.faces)
    assert np.allclose(arrays["object_vertices"], held.vertices) and np.allclose(arrays["object_size"], held.size)
    black = np.zeros((frame.camera.height, frame.camera.width, 3), np.uint8)
    x, y = frame.camera.project(held.translation).round().astype(int)
    red, _, blue = draw_overlay(replace(frame, hand=None, contact=None), black)[y, x]
    assert blue > red > 0


@needs_validator
def test_rigs_and_animations_pass_the_khronos_validator():
    things = [unnamed(grasp(), radii) for radii in [(0.03, 0.02, 0.01), (0.02, 0.02, 0.02)]]
    varied = [NOTHING, posed_grasp(0), posed_grasp(1), posed_grasp(2, "left"), NOTHING, *things]
    for glb in (rig_glb("left"), to_animated_glb([NOTHING], FPS), to_animated_glb(varied, FPS)):
        assert complaints(glb) == []


def test_nothing_to_animate_is_refused_with_the_cause():
    for predictions, cause in [([], "at least one"), ([from_dict(to_dict(grasp(), mesh=False))], "mesh=False")]:
        with pytest.raises(InputError, match=cause):
            to_animated_glb(predictions, 30)
