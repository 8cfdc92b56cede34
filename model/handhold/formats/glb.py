"""A prediction, a template or the hand's rig as a GLB file."""

import numpy as np
from scipy.spatial.transform import Rotation

from handhold.arrays import Floats, Ints
from handhold.bundle.templates import Template
from handhold.formats import palette
from handhold.formats.armature import add_skinned_hand
from handhold.formats.document import to_dict
from handhold.formats.gltf import Gltf, linear
from handhold.geometry.hand_rig import served_rig
from handhold.results import UNNAMED, Camera, HeldObject, Prediction, Side

TO_GLTF = np.diag([1.0, -1.0, -1.0])  # from OpenCV's camera frame


def to_glb(prediction: Prediction) -> bytes:
    """Nodes `camera`, `hand` and `object`, in metres and glTF's axes: y up, the camera at the origin facing −z.

    The hands of `others` are `hand_2`, `hand_3` and so on. An object has the number of the first hand that holds it.
    `extras` holds the JSON document without its meshes, and stays in OpenCV's frame.
    """
    gltf = Gltf()
    add_camera(gltf, prediction.camera)
    added_objects = set()
    for number, interaction in enumerate(prediction.interactions, 1):
        suffix = f"_{number}" if number > 1 else ""
        if hand := interaction.hand:
            name, colours = f"hand{suffix}", hand_colours(interaction.touching)
            gltf.add("nodes", name=name, mesh=gltf.add_mesh(name, hand.vertices @ TO_GLTF, hand.faces, colours))
        if (held := interaction.object) and held.id not in added_objects:
            added_objects.add(held.id)
            gltf.add(
                "nodes",
                name=f"object{suffix}",
                mesh=add_object_mesh(gltf, held),
                rotation=Rotation.from_matrix(TO_GLTF @ held.rotation).as_quat().tolist(),
                translation=(TO_GLTF @ held.translation).tolist(),
            )
    return gltf.to_bytes(to_dict(prediction, mesh=False))


def template_glb(template: Template) -> bytes:
    """One node, `object`, in the template's own model frame."""
    gltf = Gltf()
    mesh = gltf.add_mesh(template.name, template.vertices, template.faces, linear(palette.OBJECT))
    gltf.add("nodes", name="object", mesh=mesh)
    return gltf.to_bytes({"name": template.name, "size": template.size.tolist(), "symmetries": template.symmetries})


def rig_glb(side: Side = "right", faces: Ints | None = None) -> bytes:
    """The flat hand in its wrist's frame, skinned to 16 joints in MANO's order. `faces` are a right hand's.

    To get a hand's `vertices`, give each joint its row of `pose` as its rotation. Give the wrist `joints[0]` as its
    translation and `shape[0]` as its scale, and multiply each other joint's translation by its value in `shape`.
    """
    gltf, faces = Gltf(), served_rig().faces if faces is None else faces
    add_skinned_hand(gltf, "hand", side, faces if side == "right" else faces[:, ::-1], linear(palette.HAND))
    return gltf.to_bytes({"side": side})


def hand_colours(touching: Floats) -> Floats:
    """Linear colours (V, 3), from skin where `touching` (V,) is 0 to red where it is 1."""
    return np.asarray(np.stack([1 - touching, touching], axis=1) @ linear([palette.HAND, palette.CONTACT]))


def add_object_mesh(gltf: Gltf, held: HeldObject) -> int:
    return gltf.add_mesh(held.name or UNNAMED, held.model_vertices, held.faces, linear(palette.OBJECT))


def add_camera(gltf: Gltf, camera: Camera) -> None:
    """glTF has no principal point, so this is the narrowest centred view that holds the whole image."""
    fx, fy, cx, cy = camera.intrinsics
    across = max(cx + 0.5, camera.width - 0.5 - cx) / fx
    up = max(cy + 0.5, camera.height - 0.5 - cy) / fy
    perspective = {"yfov": 2 * np.arctan(up), "aspectRatio": across / up, "znear": 0.005, "zfar": 200}
    gltf.add("nodes", name="camera", camera=gltf.add("cameras", type="perspective", perspective=perspective))
