"""Predictions and their images as a recording for the Rerun viewer. It needs the `rerun` extra."""

import os
from collections.abc import Iterable
from itertools import repeat
from pathlib import Path

import cv2
import numpy as np
import rerun as rr
import simplejpeg

from handhold.arrays import Pixels
from handhold.formats import palette
from handhold.geometry.skeleton import PARENTS
from handhold.geometry.triangles import vertex_normals
from handhold.images import ImageSource, load_image
from handhold.results import UNNAMED, Camera, Hand, HeldObject, Interaction, Prediction
from handhold.timeline import hand_id

LONGEST_SIDE = 1920  # pixels; a larger image is shrunk, since the viewer holds the whole recording in memory
JPEG_QUALITY = 85
IMAGE_PLANE = 0.1  # metres from the camera at which the viewer shows the image: before any hand
BONE_RADIUS, CONTACT_RADIUS = 0.001, 0.0015  # metres
SAME_SURFACE = 1e-5  # metres; a surface that has changed by less is not stored again


def write_rrd(
    path: str | os.PathLike[str],
    predictions: Iterable[Prediction],
    images: Iterable[ImageSource],
    times: Iterable[float] | None = None,
) -> None:
    """One frame for each prediction and its image, on the timeline `frame` and, given seconds, on `time`.

    Under `world`, in OpenCV's camera frame, are `camera`, `hand_1` and `object_1` and so on, numbered by their ids.
    `contact_area` has a curve for each hand, in m².
    """
    Path(path).touch()  # for an `OSError` that names a bad path, which Rerun does not raise
    with rr.RecordingStream("handhold") as stream:
        stream.save(os.fspath(path))
        stream.set_log_time_enabled(False)  # when the file was written would be the viewer's first timeline
        recorder, timed = _Recorder(stream), zip(predictions, images, strict=True)
        frames = zip(timed, repeat(None)) if times is None else zip(timed, times, strict=True)
        for frame, ((prediction, image), seconds) in enumerate(frames):
            stream.set_time("frame", sequence=frame)
            if seconds is not None:
                stream.set_time("time", duration=float(seconds))
            recorder.add(prediction, load_image(image))
        stream.flush()
        stream.disconnect()


class _Recorder:
    """The viewer shows each entity's last value, so whatever has left the view must be cleared."""

    def __init__(self, stream: rr.RecordingStream) -> None:
        self._stream = stream
        self._entities: set[str] = set()  # on show
        self._objects: dict[int, HeldObject] = {}  # by id, as their meshes were last stored
        stream.log("world", rr.ViewCoordinates.RDF, static=True)

    def add(self, prediction: Prediction, image: Pixels) -> None:
        earlier, self._entities = self._entities, set()
        self._add_image(prediction.camera, image)
        for place, part in enumerate(prediction.interactions):
            if part.hand:
                self._add_hand(f"hand_{hand_id(part.hand, place)}", part.hand, part)
        self._objects = {held.id: self._add_object(held) for held in prediction.objects}
        for entity in earlier - self._entities:
            self._stream.log(entity, rr.Clear())

    def _log(self, entity: str, value: rr.AsComponents) -> None:
        self._entities.add(entity)
        self._stream.log(entity, value)

    def _add_image(self, camera: Camera, image: Pixels) -> None:
        """Undistorted, since the viewer's camera is a pinhole."""
        shrink = min(1, LONGEST_SIDE / max(camera.width, camera.height))
        size = max(1, round(camera.width * shrink)), max(1, round(camera.height * shrink))
        (fx, fy, cx, cy), (sx, sy) = camera.intrinsics, np.divide(size, (camera.width, camera.height))
        matrix = np.array([[fx * sx, 0, (cx + 0.5) * sx - 0.5], [0, fy * sy, (cy + 0.5) * sy - 0.5], [0, 0, 1]])
        shown = cv2.resize(image, size, interpolation=cv2.INTER_AREA)
        if camera.distortion:
            shown = cv2.undistort(shown, matrix, np.array(camera.distortion))
        matrix[:2, 2] += 0.5  # Rerun counts from a pixel's corner
        pinhole = rr.Pinhole(image_from_camera=matrix, resolution=size, image_plane_distance=IMAGE_PLANE)
        self._log("world/camera", pinhole)
        jpeg = simplejpeg.encode_jpeg(shown, JPEG_QUALITY, colorsubsampling="420")
        self._log("world/camera/image", rr.EncodedImage(contents=jpeg, media_type="image/jpeg"))

    def _add_hand(self, name: str, hand: Hand, part: Interaction) -> None:
        is_touching = part.touching > 0
        mesh = rr.Mesh3D(
            vertex_positions=hand.vertices,
            triangle_indices=hand.faces,
            vertex_normals=vertex_normals(hand.vertices, hand.faces),
            vertex_colors=np.where(is_touching[:, None], palette.CONTACT, palette.HAND).astype(np.uint8),
        )
        bones = np.stack([hand.joints[list(PARENTS)], hand.joints], axis=1)[1:]
        bone_colours = np.repeat(palette.FINGERS, 4, axis=0).astype(np.uint8)
        touched = rr.Points3D(hand.vertices[is_touching], colors=palette.CONTACT, radii=CONTACT_RADIUS)
        self._log(f"world/{name}/mesh", mesh)
        self._log(f"world/{name}/skeleton", rr.LineStrips3D(bones, colors=bone_colours, radii=BONE_RADIUS))
        self._log(f"world/{name}/contact", touched)
        self._log(f"contact_area/{name}", rr.Scalars(part.contact.area if part.contact else 0.0))

    def _add_object(self, held: HeldObject) -> HeldObject:
        """Returns the object whose mesh is on show."""
        name, stored, vertices = f"object_{held.id}", self._objects.get(held.id), held.model_vertices
        self._log(f"world/{name}", rr.Transform3D(translation=held.translation, mat3x3=held.rotation))
        if stored and stored.name == held.name and np.allclose(stored.model_vertices, vertices, atol=SAME_SURFACE):
            self._entities |= {f"world/{name}/mesh", f"world/{name}/name"}
            return stored
        normals = vertex_normals(vertices, held.faces)
        mesh = rr.Mesh3D(
            vertex_positions=vertices, triangle_indices=held.faces, vertex_normals=normals, albedo_factor=palette.OBJECT
        )
        self._log(f"world/{name}/mesh", mesh)
        self._log(f"world/{name}/name", rr.Points3D([[0, 0, 0]], labels=[held.name or UNNAMED]))
        return held
