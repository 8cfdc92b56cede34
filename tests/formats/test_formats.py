import io
import json
from dataclasses import replace

import numpy as np
import pytest
import trimesh
from scipy.spatial.transform import Rotation

from handhold.formats import from_dict, template_glb, to_dict, to_glb, to_json
from support.grasps import PALM_TO_CAMERA, TEMPLATES, grasp
from support.khronos import complaints, document, floats, needs_validator
from support.several_hands import empty_handed, joined, sharing

BOTH = grasp(Rotation.from_rotvec([2.5, 0.4, 0.3]))
MUG = grasp(wrist=(0.2, 0.1, 0.7), name="025_mug", side="left")
CASES = {
    "both": BOTH,
    "left": grasp(side="left"),
    "hand": replace(BOTH, object=None, contact=None),
    "object": replace(BOTH, hand=None, contact=None),
    "nothing": replace(BOTH, hand=None, object=None, contact=None),
    "two grasps": joined(BOTH, MUG),
    "one object in two hands": sharing(BOTH, grasp(side="left")),
}


def test_json_has_the_contracts_fields():
    written = json.loads(to_json(CASES["two grasps"]))
    (other,) = written.pop("others")
    assert {name: " ".join(part) for name, part in written.items()} == {
        "model": "name version",
        "camera": "width height intrinsics assumed source",
        "hand": "side confidence joints joints_2d joint_confidence wrist_rotation vertices faces topology pose shape",
        "object": "name confidence rotation translation vertices faces id size",
        "contact": "in_contact threshold min_distance max_penetration mean_penetration area hand_vertex_indices parts",
    }
    assert other == {name: to_dict(MUG)[name] for name in ("hand", "contact")} | {"object": other["object"]}
    assert other["object"] == to_dict(MUG)["object"] | {"id": 2}
    assert to_dict(BOTH)["others"] == []


@pytest.mark.parametrize(("assumed", "source"), [(True, "guess"), (False, "given")])
def test_the_answer_of_a_server_that_reports_one_hand_is_read(assumed, source):
    written = to_dict(replace(BOTH, camera=replace(BOTH.camera, assumed=assumed, source="exif")))
    assert from_dict(written).camera.source == "exif"
    del written["others"], written["object"]["id"], written["camera"]["source"]
    read = from_dict(written)
    assert (read.others, read.object.id, read.camera.source) == ([], 1, source)


def test_a_prediction_lists_every_hand_and_each_object_once():
    assert [hand.side for hand in CASES["two grasps"].hands] == ["right", "left"]
    counts = [(len(prediction.hands), len(prediction.objects)) for prediction in CASES.values()]
    assert counts == [(1, 1), (1, 1), (1, 0), (0, 1), (0, 0), (2, 2), (2, 1)]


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


def test_another_reader_finds_every_mesh_in_gltfs_axes():
    scene = trimesh.load(io.BytesIO(to_glb(CASES["two grasps"])), "glb", process=False)
    for name, part in {"hand": BOTH.hand, "object": BOTH.object, "hand_2": MUG.hand, "object_2": MUG.object}.items():
        transform, geometry = scene.graph[name]
        mesh = scene.geometry[geometry]
        assert np.allclose(trimesh.transform_points(mesh.vertices, transform), part.vertices * [1, -1, -1], atol=1e-6)
        assert np.array_equal(mesh.faces, part.faces)
    assert np.allclose(mesh.vertices, TEMPLATES["025_mug"].vertices, atol=1e-6)


@pytest.mark.parametrize(
    ("prediction", "nodes"),
    [
        (CASES["one object in two hands"], "camera hand object hand_2"),
        (joined(empty_handed(BOTH), MUG), "camera hand hand_2 object_2"),
        (joined(MUG, empty_handed(BOTH), MUG), "camera hand object hand_2 hand_3 object_3"),
    ],
)
def test_an_objects_node_has_the_number_of_the_first_hand_that_holds_it(prediction, nodes):
    assert " ".join(node["name"] for node in document(to_glb(prediction))["nodes"]) == nodes


def test_glb_shows_each_hands_contact_and_carries_the_other_fields():
    prediction = CASES["two grasps"]
    glb = to_glb(prediction)
    gltf = document(glb)
    meshes = {mesh["name"]: mesh for mesh in gltf["meshes"]}
    for name, contact in {"hand": BOTH.contact, "hand_2": MUG.contact}.items():
        colours = floats(glb, meshes[name]["primitives"][0]["attributes"]["COLOR_0"])
        assert np.flatnonzero(colours[:, 1] < 0.1).tolist() == contact.hand_vertex_indices.tolist() != []
    assert gltf["extras"] == gltf["scenes"][0]["extras"] == to_dict(prediction, mesh=False)
    assert np.tan(gltf["cameras"][0]["perspective"]["yfov"] / 2) == pytest.approx(125.5 / 410)


@needs_validator
@pytest.mark.parametrize("case", CASES)
def test_glb_passes_the_khronos_validator(case):
    assert complaints(to_glb(CASES[case])) == []


@needs_validator
def test_templates_and_collapsed_hands_pass_too():
    assert complaints(template_glb(TEMPLATES["024_bowl"])) == []
    assert complaints(to_glb(replace(BOTH, hand=replace(BOTH.hand, vertices=np.ones((778, 3)))))) == []
