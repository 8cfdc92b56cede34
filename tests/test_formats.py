import io
import json
from dataclasses import replace

import numpy as np
import pytest
import trimesh
from scipy.spatial.transform import Rotation

from grasps import PALM_TO_CAMERA, TEMPLATES, grasp
from handhold.formats import from_dict, template_glb, to_dict, to_glb, to_json
from khronos import complaints, document, floats, needs_validator

BOTH = grasp(Rotation.from_rotvec([2.5, 0.4, 0.3]))
CASES = {
    "both": BOTH,
    "left": grasp(side="left"),
    "hand": replace(BOTH, object=None, contact=None),
    "object": replace(BOTH, hand=None, contact=None),
    "nothing": replace(BOTH, hand=None, object=None, contact=None),
}


def test_json_has_the_contracts_fields():
    assert {name: " ".join(part) for name, part in json.loads(to_json(BOTH)).items()} == {
        "model": "name version",
        "camera": "width height intrinsics assumed",
        "hand": "side confidence joints joints_2d joint_confidence wrist_rotation vertices faces topology",
        "object": "name confidence rotation translation vertices faces",
        "contact": "in_contact threshold min_distance max_penetration mean_penetration area hand_vertex_indices parts",
    }


@pytest.mark.parametrize("mesh", [True, False])
@pytest.mark.parametrize("case", CASES)
def test_documents_survive_the_round_trip(case, mesh):
    written = to_dict(CASES[case], mesh)
    assert to_dict(from_dict(written), mesh) == written
    assert ("vertices" in json.dumps(written)) == (mesh and case != "nothing")


def test_json_keeps_micrometres_and_integer_indices():
    read = from_dict(to_dict(BOTH))
    assert np.abs(read.hand.vertices - BOTH.hand.vertices).max() < 1e-6
    assert read.contact.mean_penetration == pytest.approx(BOTH.contact.mean_penetration, abs=1e-9)
    assert np.array_equal(read.touching, BOTH.touching)
    assert read.hand.to_trimesh().area == pytest.approx(BOTH.hand.to_trimesh().area, rel=1e-4)


def test_the_object_in_the_wrists_frame_does_not_depend_on_the_view():
    assert np.allclose(BOTH.object_in_wrist, grasp(PALM_TO_CAMERA, (0.1, 0, 0.8)).object_in_wrist, atol=1e-5)
    moved = trimesh.transform_points(TEMPLATES[BOTH.object.name].vertices, BOTH.hand.wrist_pose @ BOTH.object_in_wrist)
    assert np.allclose(moved, BOTH.object.to_trimesh().vertices)
    assert CASES["hand"].object_in_wrist is None


def test_another_reader_finds_both_meshes_in_gltfs_axes():
    scene = trimesh.load(io.BytesIO(to_glb(BOTH)), "glb", process=False)
    for name, part in {"hand": BOTH.hand, "object": BOTH.object}.items():
        transform, geometry = scene.graph[name]
        mesh = scene.geometry[geometry]
        assert np.allclose(trimesh.transform_points(mesh.vertices, transform), part.vertices * [1, -1, -1], atol=1e-6)
        assert np.array_equal(mesh.faces, part.faces)
    assert np.allclose(mesh.vertices, TEMPLATES[BOTH.object.name].vertices, atol=1e-6)


def test_glb_shows_contact_and_carries_the_other_fields():
    glb = to_glb(BOTH)
    gltf = document(glb)
    colours = floats(glb, gltf["meshes"][0]["primitives"][0]["attributes"]["COLOR_0"])
    assert np.flatnonzero(colours[:, 1] < 0.1).tolist() == BOTH.contact.hand_vertex_indices.tolist() != []
    assert gltf["extras"] == gltf["scenes"][0]["extras"] == to_dict(BOTH, mesh=False)
    assert np.tan(gltf["cameras"][0]["perspective"]["yfov"] / 2) == pytest.approx(125.5 / 410)


@needs_validator
@pytest.mark.parametrize("case", CASES)
def test_glb_passes_the_khronos_validator(case):
    assert complaints(to_glb(CASES[case])) == []


@needs_validator
def test_templates_and_collapsed_hands_pass_too():
    assert complaints(template_glb(TEMPLATES["024_bowl"])) == []
    assert complaints(to_glb(replace(BOTH, hand=replace(BOTH.hand, vertices=np.ones((778, 3)))))) == []
