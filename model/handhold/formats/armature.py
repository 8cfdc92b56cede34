"""The hand's rig as a glTF skin."""

import numpy as np

from handhold.arrays import Floats, Ints
from handhold.formats.gltf import Gltf
from handhold.geometry.hand_rig import served_rig
from handhold.geometry.skeleton import BONE_NAMES, BONE_PARENTS
from handhold.geometry.transforms import MIRROR
from handhold.results import Side


def for_side(points: Floats, side: Side) -> Floats:
    """The right rig's `points` (..., 3), as they are in the rig of `side`."""
    return points @ MIRROR if side == "left" else points


def add_skinned_hand(gltf: Gltf, name: str, side: Side, faces: Ints, colour: Floats, prefix: str = "") -> list[int]:
    """Add the flat hand in its wrist's frame as the node `name`, and return its 16 joints' nodes in MANO's order.

    Their names start with `prefix`. `faces` are wound for `side`, and `colour` is as for `Gltf.add_mesh`.
    """
    rig = served_rig()
    joints = [
        gltf.add("nodes", name=prefix + bone, translation=offset.tolist())
        for bone, offset in zip(BONE_NAMES, for_side(rig.offsets, side), strict=True)
    ]
    for joint, parent in zip(joints[1:], BONE_PARENTS[1:], strict=True):
        gltf.document["nodes"][joints[parent]].setdefault("children", []).append(joint)
    gltf.add("nodes", name=f"{name}_rig", children=joints[:1])  # or Blender joins all hands into one armature
    inverse_binds = np.tile(np.eye(4), (len(joints), 1, 1))
    inverse_binds[:, :3, 3] = -for_side(rig.pivots, side)
    matrices = gltf.add_array(inverse_binds.mT.reshape(-1, 16))  # glTF stores a matrix by columns
    skin = gltf.add("skins", name=f"{name}_rig", joints=joints, skeleton=joints[0], inverseBindMatrices=matrices)

    mesh = gltf.add_mesh(name, for_side(rig.rest, side), faces, colour)
    weights = np.take_along_axis(rig.weights, rig.influences, axis=1)
    influences = np.where(weights > 0, rig.influences, 0).astype(np.uint8)  # glTF wants 0 in an unused place
    (primitive,) = gltf.document["meshes"][mesh]["primitives"]
    primitive["attributes"] |= gltf.add_attributes(JOINTS_0=influences, WEIGHTS_0=weights)
    gltf.add("nodes", name=name, mesh=mesh, skin=skin)
    return joints
