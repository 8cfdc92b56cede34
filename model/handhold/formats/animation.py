"""A video's predictions as an animated GLB file."""

from array import array
from collections.abc import Hashable, Iterator, Sequence
from itertools import islice

import numpy as np
from numpy.typing import ArrayLike
from scipy.spatial.transform import Rotation

from handhold.arrays import Floats
from handhold.errors import InputError
from handhold.formats.armature import add_skinned_hand, for_side
from handhold.formats.glb import TO_GLTF, add_camera, add_object_mesh, hand_colours
from handhold.formats.gltf import Gltf
from handhold.geometry.hand_rig import served_rig
from handhold.geometry.triangles import vertex_normals
from handhold.geometry.vectors import lengths
from handhold.results import HeldObject, Interaction, Prediction
from handhold.timeline import Slots, frame_times, hand_id, mean_rate

STILL = 1e-5  # metres; a bone whose length changes by less gets no keys for it
SURFACE_TOLERANCE = 0.0005  # metres that a vertex of a changing surface may be off
MAX_COMPONENTS = 32  # of such a surface, whatever is then left: viewers slow down with each
SAMPLE_FRAMES = 256  # whose surfaces are in memory together, to find those components


def to_animated_glb(
    predictions: Sequence[Prediction], fps: float | None = None, *, times: ArrayLike | None = None
) -> bytes:
    """One key frame for each prediction, in the axes of `to_glb`, at the seconds that `frame_times` gives.

    A hand is a skinned mesh with 16 joints; its colour shows how often each vertex touches. Further hands and objects
    get their own nodes (`hand_2`, `object_2`), whose scale is 0 while they are absent. A node that is free is used
    again for the same side or the same name, but each thing without a name has its own.
    """
    if not len(predictions):
        raise InputError("invalid_option", "An animation needs at least one prediction.", "predictions")
    animation = _Animation(frame_times(len(predictions), fps, times, predictions))
    gltf, first = animation.gltf, predictions[0]
    add_camera(gltf, first.camera)
    hand_slots, object_slots = Slots(), Slots()
    hands: dict[int, _Appearances] = {}
    objects: dict[int, _Appearances] = {}
    for frame, prediction in enumerate(predictions):
        parts = list(enumerate(prediction.interactions))
        seen_hands = {(hand_id(part.hand, at), part.hand.side): at for at, part in parts if part.hand}
        seen_objects = {(part.object.id, part.object.name or part.object.id): at for at, part in parts if part.object}
        for nodes, slots, seen in ((hands, hand_slots, seen_hands), (objects, object_slots, seen_objects)):
            things: list[tuple[int, Hashable]] = list(seen)
            for slot, place in zip(slots.assign(things), seen.values(), strict=True):
                nodes.setdefault(slot, _Appearances(predictions)).add(frame, place)
    for slot, shown in hands.items():
        animation.add_hand(_node_name("hand", slot), shown)
    for slot, shown in objects.items():
        animation.add_object(_node_name("object", slot), shown)
    if animation.channels:
        gltf.add("animations", name="video", channels=animation.channels, samplers=animation.samplers)
    return gltf.to_bytes({"model": first.model, "camera": first.camera, "fps": fps or mean_rate(animation.times)})


def _node_name(kind: str, slot: int) -> str:
    return f"{kind}_{slot + 1}" if slot else kind


class _Appearances:
    """The frames that show one node. Meshes stay in the predictions, which may be on disk."""

    def __init__(self, predictions: Sequence[Prediction]) -> None:
        self._predictions = predictions
        self.frames, self._places = array("i"), array("i")

    def add(self, frame: int, place: int) -> None:
        self.frames.append(frame)
        self._places.append(place)

    def parts(self, step: int = 1) -> Iterator[Interaction]:
        for frame, place in islice(zip(self.frames, self._places, strict=True), 0, None, step):
            yield self._predictions[frame].interactions[place]

    def objects(self, step: int = 1) -> Iterator[HeldObject]:
        return (part.object for part in self.parts(step) if part.object)


class _Animation:
    def __init__(self, times: Floats) -> None:
        self.gltf = Gltf()
        self.channels: list[dict[str, object]] = []
        self.samplers: list[dict[str, object]] = []
        self.times = times

    def add_hand(self, name: str, shown: _Appearances) -> None:
        rig, count, times = served_rig(), len(shown.frames), self.times[shown.frames]
        poses, shapes, wrists = np.empty((count, 16, 3)), np.empty((count, 16)), np.empty((count, 3))
        touching = np.zeros(len(rig.rest))
        for row, part in enumerate(shown.parts()):
            assert part.hand
            hand = part.hand
            if not len(hand.vertices):
                raise InputError("invalid_option", "An animation needs meshes. Predict without `mesh=False`.", "mesh")
            posed = hand if len(hand.pose) else rig.fit(hand.vertices, hand.joints[0], hand.side)
            poses[row], shapes[row], wrists[row] = posed.pose, posed.shape, hand.joints[0]
            touching += part.touching
        wrist, *joints = add_skinned_hand(
            self.gltf, name, hand.side, hand.faces, hand_colours(touching / count), prefix=f"{name}_"
        )
        self._place(wrist, shown, Rotation.from_rotvec(poses[:, 0]).as_matrix(), wrists, shapes[:, 0])
        for bone, joint in enumerate(joints, 1):
            self._animate(joint, "rotation", times, _quaternions(Rotation.from_rotvec(poses[:, bone])))
            offsets = shapes[:, bone, None] * for_side(rig.offsets[bone], hand.side)
            self.gltf.document["nodes"][joint]["translation"] = offsets[0].tolist()
            if np.ptp(offsets, axis=0).max() > STILL:
                self._animate(joint, "translation", times, offsets)

    def add_object(self, name: str, shown: _Appearances) -> None:
        first, count = next(shown.objects()), len(shown.frames)
        mesh = add_object_mesh(self.gltf, first)
        node = self.gltf.add("nodes", name=name, mesh=mesh)
        poses = np.empty((count, 4, 4))
        for row, held in enumerate(shown.objects()):
            poses[row] = held.pose
        self._place(node, shown, poses[:, :3, :3], poses[:, :3, 3], np.ones(count))
        if first.name is None and len(components := _surface_components(first, shown)):
            weights = _add_morph_targets(self.gltf, mesh, first, shown, components)
            self._animate(node, "weights", self.times[shown.frames], weights.ravel())

    def _place(self, node: int, shown: _Appearances, rotations: Floats, translations: Floats, sizes: Floats) -> None:
        """Key a node's camera-frame pose and its scale in each frame that shows it, and a scale of 0 in the others."""
        times = self.times[shown.frames]
        quaternions, translations = _quaternions(Rotation.from_matrix(TO_GLTF @ rotations)), translations @ TO_GLTF
        self.gltf.document["nodes"][node] |= {
            "rotation": quaternions[0].tolist(),
            "translation": translations[0].tolist(),
            "scale": [float(sizes[0])] * 3,
        }
        self._animate(node, "rotation", times, quaternions)
        self._animate(node, "translation", times, translations)
        scales = np.zeros(len(self.times))
        scales[shown.frames] = sizes
        changes = np.flatnonzero(np.diff(scales, prepend=-1))
        if len(changes) > 1:
            self._animate(node, "scale", self.times[changes], np.outer(scales[changes], np.ones(3)), "STEP")

    def _animate(self, node: int, path: str, times: Floats, values: Floats, interpolation: str = "LINEAR") -> None:
        self.channels.append({"sampler": len(self.samplers), "target": {"node": node, "path": path}})
        times_at, values_at = self.gltf.add_array(times), self.gltf.add_array(values)
        self.samplers.append({"input": times_at, "output": values_at, "interpolation": interpolation})


def _quaternions(rotations: Rotation) -> Floats:
    """(T, 4), each with the sign that is nearer to the one before, so that players take the short way between them."""
    quaternions: Floats = rotations.as_quat()
    quaternions[1:] *= np.cumprod(np.where(np.vecdot(quaternions[1:], quaternions[:-1]) < 0, -1, 1))[:, None]
    return quaternions


def _surface_components(first: HeldObject, shown: _Appearances) -> Floats:
    """The principal components (K, 3V) of how an estimated surface departs from the `first` one. K may be 0."""
    sample = shown.objects(step=1 + len(shown.frames) // SAMPLE_FRAMES)
    left = np.array([(held.model_vertices - first.model_vertices).ravel() for held in sample])
    components: Floats = np.linalg.svd(left, full_matrices=False)[2][:MAX_COMPONENTS]
    for count, component in enumerate(components):
        if lengths(left.reshape(-1, 3)).max() <= SURFACE_TOLERANCE:
            return components[:count]
        left -= np.outer(left @ component, component)
    return components


def _add_morph_targets(gltf: Gltf, mesh: int, first: HeldObject, shown: _Appearances, components: Floats) -> Floats:
    """Give `mesh` a pair of opposite targets for each component, and return each frame's weights (T, 2K).

    They run from 0 to 1, because Blender clamps any others.
    """
    base, faces = first.model_vertices, first.faces
    directions = np.vstack([components, -components])
    weights = np.array([directions @ (held.model_vertices - base).ravel() for held in shown.objects()]).clip(min=0)
    reach = weights.max(axis=0) + 1e-9
    normals = vertex_normals(base, faces)
    gltf.document["meshes"][mesh]["weights"] = [0] * len(directions)
    gltf.document["meshes"][mesh]["primitives"][0]["targets"] = [
        gltf.add_attributes(POSITION=target, NORMAL=vertex_normals(base + target, faces) - normals)
        for target in (directions * reach[:, None]).reshape(-1, *base.shape)
    ]
    return np.asarray(weights / reach)
