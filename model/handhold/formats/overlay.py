"""A prediction drawn over its image: shaded meshes and the skeleton, each hidden by whatever is nearer."""

import cv2
import numpy as np

from handhold.arrays import Floats, Ints, Pixels
from handhold.errors import InputError
from handhold.formats import palette
from handhold.formats.raster import Raster, rasterise
from handhold.geometry.skeleton import PARENTS
from handhold.geometry.triangles import area_vectors, unit, vertex_normals
from handhold.results import Camera, Prediction

OPACITY = 0.75
LARGEST_LAYER = 640  # pixels a side; larger meshes are drawn at this size and enlarged
NEAR = 0.005  # metres; nothing nearer is drawn
FLESH = 0.035  # metres; a bone this far behind the hand's visible skin is hidden
LIGHT = unit(np.array([-0.3, -0.5, -1.0]))
BONE_PIECES = 12
SUBPIXEL_BITS = 4


def to_png(prediction: Prediction, image: Pixels) -> bytes:
    """`draw_overlay` as a PNG file."""
    return cv2.imencode(".png", cv2.cvtColor(draw_overlay(prediction, image), cv2.COLOR_RGB2BGR))[1].tobytes()


def draw_overlay(prediction: Prediction, image: Pixels) -> Pixels:
    """A copy of the predicted (H, W, 3) RGB image with the object in blue, the hand in grey and contact in red."""
    camera = prediction.camera
    if image.shape != (camera.height, camera.width, 3):
        message = f"The prediction is of a {camera.width}×{camera.height} RGB image, not one of shape {image.shape}."
        raise InputError("wrong_image", message, "image")
    result = image.copy()
    triangles, colours, hand_faces = _shaded_triangles(prediction)
    if not len(triangles):
        return result
    pixels = camera.project(triangles.reshape(-1, 3)).T.copy()
    margin = 5 + 0.03 * np.ptp(pixels, axis=1).max()  # room for the fingertips' dots
    x0, y0 = np.clip(pixels.min(axis=1) - margin, 0, (camera.width, camera.height)).astype(int).tolist()
    x1, y1 = np.clip(pixels.max(axis=1) + margin, 0, (camera.width, camera.height)).astype(int).tolist()
    if x0 == x1 or y0 == y1:
        return result

    view = _view(camera, x0, y0, x1, y1)
    raster = rasterise(view.project(triangles), triangles[..., 2], colours, view.width, view.height)
    # The layer is premultiplied RGBA, so blurring and enlarging it leave no dark fringe.
    planes = [*(raster.values.transpose(2, 0, 1) * OPACITY), (raster.face >= 0) * np.float32(255 * OPACITY)]
    layer = cv2.GaussianBlur(cv2.merge([cv2.convertScaleAbs(plane) for plane in planes]), (3, 3), 0.5)
    if prediction.hand:
        _draw_skeleton(np.asarray(layer, np.uint8), prediction.hand.joints, view, raster, hand_faces)
    layer = cv2.resize(layer, (x1 - x0, y1 - y0))
    clear = cv2.cvtColor(255 - layer[..., 3], cv2.COLOR_GRAY2RGB)
    behind = cv2.multiply(result[y0:y1, x0:x1], clear, scale=1 / 255)
    result[y0:y1, x0:x1] = cv2.add(behind, cv2.cvtColor(layer, cv2.COLOR_RGBA2RGB))
    return result


def _view(camera: Camera, x0: int, y0: int, x1: int, y1: int) -> Camera:
    """The camera of the layer that covers a box of the image."""
    shrink = min(1, LARGEST_LAYER / max(x1 - x0, y1 - y0))
    width, height = max(1, round((x1 - x0) * shrink)), max(1, round((y1 - y0) * shrink))
    sx, sy = width / (x1 - x0), height / (y1 - y0)
    fx, fy, cx, cy = camera.intrinsics
    intrinsics = fx * sx, fy * sy, (cx - x0 + 0.5) * sx - 0.5, (cy - y0 + 0.5) * sy - 0.5
    return Camera(width, height, intrinsics, camera.assumed)


def _shaded_triangles(prediction: Prediction) -> tuple[Floats, Floats, int]:
    """Camera-frame corners (F, 3, 3), their colours (F, 3, 3), and how many of the first faces are the hand's."""
    hand_part: Floats = np.empty((0, 3, 6))
    object_part = hand_part
    if hand := prediction.hand:  # Its back faces stay: they show through the open wrist.
        colours = palette.OVERLAY_HAND + np.outer(
            prediction.touching, np.subtract(palette.CONTACT, palette.OVERLAY_HAND)
        )
        hand_part = _shade(hand.vertices, hand.faces, colours, hand.faces)
    if held := prediction.object:
        facing = np.einsum("ij,ij->i", area_vectors(held.vertices, held.faces), held.vertices[held.faces[:, 0]]) < 0
        object_part = _shade(held.vertices, held.faces, np.array(palette.OBJECT, float), held.faces[facing])
    both = np.concatenate([hand_part, object_part])
    return both[..., :3], both[..., 3:], len(hand_part)


def _shade(vertices: Floats, faces: Ints, colours: Floats, drawn: Ints) -> Floats:
    """Position and lit colour (F, 3, 6) at the corners of those `drawn` faces that lie before the camera."""
    brightness = 0.35 + 0.65 * np.maximum(vertex_normals(vertices, faces) @ LIGHT, 0)
    lit = np.concatenate([vertices, colours * brightness[:, None]], axis=1)
    return np.take(lit, drawn[(vertices[:, 2] > NEAR)[drawn].all(axis=1)], axis=0)


def _draw_skeleton(layer: Pixels, joints: Floats, view: Camera, raster: Raster, hand_faces: int) -> None:
    """Draw each bone in short pieces, leaving out those behind the object or behind another part of the hand."""
    steps = np.linspace(0, 1, BONE_PIECES + 1)[:, None]
    points = (joints[list(PARENTS)][1:, None] * (1 - steps) + joints[1:, None] * steps).reshape(5, 4, -1, 3)
    depth = points[..., 2]
    pixels = view.project(np.where(depth[..., None] > NEAR, points, 1)).clip(-1e5, 1e5)
    x, y = np.moveaxis(np.rint(pixels).clip(0, (view.width - 1, view.height - 1)).astype(int), -1, 0)
    seen = (depth > NEAR) & (depth < raster.depth[y, x] + np.where(raster.face[y, x] < hand_faces, FLESH, 0))
    thickness = round(np.clip(0.002 * view.intrinsics[0] / max(depth.mean(), NEAR), 1, 8))
    fixed = np.rint(pixels * 2**SUBPIXEL_BITS).astype(np.int32)
    for bones, visible, rgb in zip(fixed, seen, palette.FINGERS, strict=True):
        pieces = np.stack([bones[:, :-1], bones[:, 1:]], axis=2)[visible[:, :-1] & visible[:, 1:]]
        cv2.polylines(layer, list(pieces), False, (*rgb, 255), thickness, cv2.LINE_AA, SUBPIXEL_BITS)
        radius = (thickness + 1) << SUBPIXEL_BITS
        for joint in bones[:, -1][visible[:, -1]].tolist():
            cv2.circle(layer, joint, radius, (*rgb, 255), cv2.FILLED, cv2.LINE_AA, SUBPIXEL_BITS)
