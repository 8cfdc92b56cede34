"""A video's predictions as an animated GLB file."""

from collections.abc import Sequence

import numpy as np
from scipy.spatial.transform import Rotation

from handhold.arrays import Floats
from handhold.formats.glb import TO_GLTF, add_camera, add_object_mesh, hand_colours
from handhold.formats.gltf import Gltf
from handhold.geometry.triangles import vertex_normals
from handhold.results import Hand, Prediction

TOLERANCE = 0.0002  # metres, that any vertex may be off in any frame, unless the targets run out
MOST_TARGETS = 64


def to_animated_glb(predictions: Sequence[Prediction], fps: float) -> bytes:
    """One key frame for each prediction, in the axes of `to_glb`.

    The hand's node follows the wrist, and morph targets bend its fingers; its colour shows how often each vertex
    touches. Each further side or object gets its own node (`hand_2`, `object_2`), whose scale is 0 while it is absent.
    """
    animation = _Animation(np.arange(len(predictions)) / fps)
    gltf = animation.gltf
    add_camera(gltf, predictions[0].camera)
    for number, side in enumerate(dict.fromkeys(p.hand.side for p in predictions if p.hand)):
        hands = {i: p.hand for i, p in enumerate(predictions) if p.hand and p.hand.side == side}
        touching = np.mean([predictions[i].touching for i in hands], axis=0)
        mesh, weights = _add_morphing_hand(gltf, list(hands.values()), touching)
        animation.add_node("hand", number, mesh, {i: hand.wrist_pose for i, hand in hands.items()}, weights)
    for number, name in enumerate(dict.fromkeys(p.object.name for p in predictions if p.object)):
        objects = {i: p.object for i, p in enumerate(predictions) if p.object and p.object.name == name}
        mesh = add_object_mesh(gltf, next(iter(objects.values())))
        animation.add_node("object", number, mesh, {i: held.pose for i, held in objects.items()})
    if animation.channels:
        gltf.add("animations", name="video", channels=animation.channels, samplers=animation.samplers)
    return gltf.to_bytes({"model": predictions[0].model, "camera": predictions[0].camera, "fps": fps})


class _Animation:
    def __init__(self, times: Floats) -> None:
        self.gltf = Gltf()
        self.channels: list[dict[str, object]] = []
        self.samplers: list[dict[str, object]] = []
        self._times = times

    def add_node(
        self, kind: str, number: int, mesh: int, poses: dict[int, Floats], weights: Floats | None = None
    ) -> None:
        """Add a node with a camera-frame pose (4, 4), and morph weights, in each frame that shows it."""
        frames, transforms = list(poses), TO_GLTF @ np.array(list(poses.values()))[:, :3]
        rotations, translations = Rotation.from_matrix(transforms[..., :3]).as_quat(), transforms[..., 3]
        rotations[1:] *= np.cumprod(np.where(np.sum(rotations[1:] * rotations[:-1], axis=1) < 0, -1, 1))[:, None]
        name = f"{kind}_{number + 1}" if number else kind
        node = self.gltf.add(
            "nodes", name=name, mesh=mesh, rotation=rotations[0].tolist(), translation=translations[0].tolist()
        )
        self._animate(node, "rotation", self._times[frames], rotations)
        self._animate(node, "translation", self._times[frames], translations)
        if weights is not None:
            self._animate(node, "weights", self._times[frames], weights.ravel())
        if len(frames) < len(self._times):
            scales = np.zeros((len(self._times), 3))
            scales[frames] = 1
            self._animate(node, "scale", self._times, scales, "STEP")

    def _animate(self, node: int, path: str, times: Floats, values: Floats, interpolation: str = "LINEAR") -> None:
        self.channels.append({"sampler": len(self.samplers), "target": {"node": node, "path": path}})
        times_at, values_at = self.gltf.add_array(times), self.gltf.add_array(values)
        self.samplers.append({"input": times_at, "output": values_at, "interpolation": interpolation})


def _add_morphing_hand(gltf: Gltf, hands: list[Hand], touching: Floats) -> tuple[int, Floats]:
    """Add the mesh in the wrist's frame, and return it with each hand's morph weights (T, K), from −1 to 1.

    The targets are principal components: viewers hold only so many, and a video has any number of frames.
    """
    faces = hands[0].faces
    shapes = np.array([(hand.vertices - hand.joints[0]) @ hand.wrist_rotation for hand in hands])
    mean = shapes.mean(axis=0)
    left = (shapes - mean).reshape(len(hands), -1)
    basis = np.linalg.svd(left[:: 1 + len(hands) // 1000], full_matrices=False)[2][:MOST_TARGETS]
    amounts = left @ basis.T
    count = 0
    while count == 0 or (count < len(basis) and np.abs(left).max() > TOLERANCE / np.sqrt(3)):
        left -= np.outer(amounts[:, count], basis[count])
        count += 1
    weights = amounts[:, :count]
    reach = np.abs(weights).max(axis=0) + 1e-9
    weights /= reach
    normals = vertex_normals(mean, faces)
    index = gltf.add_mesh("hand", mean, faces, hand_colours(touching))
    mesh = gltf.document["meshes"][index]
    mesh["weights"] = weights[0].tolist()
    mesh["primitives"][0]["targets"] = [
        gltf.add_attributes(POSITION=target, NORMAL=vertex_normals(mean + target, faces) - normals)
        for target in (basis[:count] * reach[:, None]).reshape(count, -1, 3)
    ]
    return index, weights
