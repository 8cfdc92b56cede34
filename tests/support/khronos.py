"""Reading GLB files, and checking them with the Khronos validator."""

import json
import shutil
import struct
import subprocess

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from support import ROOT

SCRIPT = """
require("gltf-validator").validateBytes(new Uint8Array(require("fs").readFileSync(0)))
  .then((report) => console.log(JSON.stringify(report.issues.messages)))
"""

needs_validator = pytest.mark.skipif(
    not (shutil.which("node") and (ROOT / "node_modules/gltf-validator").is_dir()),
    reason="needs Node.js and `npm install`",
)


def complaints(glb):
    """The validator's errors and warnings."""
    output = subprocess.run(["node", "-e", SCRIPT], input=glb, cwd=ROOT, capture_output=True, check=True).stdout
    return [message for message in json.loads(output) if message["severity"] <= 1]


def document(glb):
    return json.loads(glb[20 : 20 + struct.unpack_from("<I", glb, 12)[0]])


def floats(glb, index):
    """The values (N, columns) of an accessor of floats or bytes."""
    gltf = document(glb)
    accessor = gltf["accessors"][index]
    view = gltf["bufferViews"][accessor["bufferView"]]
    start = 28 + struct.unpack_from("<I", glb, 12)[0] + view["byteOffset"]
    kind = {5121: "u1", 5126: "<f4"}[accessor["componentType"]]
    return np.frombuffer(glb[start : start + view["byteLength"]], kind).reshape(accessor["count"], -1)


def _matrix(node):
    matrix = np.eye(4)
    matrix[:3, :3] = Rotation.from_quat(node.get("rotation", [0, 0, 0, 1])).as_matrix() * node.get("scale", 1)
    matrix[:3, 3] = node.get("translation", 0)
    return matrix


def posed_vertices(glb, name, nodes=None):
    """The vertices (V, 3) of a node's mesh as glTF defines them, with `nodes` in place of the file's own."""
    gltf = document(glb)
    nodes = nodes or gltf["nodes"]
    parents = {child: index for index, node in enumerate(nodes) for child in node.get("children", ())}

    def world(index):
        return (world(parents[index]) if index in parents else np.eye(4)) @ _matrix(nodes[index])

    index = [node["name"] for node in nodes].index(name)
    (primitive,) = gltf["meshes"][nodes[index]["mesh"]]["primitives"]
    attributes = {key: floats(glb, accessor) for key, accessor in primitive["attributes"].items()}
    points, transforms = attributes["POSITION"].astype(float), world(index)
    for weight, target in zip(nodes[index].get("weights", ()), primitive.get("targets", ()), strict=False):
        points += np.clip(weight, 0, 1) * floats(glb, target["POSITION"])  # clamped, as by Blender
    if "skin" in nodes[index]:
        skin = gltf["skins"][nodes[index]["skin"]]
        binds = floats(glb, skin["inverseBindMatrices"]).reshape(-1, 4, 4).mT
        bones = np.array([world(joint) for joint in skin["joints"]]) @ binds
        transforms = np.einsum("vk,vkij->vij", attributes["WEIGHTS_0"], bones[attributes["JOINTS_0"]])
    return (transforms[..., :3, :3] @ points[..., None])[..., 0] + transforms[..., :3, 3]


def skinned_with(glb, pose, shape, wrist):
    """The vertices of the rig of `GET /hand`, posed as the manual says."""
    gltf = document(glb)
    root, *_ = joints = [gltf["nodes"][index] for index in gltf["skins"][0]["joints"]]
    for joint, turn, factor in zip(joints, pose, shape, strict=True):
        joint["rotation"] = Rotation.from_rotvec(turn).as_quat()
        joint["translation"] = np.multiply(joint["translation"], factor)
    root |= {"translation": wrist, "scale": shape[0]}
    return posed_vertices(glb, "hand", gltf["nodes"])


def replay(glb, name):
    """The times of a node's key frames, and its vertices (T, V, 3) at each in OpenCV's frame."""
    gltf = document(glb)
    (animation,) = gltf["animations"]
    nodes, tracks = gltf["nodes"], []
    for channel in animation["channels"]:
        sampler, target = animation["samplers"][channel["sampler"]], channel["target"]
        times = floats(glb, sampler["input"]).ravel()
        values = floats(glb, sampler["output"]).reshape(len(times), -1).astype(float)
        tracks.append((nodes[target["node"]], target["path"], times, values))
    own_times = next(times for node, _, times, _ in tracks if node["name"] in (name, f"{name}_wrist"))
    posed = []
    for time in own_times:
        for node, path, times, values in tracks:
            node[path] = values[max(0, np.searchsorted(times, time, "right") - 1)]
        posed.append(posed_vertices(glb, name, nodes))
    return own_times, np.array(posed) * [1, -1, -1]
