"""A video's predictions as an animated GLB file."""

from array import array
from collections.abc import Hashable, Iterator, Sequence

import numpy as np
from numpy.typing import ArrayLike
from scipy.spatial.transform import Rotation

from handhold.arrays import Floats
from handhold.formats.glb import TO_GLTF, add_camera, add_object_mesh, hand_colours
from handhold.formats.gltf import Gltf
from handhold.geometry.triangles import vertex_normals
from handhold.results import Hand, HeldObject, Interaction, Prediction
from handhold.timeline import Slots, frame_times, hand_id, mean_rate

TOLERANCE = 0.0002  # metres that any vertex may be off in any frame
COARSE_TOLERANCE = 0.0009  # and once there are FINE_COMPONENTS, for viewers slow down with each
FINE_COMPONENTS = 64
CHUNK = 256  # hands whose shapes are in memory together


def to_animated_glb(
    predictions: Sequence[Prediction], fps: float | None = None, *, times: ArrayLike | None = None
) -> bytes:
    """One key frame for each prediction, in the axes of `to_glb`, at the seconds that `frame_times` gives.

    A hand's node follows its wrist, and morph targets bend its fingers; its colour shows how often each vertex
    touches. Further hands and objects get their own nodes (`hand_2`, `object_2`), whose scale is 0 while they are
    absent. A node that is free is used again for the same side or the same name.
    """
    animation = _Animation(frame_times(len(predictions), fps, times, predictions))
    gltf, first = animation.gltf, predictions[0]
    add_camera(gltf, first.camera)
    hand_slots, object_slots = Slots(), Slots()
    hands: dict[int, _Node] = {}
    objects: dict[int, _Node] = {}
    for frame, prediction in enumerate(predictions):
        parts = list(enumerate(prediction.interactions))
        seen_hands = {(hand_id(p.hand, at), p.hand.side): (at, p.hand.wrist_pose) for at, p in parts if p.hand}
        seen_objects = {(p.object.id, p.object.name): (at, p.object.pose) for at, p in parts if p.object}
        for nodes, slots, seen in ((hands, hand_slots, seen_hands), (objects, object_slots, seen_objects)):
            things: list[tuple[int, Hashable]] = list(seen)
            for slot, (place, pose) in zip(slots.assign(things), seen.values(), strict=True):
                nodes.setdefault(slot, _Node(predictions)).add(frame, place, pose)
    for slot, node in hands.items():
        animation.add_node("hand", slot, node, *_add_morphing_hand(gltf, node))
    for slot, node in objects.items():
        animation.add_node("object", slot, node, add_object_mesh(gltf, node.first_object))
    if animation.channels:
        gltf.add("animations", name="video", channels=animation.channels, samplers=animation.samplers)
    return gltf.to_bytes({"model": first.model, "camera": first.camera, "fps": fps or mean_rate(animation.times)})


class _Node:
    """The frames that show one node, with its camera-frame pose in each. Meshes stay in the predictions."""

    def __init__(self, predictions: Sequence[Prediction]) -> None:
        self._predictions = predictions
        self.frames, self._places, self._poses = array("i"), array("i"), array("d")

    def add(self, frame: int, place: int, pose: Floats) -> None:
        self.frames.append(frame)
        self._places.append(place)
        self._poses.extend(pose[:3].ravel())

    @property
    def poses(self) -> Floats:
        """Rotations beside translations, (T, 3, 4)."""
        return np.reshape(self._poses, (-1, 3, 4))

    @property
    def first_object(self) -> HeldObject:
        return next(part.object for part in self.parts(slice(1)) if part.object)

    def parts(self, chosen: slice) -> Iterator[Interaction]:
        for frame, place in zip(self.frames[chosen], self._places[chosen], strict=True):
            yield self._predictions[frame].interactions[place]


class _Animation:
    def __init__(self, times: Floats) -> None:
        self.gltf = Gltf()
        self.channels: list[dict[str, object]] = []
        self.samplers: list[dict[str, object]] = []
        self.times = times

    def add_node(self, kind: str, number: int, shown: _Node, mesh: int, weights: Floats | None = None) -> None:
        """Add a node with a pose, and morph weights, in each frame that shows it."""
        frames, transforms = np.asarray(shown.frames), TO_GLTF @ shown.poses
        rotations, translations = Rotation.from_matrix(transforms[..., :3]).as_quat(), transforms[..., 3]
        rotations[1:] *= np.cumprod(np.where(np.sum(rotations[1:] * rotations[:-1], axis=1) < 0, -1, 1))[:, None]
        name = f"{kind}_{number + 1}" if number else kind
        node = self.gltf.add(
            "nodes", name=name, mesh=mesh, rotation=rotations[0].tolist(), translation=translations[0].tolist()
        )
        self._animate(node, "rotation", self.times[frames], rotations)
        self._animate(node, "translation", self.times[frames], translations)
        if weights is not None:
            self._animate(node, "weights", self.times[frames], weights.ravel())
        if len(frames) < len(self.times):
            scales = np.zeros((len(self.times), 3))
            scales[frames] = 1
            self._animate(node, "scale", self.times, scales, "STEP")

    def _animate(self, node: int, path: str, times: Floats, values: Floats, interpolation: str = "LINEAR") -> None:
        self.channels.append({"sampler": len(self.samplers), "target": {"node": node, "path": path}})
        times_at, values_at = self.gltf.add_array(times), self.gltf.add_array(values)
        self.samplers.append({"input": times_at, "output": values_at, "interpolation": interpolation})


def _add_morphing_hand(gltf: Gltf, node: _Node) -> tuple[int, Floats]:
    """Add the mesh in the wrist's frame, and return it with each frame's morph weights (T, 2K), from 0 to 1.

    The targets are principal components: viewers hold only so many, and a video has any number of frames. Each comes
    as a pair of opposites, because Blender clamps negative weights.
    """
    count = len(node.frames)
    sample = [part.hand for part in node.parts(slice(None, None, 1 + count // CHUNK)) if part.hand]
    shapes, faces = _shapes(sample), sample[0].faces
    mean, touching = shapes.mean(axis=0), np.zeros(len(sample[0].vertices))
    basis = _extended(np.empty((0, mean.size)), shapes - mean)
    chunks = []
    for start in range(0, count, CHUNK):
        parts = list(node.parts(slice(start, start + CHUNK)))
        touching += np.sum([part.touching for part in parts], axis=0) / count
        offsets = _shapes([part.hand for part in parts if part.hand]) - mean
        basis = _extended(basis, offsets)
        chunks.append((offsets.reshape(len(parts), -1) @ basis.T).astype(np.float32))
    weights = np.zeros((count, 2, len(basis)), np.float32)
    for start, amounts in zip(range(0, count, CHUNK), chunks, strict=True):
        weights[start : start + CHUNK, :, : amounts.shape[1]] = np.stack([amounts, -amounts], axis=1).clip(min=0)
    reach = weights.max(axis=0) + np.float32(1e-9)
    weights /= reach
    normals = vertex_normals(mean, faces)
    index = gltf.add_mesh("hand", mean, faces, hand_colours(touching.clip(max=1)))
    mesh = gltf.document["meshes"][index]
    mesh["weights"] = weights[0].ravel().tolist()
    mesh["primitives"][0]["targets"] = [
        gltf.add_attributes(POSITION=target, NORMAL=vertex_normals(mean + target, faces) - normals)
        for target in (np.stack([basis, -basis]) * reach[..., None]).reshape(-1, *mean.shape)
    ]
    return index, weights.reshape(count, -1)


def _shapes(hands: Sequence[Hand]) -> Floats:
    """The vertices (N, V, 3) in each wrist's frame."""
    return np.array([(hand.vertices - hand.joints[0]) @ hand.wrist_rotation for hand in hands], np.float64)


def _extended(basis: Floats, offsets: Floats) -> Floats:
    """The orthonormal `basis` (K, 3V), with enough rows added to give `offsets` (N, V, 3), and at least one."""

    def suffices(rows: int) -> bool:
        worst = np.linalg.norm(left.reshape(offsets.shape), axis=2).max()
        return rows > 0 and bool(worst <= (TOLERANCE if rows < FINE_COMPONENTS else COARSE_TOLERANCE))

    left = offsets.reshape(len(offsets), -1)
    left = left - left @ basis.T @ basis
    if suffices(len(basis)):
        return basis
    components, added = np.linalg.svd(left, full_matrices=False)[2], 0
    while not suffices(len(basis) + added):
        left -= np.outer(left @ components[added], components[added])
        added += 1
    return np.vstack([basis, components[:added]])
